"""Scoring a model, and the report."""
