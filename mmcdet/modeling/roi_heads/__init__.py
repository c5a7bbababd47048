"""The second stage: boxes, names and masks."""
