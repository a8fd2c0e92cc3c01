"""Verdicts on a model: the judge, the ensemble, diagnostics and the report."""
