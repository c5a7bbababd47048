"""A small trainable neck that merges a timm backbone's maps into one, for the CPU recipes."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import nn

from mmcdet.modeling.backbones.timm_backbone import build_timm_backbone
from mmcdet.modeling.backbones.vit import build_vit_backbone
from mmcdet.modeling.ops.norms import group_norm


class FusedBackbone(Backbone):
    """Gives the maps of `bottom_up`, and `fused`, their merger at the finest of their strides.

    Extra levels `fused2`, `fused4`, ... average it over so many cells a side.
    """

    def __init__(
        self,
        bottom_up: Backbone,
        channels: int,
        num_convs: int,
        extra_levels: int,
        finer_level: bool = False,
    ) -> None:
        super().__init__()
        self.bottom_up = bottom_up
        shapes = bottom_up.output_shape()
        self.strides = {name: shape.stride for name, shape in shapes.items()}
        self.finest = min(shapes, key=self.strides.__getitem__)
        self.factors = {"fused": 1} | {f"fused{2**n}": 2**n for n in range(1, extra_levels + 1)}
        self.fused_shapes = {
            name: ShapeSpec(channels=channels, stride=factor * shapes[self.finest].stride)
            for name, factor in self.factors.items()
        }
        self.laterals = nn.ModuleDict(
            {name: _conv_and_norm(shape.channels, channels, 1) for name, shape in shapes.items()}
        )
        self.convs = nn.ModuleList(_conv_and_norm(channels, channels, 3) for _ in range(num_convs))
        self.finer: nn.Module | None = None
        if finer_level:
            self.finer = nn.Sequential(
                nn.ConvTranspose2d(channels, channels, 2, 2, bias=False),
                group_norm(channels),
                nn.ReLU(inplace=True),
            )
            stride = shapes[self.finest].stride // 2
            self.fused_shapes["fused_fine"] = ShapeSpec(channels=channels, stride=stride)

    @property
    def size_divisibility(self) -> int:
        return self.bottom_up.size_divisibility

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.fused_shapes | self.bottom_up.output_shape()

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.bottom_up(images)
        fused = self.laterals[self.finest](features[self.finest])
        for name in sorted(features.keys() - {self.finest}):
            lateral = self.laterals[name](features[name])
            if self.strides[name] > self.strides[self.finest]:
                lateral = F.interpolate(lateral, fused.shape[2:], mode="bilinear")
            fused = fused + lateral
        for conv in self.convs:
            fused = fused + conv(fused.relu())
        fused = fused.relu()
        if self.finer is not None:
            features = features | {"fused_fine": self.finer(fused)}
        return features | {
            name: F.avg_pool2d(fused, factor, ceil_mode=True) if factor > 1 else fused
            for name, factor in self.factors.items()
        }


def _conv_and_norm(in_channels: int, out_channels: int, kernel: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, group_norm(out_channels))


def _fused(cfg: CfgNode, bottom_up: Backbone) -> FusedBackbone:
    fusion = cfg.MODEL.FUSION
    return FusedBackbone(
        bottom_up, fusion.CHANNELS, fusion.NUM_CONVS, fusion.EXTRA_LEVELS, fusion.FINER_LEVEL
    )


@BACKBONE_REGISTRY.register()
def build_fused_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FusedBackbone:
    return _fused(cfg, build_timm_backbone(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_fused_vit_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FusedBackbone:
    return _fused(cfg, build_vit_backbone(cfg, input_shape))
