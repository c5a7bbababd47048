"""A small trainable neck that merges a timm backbone's maps into one, for the CPU recipes."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import nn

from mmcdet.modeling.timm_backbone import build_timm_backbone

GROUPS = 16


class FusedBackbone(Backbone):
    """Gives the maps of `bottom_up`, and `fused`, their merger at the finest of their strides."""

    def __init__(self, bottom_up: Backbone, channels: int, num_convs: int) -> None:
        super().__init__()
        self.bottom_up = bottom_up
        shapes = bottom_up.output_shape()
        self.finest = min(shapes, key=lambda name: shapes[name].stride)
        self.fused_shape = ShapeSpec(channels=channels, stride=shapes[self.finest].stride)
        self.laterals = nn.ModuleDict(
            {name: _conv_and_norm(shape.channels, channels, 1) for name, shape in shapes.items()}
        )
        self.convs = nn.ModuleList(_conv_and_norm(channels, channels, 3) for _ in range(num_convs))

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {"fused": self.fused_shape, **self.bottom_up.output_shape()}

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.bottom_up(images)
        fused = self.laterals[self.finest](features[self.finest])
        for name in sorted(features.keys() - {self.finest}):
            lateral = self.laterals[name](features[name])
            fused = fused + F.interpolate(lateral, fused.shape[2:], mode="bilinear")
        for conv in self.convs:
            fused = fused + conv(fused.relu())
        return {"fused": fused.relu(), **features}


def _conv_and_norm(in_channels: int, out_channels: int, kernel: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(GROUPS, out_channels))


@BACKBONE_REGISTRY.register()
def build_fused_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FusedBackbone:
    fusion = cfg.MODEL.FUSION
    return FusedBackbone(build_timm_backbone(cfg, input_shape), fusion.CHANNELS, fusion.NUM_CONVS)
