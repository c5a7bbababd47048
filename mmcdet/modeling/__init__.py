"""Detectors and their parts."""

# Importing these fills the registries that configs choose from.
from mmcdet.modeling.backbones import fpn, fused_backbone, resnet, timm_backbone  # noqa: F401
from mmcdet.modeling.detectors import owl, rcnn  # noqa: F401
