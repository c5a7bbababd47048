"""Mask R-CNN's head, with one mask for all classes.

Shapes: N boxes, M cells a side. Boxes are xyxy pixels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead
from detectron2.structures.masks import rasterize_polygons_within_box
from torch import nn

from mmcdet.modeling.box_heads import Features
from mmcdet.modeling.detector import Target
from mmcdet.modeling.pyramid_pooler import PyramidPooler


class MaskHead(nn.Module):
    @configurable
    def __init__(self, *, pooler: PyramidPooler, conv_dims: list[int]) -> None:
        super().__init__()
        self.pooler = pooler
        shape = ShapeSpec(channels=pooler.channels)
        self.network = MaskRCNNConvUpsampleHead(shape, num_classes=1, conv_dims=conv_dims)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head = cfg.MODEL.ROI_MASK_HEAD
        return {
            "pooler": PyramidPooler.build(cfg, input_shape, head.POOLER_RESOLUTION),
            "conv_dims": [head.CONV_DIM] * (head.NUM_CONV + 1),
        }

    def forward(self, features: Features, boxes: list[torch.Tensor]) -> torch.Tensor:
        """(N, 1, M, M) logits"""
        return self.network.layers(self.pooler(features, boxes)).float()

    def sums(
        self,
        features: Features,
        boxes: Sequence[torch.Tensor],
        matches: Sequence[torch.Tensor],
        targets: Sequence[Target],
    ) -> dict[str, torch.Tensor]:
        """Over the boxes whose match has an outline."""
        side, chosen = 2 * self.pooler.resolution, []
        wanted = [torch.zeros(0, side, side, dtype=torch.bool)]
        for image_boxes, image_matches, target in zip(boxes, matches, targets, strict=True):
            outlines = [
                (row, target.polygons[match])
                for row, match in enumerate(image_matches.tolist())
                if 0 <= match < len(target.polygons) and target.polygons[match]
            ]
            chosen.append(image_boxes[[row for row, _ in outlines]])
            for box, (_, polygons) in zip(np.asarray(chosen[-1].cpu()), outlines, strict=True):
                wanted.append(rasterize_polygons_within_box(polygons, box, side)[None])
        logits = self(features, chosen)[:, 0]
        loss = F.binary_cross_entropy_with_logits(
            logits, torch.cat(wanted).to(logits), reduction="sum"
        )
        return {"mask": loss, "mask_cells": loss.new_tensor(logits.numel())}
