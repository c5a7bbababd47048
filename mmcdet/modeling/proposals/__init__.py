"""The first stages of two-stage detectors."""
