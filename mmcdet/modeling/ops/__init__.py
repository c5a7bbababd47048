"""Batched operations on boxes and maps."""
