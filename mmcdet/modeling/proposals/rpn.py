"""Faster R-CNN's region proposal network, with per-sample random draws.

Shapes: B images, A anchors and G true boxes of an image. Boxes are xyxy pixels.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_anchor_generator, build_rpn_head
from torch import nn

from mmcdet.modeling.ops import sampling
from mmcdet.modeling.ops.boxes import (
    BoxCoder,
    by_certainty,
    centres_of,
    clip_boxes,
    has_area,
    in_bounded_memory,
    lie_in,
    paired_iou,
    take,
)
from mmcdet.modeling.ops.selection import Proposals, batch_after_nms
from mmcdet.modeling.proposals.dense import best_by_level, by_cell
from mmcdet.modeling.registries import shapes_of
from mmcdet.utils.errors import UserError

warnings.filterwarnings("ignore", "torch.meshgrid")  # from Detectron2's anchors

LEVEL_SPACING = 2.0**15  # pixels; NMS keeps to one map, since the maps' boxes are moved apart


@dataclass
class AnchorOutputs:
    anchors: torch.Tensor  # (A, 4)
    logits: torch.Tensor  # (B, A)
    deltas: torch.Tensor  # (B, A, 4)
    level_sizes: list[int]  # anchors on each map


class ProposalNetwork(nn.Module):
    unshared_losses: tuple[str, ...] = ()
    compiled_methods = ("forward", "sums")

    @configurable
    def __init__(
        self,
        *,
        in_features: Sequence[str],
        head: nn.Module,
        anchor_generator: nn.Module,
        iou_thresholds: Sequence[float],
        anchors_per_image: int,
        positive_fraction: float,
        pre_nms_topk: tuple[int, int],  # in testing, in training
        post_nms_topk: tuple[int, int],
        nms_threshold: float,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.rpn_head = head
        self.anchor_generator = anchor_generator
        self.iou_thresholds = iou_thresholds
        self.box_coder = BoxCoder(weights=(1.0, 1.0, 1.0, 1.0))
        self.anchors_per_image = anchors_per_image
        self.positive_fraction = positive_fraction
        self.pre_nms_topk = pre_nms_topk
        self.post_nms_topk = post_nms_topk
        self.nms_threshold = nms_threshold

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        rpn = cfg.MODEL.RPN
        shapes = shapes_of(rpn.IN_FEATURES, input_shape, "MODEL.RPN.IN_FEATURES")
        if len({shape.channels for shape in shapes}) > 1:
            raise UserError(
                "The maps of MODEL.RPN.IN_FEATURES must be of one width, as an FPN's are."
            )
        if len(rpn.IOU_THRESHOLDS) != 2:
            raise UserError("MODEL.RPN.IOU_THRESHOLDS takes two: of negatives, and of positives.")
        return {
            "in_features": rpn.IN_FEATURES,
            "head": build_rpn_head(cfg, shapes),
            "anchor_generator": build_anchor_generator(cfg, shapes),
            "iou_thresholds": rpn.IOU_THRESHOLDS,
            "anchors_per_image": rpn.BATCH_SIZE_PER_IMAGE,
            "positive_fraction": rpn.POSITIVE_FRACTION,
            "pre_nms_topk": (rpn.PRE_NMS_TOPK_TEST, rpn.PRE_NMS_TOPK_TRAIN),
            "post_nms_topk": (rpn.POST_NMS_TOPK_TEST, rpn.POST_NMS_TOPK_TRAIN),
            "nms_threshold": rpn.NMS_THRESH,
        }

    def forward(self, features: Mapping[str, torch.Tensor]) -> AnchorOutputs:
        maps = [features[name] for name in self.in_features]
        logits, deltas = self.rpn_head(maps)
        anchors = [level.tensor for level in self.anchor_generator(maps)]
        return AnchorOutputs(
            anchors=torch.cat(anchors),
            logits=by_cell([own.float() for own in logits]).flatten(1),
            deltas=by_cell([own.float() for own in deltas]).reshape(maps[0].shape[0], -1, 4),
            level_sizes=[level.shape[0] for level in anchors],
        )

    @torch.no_grad()
    def propose(
        self, outputs: AnchorOutputs, limits: torch.Tensor, count: int | None = None
    ) -> Proposals:
        count = count or self.post_nms_topk[self.training]
        by_level = best_by_level(
            outputs.logits, outputs.level_sizes, self.pre_nms_topk[self.training]
        )
        best = torch.cat(by_level, dim=1)
        logits = take(outputs.logits, best)
        boxes = self.box_coder.decode(take(outputs.deltas, best), outputs.anchors[best])
        apart = boxes = clip_boxes(boxes, limits)
        if len(by_level) > 1:
            levels = torch.cat([torch.full_like(own, n) for n, own in enumerate(by_level)], dim=1)
            apart = (boxes if torch.jit.is_tracing() else boxes.double()) + LEVEL_SPACING * levels[
                ..., None
            ]
        kept = batch_after_nms(apart, logits, has_area(boxes), self.nms_threshold, count)
        return Proposals.of(boxes, logits.sigmoid(), *kept)

    def sums(
        self,
        outputs: AnchorOutputs,
        truth: torch.Tensor,
        seeds: torch.Tensor,
        doubtful: torch.Tensor | None = None,
        certainties: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        """truth and doubtful (B, G, 4) are padded with zeros; seeds is (B,), certainties (B, G)."""
        anchors, (low, high) = outputs.anchors, self.iou_thresholds

        def match(truth: torch.Tensor) -> tuple[torch.Tensor, ...]:
            iou = paired_iou(truth[:, :, None], anchors)  # (B, G, A)
            is_a_boxs_best = (iou == iou.amax(dim=2, keepdim=True)) & (iou > 0)
            return *iou.max(dim=1), is_a_boxs_best.any(dim=1)

        iou, owners, is_best = in_bounded_memory(match, truth.shape[1] * len(anchors), truth)
        is_negative = (iou < low) & ~is_best
        if doubtful is not None:
            is_negative = is_negative & ~lie_in(centres_of(anchors), doubtful)
        drawn = sampling.draw_positives_and_negatives(
            (iou >= high) | is_best,
            is_negative,
            sampling.random_keys(seeds, len(anchors)),
            self.anchors_per_image,
            self.positive_fraction,
        )
        logits, deltas = take(outputs.logits, drawn.rows), take(outputs.deltas, drawn.rows)
        owners = take(owners, drawn.rows)
        matched, wanted = take(truth, owners), by_certainty(drawn.is_positive, certainties, owners)
        return {
            "rpn_cls": F.binary_cross_entropy_with_logits(
                logits, wanted, drawn.mask.float(), reduction="sum"
            ),
            "rpn_loc": self.box_coder.loss_sum(deltas, anchors[drawn.rows], matched, wanted),
            "anchors": logits.new_full((), self.anchors_per_image) * len(truth),
        }

    def losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {f"loss_{name}": totals[name] / totals["anchors"] for name in ("rpn_cls", "rpn_loc")}
