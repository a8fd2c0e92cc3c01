"""Serving a model: the SavedModel, and predictions on files."""
