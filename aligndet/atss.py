"""The one-stage detector, and its losses on boxes.

Shapes: B images, A anchors, P positive anchors, N boxes, K concepts, D text width.
Boxes are xyxy pixels.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import ImageList, Instances
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import generalized_box_iou_loss

from aligndet.assignment import assign, centerness, centres_of, make_anchors
from aligndet.focal import focal_loss_sum
from aligndet.head import AtssHead, Cells, TextAlignment
from mmcdet.modeling.detector import Finder, OpenVocabularyDetector, Target
from mmcdet.modeling.registries import build_backbone, shapes_of
from mmcdet.modeling.selection import clip_boxes, select_detections

BOX_WEIGHTS = (10.0, 10.0, 5.0, 5.0)


@dataclass
class Positives:
    places: tuple[torch.Tensor, torch.Tensor]  # each (P,): image, anchor
    boxes: torch.Tensor  # (P, 4) what each is to predict
    labels: tuple[torch.Tensor, ...]  # image, anchor and concept of each logit whose target is 1


@META_ARCH_REGISTRY.register()
class TextATSS(OpenVocabularyDetector):
    @configurable
    def __init__(
        self,
        *,
        in_features: Sequence[str],
        naming_features: Sequence[str],
        head: AtssHead,
        alignment: TextAlignment,
        anchor_scale: float,
        candidates_per_level: int,
        focal_alpha: float,
        focal_gamma: float,
        giou_weight: float,
        centerness_weight: float,
        score_threshold: float,
        topk_per_level: int,
        nms_threshold: float,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.strides = {name: self.backbone.output_shape()[name].stride for name in in_features}
        self.naming_features = naming_features
        self.head = head
        self.alignment = alignment
        self.box_coder = Box2BoxTransform(BOX_WEIGHTS)
        self.anchor_scale = anchor_scale
        self.candidates_per_level = candidates_per_level
        self.focal_loss = functools.partial(focal_loss_sum, alpha=focal_alpha, gamma=focal_gamma)
        self.giou_weight = giou_weight
        self.centerness_weight = centerness_weight
        self.score_threshold = score_threshold
        self.topk_per_level = topk_per_level
        self.nms_threshold = nms_threshold

    @classmethod
    def from_config(cls, cfg: CfgNode, text_width: int) -> dict[str, Any]:
        atss, backbone = cfg.MODEL.ATSS, build_backbone(cfg)
        shapes = shapes_of(atss.IN_FEATURES, backbone.output_shape(), "MODEL.ATSS.IN_FEATURES")
        named = atss.IN_FEATURES[:1] + atss.NAMING_FEATURES
        naming = shapes_of(named, backbone.output_shape(), "MODEL.ATSS.NAMING_FEATURES")
        naming_width = sum(shape.channels for shape in naming)
        return {
            "backbone": backbone,
            "in_features": atss.IN_FEATURES,
            "naming_features": atss.NAMING_FEATURES,
            "head": AtssHead(shapes[0].channels, len(shapes), atss.NUM_CONVS),
            "alignment": TextAlignment(text_width, naming_width, atss.PRIOR_PROB),
            "anchor_scale": atss.ANCHOR_SCALE,
            "candidates_per_level": atss.CANDIDATES_PER_LEVEL,
            "focal_alpha": atss.FOCAL_LOSS_ALPHA,
            "focal_gamma": atss.FOCAL_LOSS_GAMMA,
            "giou_weight": cfg.ALIGNDET.WEIGHTS.GIOU,
            "centerness_weight": cfg.ALIGNDET.WEIGHTS.CENTERNESS,
            "score_threshold": atss.SCORE_THRESH_TEST,
            "topk_per_level": atss.TOPK_CANDIDATES_TEST,
            "nms_threshold": atss.NMS_THRESH_TEST,
            **cls.shared_config(cfg),
        }

    def cells(self, images: ImageList) -> Cells:
        features = self.backbone(images.tensor)
        anchors = [
            make_anchors(features[name].shape[2:], stride, self.anchor_scale, self.device)
            for name, stride in self.strides.items()
        ]
        naming_maps = [features[name] for name in self.naming_features]
        return self.head([features[name] for name in self.strides], naming_maps, torch.cat(anchors))

    def decode(self, cells: Cells, images: Any, anchors: torch.Tensor) -> torch.Tensor:
        """(..., 4): the boxes that some anchors of some images predict."""
        deltas = cells.deltas[images, anchors]
        boxes = self.box_coder.apply_deltas(deltas.flatten(0, -2), cells.anchors[anchors.flatten()])
        return boxes.view_as(deltas)

    def match(self, cells: Cells, targets: Sequence[Target]) -> Positives:
        """A box that is listed several times, with different labels, gives its anchors them all."""
        boxes = F.pad(pad_sequence([t.boxes for t in targets], batch_first=True), (0, 0, 0, 1))
        labels = pad_sequence([target.labels for target in targets], batch_first=True)
        matches = assign(cells.anchors, cells.level_sizes, boxes, self.candidates_per_level)
        images, anchors = (matches >= 0).nonzero(as_tuple=True)
        matched = boxes[images, matches[images, anchors]]
        rows, twins = (boxes[images] == matched[:, None]).all(dim=2).nonzero(as_tuple=True)
        ones = torch.stack([images[rows], anchors[rows], labels[images[rows], twins]]).unique(dim=1)
        return Positives((images, anchors), matched, tuple(ones))

    def alignment_sums(
        self, cells: Cells, positives: Positives, vectors: torch.Tensor, asked: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        """vectors is (K, D) or (B, K, D); asked (B, K) is False in the latter's padding."""
        logits = self.alignment(cells.naming_features, vectors)
        if asked is not None:
            logits = logits.masked_fill(~asked[:, None], -1e4)
        return {
            "align": self.focal_loss(logits, positives.labels),
            "positives": logits.new_tensor(len(positives.boxes)),
        }

    def localisation_sums(self, cells: Cells, positives: Positives) -> dict[str, torch.Tensor]:
        wanted = centerness(centres_of(cells.anchors[positives.places[1]]), positives.boxes)
        giou = generalized_box_iou_loss(self.decode(cells, *positives.places), positives.boxes)
        logits = cells.centerness[positives.places]
        return {
            "giou": (giou * wanted).sum(),
            "giou_weights": wanted.sum(),
            "centerness": F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum"),
        }

    def _box_sums(
        self, images: ImageList, targets: Sequence[Target], class_vectors: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        cells = self.cells(images)
        positives = self.match(cells, targets)
        sums = self.alignment_sums(cells, positives, class_vectors, None)
        return sums | self.localisation_sums(cells, positives)

    def box_losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        positives = totals["positives"].clamp(min=1)
        return {
            "loss_align": totals["align"] / positives,
            "loss_giou": self.giou_weight * totals["giou"] / totals["giou_weights"].clamp(min=1e-6),
            "loss_centerness": self.centerness_weight * totals["centerness"] / positives,
        }

    def _finders(self, images: ImageList) -> list[Finder]:
        cells = self.cells(images)
        return [
            functools.partial(self._find, cells, index, size)
            for index, size in enumerate(images.image_sizes)
        ]

    def _find(
        self,
        cells: Cells,
        image: int,
        size: tuple[int, int],
        vectors: torch.Tensor,
        count: int,
        with_masks: bool,
    ) -> Instances:
        probabilities = self.alignment(cells.naming_features[image], vectors).sigmoid_()
        centred = cells.centerness[image].sigmoid()
        picked, first = [], 0
        for level in probabilities.split(cells.level_sizes):
            anchors, classes = (level > self.score_threshold).nonzero(as_tuple=True)
            scores = level[anchors, classes] * centred[first + anchors]
            scores, best = scores.topk(min(self.topk_per_level, len(scores)))
            picked.append((first + anchors[best], classes[best], scores.sqrt()))
            first += len(level)
        anchors, classes, scores = (torch.cat(column) for column in zip(*picked, strict=True))
        boxes = clip_boxes(self.decode(cells, image, anchors), size)
        return select_detections(boxes, scores, classes, size, self.nms_threshold, count)
