"""Faster R-CNN's second stage, with classes given as text vectors.

Shapes: N boxes, K classes, D text width. Boxes are xyxy pixels.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import nn

from mmcdet.modeling.box_heads import Features
from mmcdet.modeling.detector import Finder, Target
from mmcdet.modeling.predictor import BoxPredictor
from mmcdet.modeling.registries import registered
from mmcdet.modeling.rpn import Proposals
from mmcdet.modeling.selection import clip_boxes, sample_positives_and_negatives, select_detections


class TextROIHeads(nn.Module):
    @configurable
    def __init__(
        self,
        *,
        box_head: nn.Module,
        box_predictor: BoxPredictor,
        box_weights: Sequence[float],
        iou_threshold: float,
        rois_per_image: int,
        positive_fraction: float,
        score_threshold: float,
        nms_threshold: float,
        use_objectness: bool,
    ) -> None:
        super().__init__()
        self.box_head = box_head
        self.box_predictor = box_predictor
        self.box_coder = Box2BoxTransform(weights=tuple(box_weights))
        self.matcher = Matcher([iou_threshold], [0, 1])
        self.rois_per_image = rois_per_image
        self.positive_fraction = positive_fraction
        self.score_threshold = score_threshold
        self.nms_threshold = nms_threshold
        self.use_objectness = use_objectness

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec], text_width: int
    ) -> dict[str, Any]:
        heads, head_cfg = cfg.MODEL.ROI_HEADS, cfg.MODEL.ROI_BOX_HEAD
        build_head = registered(ROI_BOX_HEAD_REGISTRY, "MODEL.ROI_BOX_HEAD.NAME", head_cfg.NAME)
        head = build_head(cfg, input_shape)
        scale = cfg.MODEL.CLASSIFIER.SCALE
        return {
            "box_head": head,
            "box_predictor": BoxPredictor(head.class_width, head.box_width, text_width, scale),
            "box_weights": head_cfg.BBOX_REG_WEIGHTS,
            "iou_threshold": heads.IOU_THRESHOLDS[0],
            "rois_per_image": heads.BATCH_SIZE_PER_IMAGE,
            "positive_fraction": heads.POSITIVE_FRACTION,
            "score_threshold": heads.SCORE_THRESH_TEST,
            "nms_threshold": heads.NMS_THRESH_TEST,
            "use_objectness": heads.MULT_PROPOSAL_SCORE,
        }

    def embed(self, features: Features, boxes: list[torch.Tensor]) -> torch.Tensor:
        """(N, D) unit vectors, image after image."""
        return self.box_predictor.cls_score.embed(self.box_head(features, boxes)[0])

    def sums(
        self,
        features: Features,
        proposals: Sequence[torch.Tensor],
        targets: Sequence[Target],
        class_vectors: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        rois, positive_rows, labels, wanted_deltas = [], [], [], []
        first_row = 0
        for boxes, target in zip(proposals, targets, strict=True):
            boxes = torch.cat([boxes, target.boxes])
            matches, kinds = self.matcher(pairwise_iou(Boxes(target.boxes), Boxes(boxes)))
            positives, negatives = sample_positives_and_negatives(
                kinds, self.rois_per_image, self.positive_fraction, target.rng
            )
            rois.append(boxes[torch.cat([positives, negatives])])
            positive_rows.append(first_row + torch.arange(len(positives), device=boxes.device))
            first_row += len(rois[-1])
            matches = matches[positives]
            labels.append(target.labels[matches])
            wanted_deltas.append(self.box_coder.get_deltas(boxes[positives], target.boxes[matches]))

        rows = torch.cat(positive_rows)
        class_features, box_features = self.box_head(features, rois)
        logits = self.box_predictor.cls_score(class_features, class_vectors)
        one_hot = torch.zeros_like(logits)
        one_hot[rows, torch.cat(labels)] = 1
        deltas = self.box_predictor.bbox_pred(box_features[rows]).float()
        return {
            "cls": F.binary_cross_entropy_with_logits(logits, one_hot, reduction="sum"),
            "box_reg": (deltas - torch.cat(wanted_deltas)).abs().sum(),
            "rois": logits.new_tensor(len(logits)),
        }

    def losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        rois = totals["rois"].clamp(min=1)
        return {f"loss_{name}": totals[name] / rois for name in ("cls", "box_reg")}

    def finders(
        self,
        features: Features,
        proposals: Sequence[Proposals],
        image_sizes: Sequence[tuple[int, int]],
    ) -> list[Finder]:
        rois = [proposal.boxes for proposal in proposals]
        class_features, box_features = self.box_head(features, rois)
        regions = self.box_predictor.cls_score.embed(class_features)
        deltas = self.box_predictor.bbox_pred(box_features).float()
        boxes = self.box_coder.apply_deltas(deltas, torch.cat(rois))
        counts = list(map(len, rois))
        objectness = [proposal.logits.sigmoid() for proposal in proposals]
        by_image = zip(
            boxes.split(counts), regions.split(counts), objectness, image_sizes, strict=True
        )
        return [functools.partial(self._find, *image) for image in by_image]

    def _find(
        self,
        boxes: torch.Tensor,
        regions: torch.Tensor,
        objectness: torch.Tensor,
        size: tuple[int, int],
        class_vectors: torch.Tensor,
        count: int,
    ) -> Instances:
        """boxes (N, 4), regions (N, D), objectness (N,)"""
        scores = self.box_predictor.cls_score.compare(regions, class_vectors).sigmoid()
        if self.use_objectness:
            scores = (scores * objectness[:, None]).sqrt()
        rows, classes = (scores > self.score_threshold).nonzero(as_tuple=True)
        boxes, scores = clip_boxes(boxes, size)[rows], scores[rows, classes]
        return select_detections(boxes, scores, classes, size, self.nms_threshold, count)
