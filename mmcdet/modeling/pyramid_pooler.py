"""RoIAlign on a feature pyramid: each box is pooled from the level that suits its size."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec

from mmcdet.modeling.registries import shapes_of
from mmcdet.modeling.roi_align import RoIPooler
from mmcdet.modeling.selection import part_indices

CELLS_PER_SIDE = 14  # a box goes to the coarsest level on which its side spans this many cells


@dataclass(frozen=True)
class PyramidPooler:
    strides: dict[str, int]  # by map, finest first
    channels: int
    resolution: int

    @classmethod
    def build(
        cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec], resolution: int
    ) -> "PyramidPooler":
        names = cfg.MODEL.ROI_HEADS.IN_FEATURES
        shapes = shapes_of(names, input_shape, "MODEL.ROI_HEADS.IN_FEATURES")
        strides = {name: shape.stride for name, shape in zip(names, shapes, strict=True)}
        return cls(strides, shapes[0].channels, resolution)

    def __call__(
        self, features: Mapping[str, torch.Tensor], boxes: list[torch.Tensor]
    ) -> torch.Tensor:
        """One (N, 4) tensor of xyxy pixels per image -> (boxes, channels, side, side)"""
        joined = torch.cat(boxes)
        sides = (joined[:, 2:] - joined[:, :2]).prod(dim=1).sqrt()
        limits = sides.new_tensor([CELLS_PER_SIDE * stride for stride in self.strides.values()][1:])
        levels = torch.bucketize(sides, limits, right=True)
        # Sorted and counted at once: a GPU would otherwise be waited for at each image and level.
        groups, order = (levels * len(boxes) + part_indices(boxes)).sort(stable=True)
        counts = groups.bincount(minlength=len(self.strides) * len(boxes)).tolist()
        by_level = itertools.batched(joined[order].split(counts), len(boxes))
        pooled = []
        for (name, stride), own in zip(self.strides.items(), by_level, strict=True):
            pooler = RoIPooler.build(features[name], list(own), stride, self.resolution)
            pooled.append(pooler(features[name]).permute(0, 2, 3, 1))
        return torch.cat(pooled).index_select(0, order.argsort()).permute(0, 3, 1, 2)
