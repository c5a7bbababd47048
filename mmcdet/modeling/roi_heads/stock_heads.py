"""Box heads in Detectron2's own manner, which take pooled boxes where ours pool for themselves."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from torch import nn

from mmcdet.modeling.ops.pyramid_pooler import PyramidPooler
from mmcdet.modeling.ops.roi_align import image_indices
from mmcdet.modeling.registries import registered
from mmcdet.modeling.roi_heads.box_heads import Features
from mmcdet.utils.errors import UserError


class StockHead(nn.Module):
    def __init__(self, pooler: PyramidPooler, head: Any) -> None:
        super().__init__()
        self.pooler = pooler
        self.head = head
        shape = head.output_shape
        self.class_width = self.box_width = (
            shape.channels * (shape.height or 1) * (shape.width or 1)
        )

    def forward(self, features: Features, boxes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        pooled = self.pooler(features, boxes.flatten(0, 1), image_indices(boxes))
        return (self.head(pooled).flatten(1),) * 2


def build_box_head(cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> Any:
    """Of either kind. Detectron2's have an `output_shape`."""
    settings = cfg.MODEL.ROI_BOX_HEAD
    build = registered(ROI_BOX_HEAD_REGISTRY, "MODEL.ROI_BOX_HEAD.NAME", settings.NAME)
    if not hasattr(build, "output_shape"):
        return build(cfg, input_shape)
    if settings.NAME == "FastRCNNConvFCHead" and not settings.NUM_FC + settings.NUM_CONV:
        raise UserError("FastRCNNConvFCHead needs layers. Set MODEL.ROI_BOX_HEAD.NUM_FC 2.")
    side = settings.POOLER_RESOLUTION
    pooler = PyramidPooler.build(cfg, input_shape, side)
    return StockHead(pooler, build(cfg, ShapeSpec(pooler.channels, side, side)))
