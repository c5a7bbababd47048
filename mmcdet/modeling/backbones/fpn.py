"""Detectron2's feature pyramid, with two more levels made from its coarsest."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelP6P7

from mmcdet.modeling.backbones.resnet import build_folded_resnet_backbone
from mmcdet.modeling.backbones.timm_backbone import build_timm_backbone
from mmcdet.modeling.ops.norms import group_norm


def _pyramid(cfg: CfgNode, bottom_up: Backbone) -> FPN:
    """res3 to res5 give p3 to p7."""
    fpn = cfg.MODEL.FPN
    names, width = fpn.IN_FEATURES or sorted(bottom_up.output_shape()), fpn.OUT_CHANNELS
    top = LastLevelP6P7(width, width, names[-1].replace("res", "p"))
    return FPN(bottom_up, names, width, group_norm if fpn.NORM == "GN" else "", top, fpn.FUSE_TYPE)


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return _pyramid(cfg, build_timm_backbone(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_folded_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return _pyramid(cfg, build_folded_resnet_backbone(cfg, input_shape))
