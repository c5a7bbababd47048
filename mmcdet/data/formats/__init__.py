"""One reader for each format of boxes."""
