"""Faster R-CNN's region proposal network on one feature map, with per-sample random draws.

Shapes: B images, A anchors of an image. Boxes are xyxy pixels.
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
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, pairwise_iou
from torch import nn

from mmcdet.errors import UserError
from mmcdet.modeling.detector import Target
from mmcdet.modeling.registries import shapes_of
from mmcdet.modeling.selection import (
    Proposals,
    best_after_nms,
    clip_boxes,
    sample_positives_and_negatives,
    top_indices,
)

warnings.filterwarnings("ignore", "torch.meshgrid")  # from Detectron2's anchors


@dataclass
class AnchorOutputs:
    anchors: torch.Tensor  # (A, 4)
    logits: torch.Tensor  # (B, A)
    deltas: torch.Tensor  # (B, A, 4)


class ProposalNetwork(nn.Module):
    unshared_losses: tuple[str, ...] = ()

    @configurable
    def __init__(
        self,
        *,
        in_feature: str,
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
        self.in_feature = in_feature
        self.rpn_head = head
        self.anchor_generator = anchor_generator
        self.matcher = Matcher(list(iou_thresholds), [0, -1, 1], allow_low_quality_matches=True)
        self.box_coder = Box2BoxTransform(weights=(1.0, 1.0, 1.0, 1.0))
        self.anchors_per_image = anchors_per_image
        self.positive_fraction = positive_fraction
        self.pre_nms_topk = pre_nms_topk
        self.post_nms_topk = post_nms_topk
        self.nms_threshold = nms_threshold

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        rpn = cfg.MODEL.RPN
        shapes = shapes_of(rpn.IN_FEATURES, input_shape, "MODEL.RPN.IN_FEATURES")
        if len(shapes) > 1:
            raise UserError(f"MODEL.RPN.IN_FEATURES takes one map, not {rpn.IN_FEATURES}.")
        return {
            "in_feature": rpn.IN_FEATURES[0],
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
        maps = [features[self.in_feature]]
        (logits,), (deltas,) = self.rpn_head(maps)
        return AnchorOutputs(
            anchors=self.anchor_generator(maps)[0].tensor,
            logits=logits.permute(0, 2, 3, 1).flatten(1).float(),
            deltas=deltas.permute(0, 2, 3, 1).reshape(len(deltas), -1, 4).float(),
        )

    @torch.no_grad()
    def propose(
        self,
        outputs: AnchorOutputs,
        image_sizes: Sequence[tuple[int, int]],
        count: int | None = None,
    ) -> list[Proposals]:
        count = count or self.post_nms_topk[self.training]
        best = top_indices(outputs.logits, self.pre_nms_topk[self.training])
        logits = outputs.logits.gather(1, best)
        deltas = outputs.deltas.gather(1, best[..., None].expand(-1, -1, 4))
        decoded = self.box_coder.apply_deltas(deltas.flatten(0, 1), outputs.anchors[best.flatten()])
        proposals = []
        for boxes, scores, size in zip(decoded.view_as(deltas), logits, image_sizes, strict=True):
            boxes = clip_boxes(boxes, size)
            # NaN fails this test too: a diverged run goes on to a non-finite loss, which is named.
            usable = (boxes[:, 2:] > boxes[:, :2]).all(dim=1).nonzero()[:, 0]
            kept = usable[best_after_nms(boxes[usable], scores[usable], self.nms_threshold, count)]
            proposals.append(Proposals(boxes[kept], scores[kept].sigmoid()))
        return proposals

    def sums(self, outputs: AnchorOutputs, targets: Sequence[Target]) -> dict[str, torch.Tensor]:
        is_object = torch.zeros_like(outputs.logits)
        is_sampled = torch.zeros_like(outputs.logits)
        positive_indices, wanted_deltas = [], []
        for index, target in enumerate(targets):
            matches, labels = self.matcher(
                pairwise_iou(Boxes(target.boxes), Boxes(outputs.anchors))
            )
            positives, negatives = sample_positives_and_negatives(
                labels, self.anchors_per_image, self.positive_fraction, target.rng
            )
            is_object[index, positives] = 1
            is_sampled[index, torch.cat([positives, negatives])] = 1
            positive_indices.append(positives + index * len(outputs.anchors))
            wanted_deltas.append(
                self.box_coder.get_deltas(
                    outputs.anchors[positives], target.boxes[matches[positives]]
                )
            )
        deltas = outputs.deltas.flatten(0, 1)[torch.cat(positive_indices)]
        return {
            "rpn_cls": F.binary_cross_entropy_with_logits(
                outputs.logits, is_object, weight=is_sampled, reduction="sum"
            ),
            "rpn_loc": (deltas - torch.cat(wanted_deltas)).abs().sum(),
            "anchors": deltas.new_tensor(self.anchors_per_image * len(targets)),
        }

    def losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {f"loss_{name}": totals[name] / totals["anchors"] for name in ("rpn_cls", "rpn_loc")}
