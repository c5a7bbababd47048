"""RoIAlign on a feature pyramid: each box is pooled from the level that suits its size."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec

from mmcdet.modeling.registries import shapes_of
from mmcdet.modeling.roi_align import RoIPooler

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
        by_image = levels.split([len(image_boxes) for image_boxes in boxes])
        pooled = []
        for level, (name, stride) in enumerate(self.strides.items()):
            own = [b[at == level] for b, at in zip(boxes, by_image, strict=True)]
            pooler = RoIPooler.build(features[name], own, stride, self.resolution)
            pooled.append(pooler(features[name]).permute(0, 2, 3, 1))
        places = levels.argsort(stable=True).argsort()
        return torch.cat(pooled).index_select(0, places).permute(0, 3, 1, 2)
