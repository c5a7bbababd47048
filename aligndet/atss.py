"""The one-stage detector, and its losses on boxes.

Shapes: B images, A anchors, P places for positive anchors, G true boxes, K concepts, D text width.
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
from detectron2.structures import Instances

from aligndet.assignment import assign, centerness, make_anchors
from aligndet.focal import focal_loss_sum
from aligndet.head import AtssHead, Cells, TextAlignment
from mmcdet.modeling.detector import (
    Finder,
    Images,
    OpenVocabularyDetector,
    Targets,
    detections,
    text_width_of,
)
from mmcdet.modeling.ops.boxes import (
    BoxCoder,
    centres_of,
    clip_boxes,
    lie_in,
    paired_giou,
    paired_iou,
    take,
)
from mmcdet.modeling.ops.selection import best_after_nms, top_indices
from mmcdet.modeling.registries import build_backbone, shapes_of

BOX_WEIGHTS = (10.0, 10.0, 5.0, 5.0)


@dataclass
class Positives:
    anchors: torch.Tensor  # (B, P) indices, each listed once
    mask: torch.Tensor  # (B, P), False in the padding
    owners: torch.Tensor  # (B, P) indices of true boxes
    boxes: torch.Tensor  # (B, P, 4) what each is to predict; in the padding, the anchor itself
    spared: torch.Tensor | None = None  # (B, A) True for the anchors that are no negatives either

    def sparing(self, logits: torch.Tensor) -> torch.Tensor:
        """(B, A, K), in which the spared anchors add nothing to a loss."""
        return logits if self.spared is None else logits.masked_fill(self.spared[..., None], -1e4)


@META_ARCH_REGISTRY.register()
class TextATSS(OpenVocabularyDetector):
    compiled_methods = ("features", "run_head", "match", "alignment_sums", "localisation_sums")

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
        self.box_coder = BoxCoder(BOX_WEIGHTS)
        self.anchor_scale = anchor_scale
        self.candidates_per_level = candidates_per_level
        self.focal_loss = functools.partial(focal_loss_sum, alpha=focal_alpha, gamma=focal_gamma)
        self.giou_weight = giou_weight
        self.centerness_weight = centerness_weight
        self.score_threshold = score_threshold
        self.topk_per_level = topk_per_level
        self.nms_threshold = nms_threshold

    @classmethod
    def from_config(cls, cfg: CfgNode, text_width: int = 0) -> dict[str, Any]:
        text_width = text_width or text_width_of(cfg)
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

    def cells(self, images: Images) -> Cells:
        return self.run_head(self.features(images.tensor))

    def run_head(self, features: Mapping[str, torch.Tensor]) -> Cells:
        anchors = [
            make_anchors(features[name].shape[2:], stride, self.anchor_scale, self.device)
            for name, stride in self.strides.items()
        ]
        levels, naming_maps = (
            [(features[name], stride) for name, stride in strides.items()]
            for strides in (self.strides, self.naming_strides)
        )
        return self.head(levels, naming_maps, torch.cat(anchors))

    def decode(self, cells: Cells, anchors: torch.Tensor) -> torch.Tensor:
        """(B, P) -> (B, P, 4): the boxes that each image's anchors predict."""
        return self.box_coder.decode(take(cells.deltas, anchors), cells.anchors[anchors])

    def match(
        self, cells: Cells, truth: torch.Tensor, doubtful: torch.Tensor | None = None
    ) -> Positives:
        """truth and doubtful (B, G, 4) are padded with zeros."""
        matches = assign(cells.anchors, cells.level_sizes, truth, self.candidates_per_level)
        most = truth.shape[1] * self.candidates_per_level * len(self.strides)
        anchors = matches.topk(torch.sym_min(most, matches.shape[1])).indices
        owners = take(matches, anchors)
        mask, owners = owners >= 0, owners.clamp(min=0)
        boxes = take(truth, owners).where(mask[..., None], cells.anchors[anchors])
        positives = Positives(anchors, mask, owners, boxes)
        if doubtful is not None:
            positives.spared = lie_in(centres_of(cells.anchors), doubtful) & (matches < 0)
        return positives

    def alignment_sums(
        self,
        cells: Cells,
        positives: Positives,
        targets: Targets,
        vectors: torch.Tensor,
        asked: torch.Tensor | None,
    ) -> dict[str, torch.Tensor]:
        """vectors is (K, D) or (B, K, D); asked (B, K) is False in the latter's padding.

        A box that is listed several times, with different labels, gives its anchors them all.
        """
        logits = positives.sparing(self.alignment(cells.naming_features, vectors))
        if asked is not None:
            logits = logits.masked_fill(~asked[:, None], -1e4)
        are_twins = (targets.boxes[:, :, None] == targets.boxes[:, None]).all(dim=3)  # (B, G, G)
        labels = logits.new_zeros(*targets.labels.shape, logits.shape[2])
        labels = labels.scatter_add(
            2, targets.labels[:, None].expand_as(are_twins), 1.0 * are_twins
        )
        ones = take(labels > 0, positives.owners) & positives.mask[..., None]
        return {
            "align": self.focal_loss(logits, positives.anchors, ones),
            "positives": positives.mask.sum().float(),
        }

    def localisation_sums(self, cells: Cells, positives: Positives) -> dict[str, torch.Tensor]:
        mask = positives.mask.float()
        wanted = centerness(centres_of(cells.anchors[positives.anchors]), positives.boxes) * mask
        giou = paired_giou(self.decode(cells, positives.anchors), positives.boxes)
        logits = take(cells.centerness, positives.anchors)
        return {
            "giou": ((1 - giou) * wanted).sum(),
            "giou_weights": wanted.sum(),
            "centerness": F.binary_cross_entropy_with_logits(logits, wanted, mask, reduction="sum"),
        }

    def box_sums(
        self, images: Images, targets: Targets, class_vectors: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        cells = self.cells(images)
        positives = self.match(cells, targets.boxes, targets.doubtful)
        counted = None if targets.counted_classes is None else targets.counted_classes > 0
        sums = self.alignment_sums(cells, positives, targets, class_vectors, counted)
        return sums | self.localisation_sums(cells, positives)

    def box_losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        positives = totals["positives"].clamp(min=1)
        return {
            "loss_align": totals["align"] / positives,
            "loss_giou": self.giou_weight * totals["giou"] / totals["giou_weights"].clamp(min=1e-6),
            "loss_centerness": self.centerness_weight * totals["centerness"] / positives,
        }

    def batch_finders(self, images: Images) -> list[Finder]:
        cells = self.cells(images)
        return [
            _CellFinder(self, cells, image, size, images.limits[image])
            for image, size in enumerate(images.image_sizes)
        ]


@dataclass
class _CellFinder(Finder):
    detector: TextATSS
    cells: Cells
    image: int
    size: tuple[int, int]
    limits: torch.Tensor  # (1, 4)

    def _probabilities(self, anchors: Any, class_vectors: torch.Tensor) -> torch.Tensor:
        features = self.cells.naming_features[self.image][anchors]
        return self.detector.alignment(features, class_vectors).sigmoid_()

    def _boxes(self, anchors: torch.Tensor) -> torch.Tensor:
        deltas = self.cells.deltas[self.image, anchors]
        boxes = self.detector.box_coder.decode(deltas, self.cells.anchors[anchors])
        return clip_boxes(boxes, self.limits)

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
        return self._probabilities(
            paired_iou(boxes[:, None], predicted).argmax(dim=1), class_vectors
        )
