"""RoIAlign on a feature pyramid: each box is pooled from the level that suits its size."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec

from mmcdet.modeling.ops.boxes import areas
from mmcdet.modeling.ops.roi_align import cell_table, sparse_pooler, stock_roi_align
from mmcdet.modeling.registries import shapes_of
from mmcdet.utils import devices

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
        self, features: Mapping[str, torch.Tensor], boxes: torch.Tensor, images: torch.Tensor
    ) -> torch.Tensor:
        """Boxes (M, 4) in xyxy pixels, and their images (M,) -> (M, channels, side, side)"""
        maps, strides = [features[name] for name in self.strides], list(self.strides.values())
        sides, levels = areas(boxes).sqrt(), torch.zeros_like(images)
        for stride in strides[1:]:
            levels = levels + (sides >= CELLS_PER_SIDE * stride)
        if devices.needs_fixed_shapes(boxes):
            # Every level gets every box. Another level's is made empty, so it takes no samples.
            first, *others = (
                stock_roi_align(own, boxes * (levels == n)[:, None], images, s, self.resolution)
                for n, (own, s) in enumerate(zip(maps, strides, strict=True))
            )
            return sum(others, first).to(maps[0].dtype, memory_format=torch.channels_last)
        table = torch.cat([cell_table(level) for level in maps], dim=1)  # (B, cells, channels)
        layouts, start = [], 0
        for level, stride in zip(maps, strides, strict=True):
            layouts.append((start, stride, *level.shape[2:]))
            start += level.shape[2:].numel()
        own = torch.tensor(layouts)[levels]
        own[:, 0] += images * table.shape[1]
        pool = sparse_pooler(boxes, own, table.shape[:2].numel(), self.resolution)
        return pool(table.flatten(0, 1))
