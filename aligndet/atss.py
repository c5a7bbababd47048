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
from torchvision.ops import box_iou, generalized_box_iou_loss

from aligndet.assignment import assign, centerness, centres_of, make_anchors
from aligndet.focal import focal_loss_sum
from aligndet.head import AtssHead, Cells, TextAlignment
from mmcdet.modeling.detector import Finder, OpenVocabularyDetector, Target, detections
from mmcdet.modeling.registries import build_backbone, shapes_of
from mmcdet.modeling.selection import best_after_nms, clip_boxes, top_indices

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
        shapes = self.backbone.output_shape()
        self.strides = {name: shapes[name].stride for name in in_features}
        self.naming_strides = {name: shapes[name].stride for name in naming_features}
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
        levels, naming_maps = (
            [(features[name], stride) for name, stride in strides.items()]
            for strides in (self.strides, self.naming_strides)
        )
        return self.head(levels, naming_maps, torch.cat(anchors))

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

    def batch_finders(self, images: ImageList) -> list[Finder]:
        cells = self.cells(images)
        return [_CellFinder(self, cells, i, size) for i, size in enumerate(images.image_sizes)]


@dataclass
class _CellFinder(Finder):
    detector: TextATSS
    cells: Cells
    image: int
    size: tuple[int, int]

    def _probabilities(self, anchors: Any, class_vectors: torch.Tensor) -> torch.Tensor:
        features = self.cells.naming_features[self.image][anchors]
        return self.detector.alignment(features, class_vectors).sigmoid_()

    def _boxes(self, anchors: torch.Tensor) -> torch.Tensor:
        return clip_boxes(self.detector.decode(self.cells, self.image, anchors), self.size)

    def find(self, class_vectors: torch.Tensor, count: int, with_masks: bool) -> Instances:
        detector, cells = self.detector, self.cells
        centred = cells.centerness[self.image].sigmoid()
        picked, first = [], 0
        for level in self._probabilities(slice(None), class_vectors).split(cells.level_sizes):
            anchors, classes = (level > detector.score_threshold).nonzero().unbind(dim=1)
            scores = level[anchors, classes] * centred[first + anchors]
            best = top_indices(scores, detector.topk_per_level)
            picked.append((first + anchors[best], classes[best], scores[best].sqrt()))
            first = first + level.shape[0]
        anchors, classes, scores = (torch.cat(column) for column in zip(*picked, strict=True))
        boxes = self._boxes(anchors)
        kept = best_after_nms(boxes, scores, detector.nms_threshold, count, classes)
        embeddings = F.normalize(cells.naming_features[self.image, anchors[kept]].float())
        return detections(self.size, boxes[kept], scores[kept], classes[kept], embeddings)

    def proposals(self, class_vectors: torch.Tensor, count: int) -> torch.Tensor:
        """ATSS has none of its own. These are the boxes that score best for any class."""
        scores = self._probabilities(slice(None), class_vectors).amax(dim=1)
        scores *= self.cells.centerness[self.image].sigmoid()
        boxes = self._boxes(torch.arange(len(scores), device=scores.device))
        return boxes[best_after_nms(boxes, scores, self.detector.nms_threshold, count)]

    def name(self, boxes: torch.Tensor, class_vectors: torch.Tensor) -> torch.Tensor:
        """By the cell whose predicted box fits each best."""
        predicted = self._boxes(torch.arange(len(self.cells.anchors), device=boxes.device))
        return self._probabilities(box_iou(boxes, predicted).argmax(dim=1), class_vectors)
