"""Detectron2's feature pyramid on a timm backbone, with two more levels made from its coarsest."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN
from detectron2.modeling.backbone.fpn import LastLevelP6P7

from mmcdet.modeling.norms import group_norm
from mmcdet.modeling.timm_backbone import build_timm_backbone


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """res3 to res5 give p3 to p7."""
    bottom_up, width = build_timm_backbone(cfg, input_shape), cfg.MODEL.FPN.OUT_CHANNELS
    top = LastLevelP6P7(width, width, bottom_up.out_features[-1].replace("res", "p"))
    norm = group_norm if cfg.MODEL.FPN.NORM == "GN" else ""
    return FPN(bottom_up, bottom_up.out_features, width, norm, top)
