"""Mask R-CNN's head, with one mask for all classes.

Shapes: B images, S sampled boxes of each, N boxes that get a mask, M cells a side.
Boxes are xyxy pixels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead
from torch import nn

from mmcdet.modeling.detector import Targets
from mmcdet.modeling.ops.boxes import best_matches, take
from mmcdet.modeling.ops.pyramid_pooler import PyramidPooler
from mmcdet.modeling.roi_heads.box_heads import Features

BOX_MULTIPLE = 64  # on a GPU, where each new shape needs new plans for the convolutions


class MaskHead(nn.Module):
    compiled_methods = ("forward",)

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

    def forward(
        self, features: Features, boxes: torch.Tensor, images: torch.Tensor
    ) -> torch.Tensor:
        """Boxes (N, 4), and their images (N,) -> logits (N, 1, M, M)"""
        return self.network.layers(self.pooler(features, boxes, images)).float()

    def sums(
        self, features: Features, boxes: torch.Tensor, is_positive: torch.Tensor, targets: Targets
    ) -> dict[str, torch.Tensor]:
        """Over the positives among boxes (B, S, 4) whose true box has an outline.

        They are few and the head is costly, so it pays to wait for their number.
        """
        _, owners = best_matches(targets.boxes, boxes)
        edges = (take(targets.outlines.counts, owners) * is_positive).flatten()
        count, num_pairs = torch.stack([edges.count_nonzero(), edges.sum()]).tolist()
        length = count + (BOX_MULTIPLE - count % BOX_MULTIPLE) * (not boxes.is_cpu)
        rows = (edges > 0).byte().argsort(descending=True, stable=True)[:length]
        chosen, images = boxes.flatten(0, 1)[rows], rows // boxes.shape[1]
        logits = self(features, chosen, images)[:count, 0]
        owners = owners.flatten()[rows] + images * targets.boxes.shape[1]
        wanted = targets.outlines.within(chosen[:count], owners[:count], num_pairs, logits.shape[1])
        loss = F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="sum")
        return {"mask": loss, "mask_cells": loss.new_full((), logits.numel())}
