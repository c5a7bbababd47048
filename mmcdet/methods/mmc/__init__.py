"""MMC-Det: a student, taught by captions and by a fusion transformer."""
