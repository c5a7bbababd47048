"""Networks: backbones, detectors, the teacher, and the methods that train them."""

# Importing these fills the registries that configs choose from.
from mmcdet.modeling import (  # noqa: F401
    fpn,
    fused_backbone,
    mmcdet_method,
    owl_tuning,
    rcnn,
    resnet,
    timm_backbone,
)
