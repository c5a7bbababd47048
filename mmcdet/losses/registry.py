"""Caption losses that a config chooses by name, under CAPTION_LOSSES."""

from detectron2.utils.registry import Registry

# Each takes some pictures' `Regions` and their `CaptionBatch`, and gives a loss for each picture.
CAPTION_LOSS_REGISTRY = Registry("CAPTION_LOSS")
