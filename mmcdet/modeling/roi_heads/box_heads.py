"""From feature maps and boxes to one feature vector per box.

Each head takes the maps and xyxy boxes (images, N, 4). It returns two matrices with a row per box,
image after image: `class_width` features to name it, and `box_width` features to refine it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, cat
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from detectron2.modeling.backbone.resnet import BottleneckBlock
from torch import nn

from mmcdet.modeling.backbones.resnet import finish_block, folded, resnet_stage, run_block
from mmcdet.modeling.backbones.timm_backbone import TimmStage, timm_stages
from mmcdet.modeling.ops.pyramid_pooler import PyramidPooler
from mmcdet.modeling.ops.roi_align import Pooler, box_means, image_indices, roi_pooler
from mmcdet.modeling.registries import shapes_of
from mmcdet.utils import devices
from mmcdet.utils.errors import UserError

Features = Mapping[str, torch.Tensor]

# On a CPU, res5's maps stay under 32 MiB. Larger blocks are not reused by the allocator, and the
# system has to zero fresh pages for each.
VALUES_AT_ONCE = 8_100_000


class PoolingHead(nn.Module):
    """A head whose first step is RoIAlign on one map."""

    class_width: int
    box_width: int

    def __init__(self, in_feature: str, stride: int, resolution: int) -> None:
        super().__init__()
        self.in_feature = in_feature
        self.stride = stride
        self.resolution = resolution

    @classmethod
    def pooling_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        names = cfg.MODEL.ROI_HEADS.IN_FEATURES
        return {
            "in_feature": names[0],
            "stride": shapes_of(names, input_shape, "MODEL.ROI_HEADS.IN_FEATURES")[0].stride,
            "resolution": cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION,
        }

    def pooler(self, features: torch.Tensor, boxes: torch.Tensor, step: int = 1) -> Pooler:
        return roi_pooler(features, boxes, self.stride, self.resolution, step)


@ROI_BOX_HEAD_REGISTRY.register()
class Res5Head(PoolingHead):
    """Detectron2's C4 head, computed in a cheaper order.

    The first block's `conv1` and shortcut are 1x1, so they commute with RoIAlign: they run once on
    the map instead of once per box. A strided one reads every second row and column of the pooled
    map, so only those are pooled.
    """

    @configurable
    def __init__(self, *, blocks: Sequence[BottleneckBlock], **pooling: Any) -> None:
        super().__init__(**pooling)
        self.res5 = nn.Sequential(*blocks)
        self.class_width = self.box_width = blocks[-1].out_channels

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return {"blocks": resnet_stage(cfg, level=5), **cls.pooling_config(cfg, input_shape)}

    def forward(self, features: Features, boxes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        res4 = features[self.in_feature]
        blocks: list[BottleneckBlock] = list(self.res5)
        first, *others = blocks
        convs = folded(self.res5)
        entries = [convs[first.conv1], convs[first.shortcut]]
        projections = [F.conv2d(res4, entry.weight) for entry in entries]
        steps = [entry.conv.stride[0] for entry in entries]
        values_per_box = self.box_width * (self.resolution // 2) ** 2
        means = []
        for own_maps, group in _in_groups(projections, boxes, VALUES_AT_ONCE // values_per_box):
            poolers = {step: self.pooler(own_maps[0], group, step) for step in set(steps)}
            # The bias comes after pooling, because samples outside the map count as zero.
            hidden, skip = (
                poolers[step](maps) + entry.bias.to(maps.dtype)[:, None, None]
                for entry, maps, step in zip(entries, own_maps, steps, strict=True)
            )
            hidden = finish_block(first, hidden, skip, convs)
            for block in others:
                hidden = run_block(block, hidden, convs)
            # Averaged so, its gradient is channels last too.
            means.append(hidden.permute(0, 2, 3, 1).mean(dim=(1, 2)))
        return (cat(means),) * 2


def _in_groups(
    maps: list[torch.Tensor], boxes: torch.Tensor, most: int
) -> list[tuple[list[torch.Tensor], torch.Tensor]]:
    """On a CPU, up to `most` boxes at a time, in order, with the maps of their images alone."""
    if torch.jit.is_tracing() or devices.needs_fixed_shapes(boxes) or not boxes.numel():
        return [(maps, boxes)]
    most = max(most, 1)
    images = max(most // boxes.shape[1], 1)
    return [
        (own_maps, group)
        for *own_maps, own in zip(*(batch.split(images) for batch in (*maps, boxes)), strict=True)
        for group in own.tensor_split(math.ceil(boxes.shape[1] / most), dim=1)
    ]


@ROI_BOX_HEAD_REGISTRY.register()
class TimmRes5Head(PoolingHead):
    """The C4 head for a timm backbone: its last stage, on each pooled box."""

    @configurable
    def __init__(self, *, stage: TimmStage, **pooling: Any) -> None:
        super().__init__(**pooling)
        self.res5 = stage
        self.class_width = self.box_width = stage.shape.channels

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        if cfg.MODEL.ROI_HEADS.IN_FEATURES != ["res4"]:
            raise UserError("TimmRes5Head needs MODEL.ROI_HEADS.IN_FEATURES [res4].")
        return {"stage": timm_stages(cfg)["res5"], **cls.pooling_config(cfg, input_shape)}

    def forward(self, features: Features, boxes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        res4 = features[self.in_feature]
        return (self.res5(self.pooler(res4, boxes)(res4)).mean(dim=(2, 3)),) * 2


@ROI_BOX_HEAD_REGISTRY.register()
class LightHead(PoolingHead):
    """A head for CPUs. res5 has run once, in the backbone, and is only averaged over each box.

    A small MLP on the first input map sees where the box's edges lie. The other maps' means, which
    say what is in it, are added for naming.
    """

    @configurable
    def __init__(
        self,
        *,
        in_channels: int,
        averaged: dict[str, ShapeSpec],
        width: int,
        dropout: float,
        **pooling: Any,
    ) -> None:
        super().__init__(**pooling)
        self.averaged = averaged
        self.layout = nn.Sequential(
            nn.Linear(in_channels * self.resolution**2, width), nn.LayerNorm(width), nn.ReLU()
        )
        self.dropout = nn.Dropout(dropout)
        self.box_width = width
        self.class_width = width + sum(shape.channels for shape in averaged.values())

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        pooling = cls.pooling_config(cfg, input_shape)
        pooled, *averaged = cfg.MODEL.ROI_HEADS.IN_FEATURES
        return {
            "in_channels": input_shape[pooled].channels,
            "averaged": {name: input_shape[name] for name in averaged},
            "width": cfg.MODEL.ROI_BOX_HEAD.FC_DIM,
            "dropout": cfg.MODEL.ROI_BOX_HEAD.DROPOUT,
            **pooling,
        }

    def forward(self, features: Features, boxes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        fine = features[self.in_feature]
        layout = self.layout(self.pooler(fine, boxes)(fine).permute(0, 2, 3, 1).flatten(1))
        means = [box_means(features[name], boxes, s.stride) for name, s in self.averaged.items()]
        means = [
            F.layer_norm(mean, [shape.channels])
            for mean, shape in zip(means, self.averaged.values(), strict=True)
        ]
        return self.dropout(torch.cat([layout, *means], dim=1)), layout


@ROI_BOX_HEAD_REGISTRY.register()
class FullyConnectedHead(nn.Module):
    """The head of a feature pyramid: RoIAlign, and two fully connected layers."""

    @configurable
    def __init__(self, *, pooler: PyramidPooler, width: int) -> None:
        super().__init__()
        self.pooler = pooler
        self.fc1 = nn.Linear(pooler.channels * pooler.resolution**2, width)  # reads channels last
        self.fc2 = nn.Linear(width, width)
        for layer in (self.fc1, self.fc2):
            nn.init.kaiming_uniform_(layer.weight, a=1)
            nn.init.zeros_(layer.bias)
        self.class_width = self.box_width = width

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head = cfg.MODEL.ROI_BOX_HEAD
        pooler = PyramidPooler.build(cfg, input_shape, head.POOLER_RESOLUTION)
        return {"pooler": pooler, "width": head.FC_DIM}

    def forward(self, features: Features, boxes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        pooled = self.pooler(features, boxes.flatten(0, 1), image_indices(boxes))
        pooled = pooled.permute(0, 2, 3, 1).flatten(1)
        return (self.fc2(self.fc1(pooled).relu_()).relu_(),) * 2
