"""Networks: backbones, detectors, the teacher, and the methods that train them."""

# Importing these fills the registries that configs choose from.
from mmcdet.modeling import fpn, fused_backbone, mmcdet_method, rcnn, resnet, timm_backbone  # noqa: F401
