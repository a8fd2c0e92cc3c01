"""Serving a model: exports, and predictions on files."""
