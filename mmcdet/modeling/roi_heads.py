"""A two-stage detector's second stage: one box stage or a cascade, and perhaps masks.

Shapes: N boxes, K classes, D text width. Boxes are xyxy pixels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from detectron2.structures import Instances
from torch import nn

from mmcdet.errors import UserError
from mmcdet.modeling.box_heads import Features
from mmcdet.modeling.box_stage import BoxStage
from mmcdet.modeling.clip_naming import ClipNamer
from mmcdet.modeling.detector import Finder, Target, detections
from mmcdet.modeling.mask_head import MaskHead
from mmcdet.modeling.predictor import TextClassifier, sigmoid_
from mmcdet.modeling.registries import registered
from mmcdet.modeling.selection import (
    Proposals,
    best_after_nms,
    clip_boxes,
    sample_positives_and_negatives,
    split_by_image,
)

Size = tuple[int, int]


class TextROIHeads(nn.Module):
    @configurable
    def __init__(
        self,
        *,
        stages: Sequence[BoxStage],
        mask_head: MaskHead | None,
        namer: ClipNamer | None,
        rois_per_image: int,
        positive_fraction: float,
        score_threshold: float,
        nms_threshold: float,
        use_objectness: bool,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self._stages = list(stages)
        self.suffixes = [f"_stage{n}" for n in range(len(stages))] if len(stages) > 1 else [""]
        self.mask_head = mask_head
        self.namer = namer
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
        cascade = cfg.MODEL.ROI_BOX_CASCADE_HEAD
        ious = cascade.IOUS or heads.IOU_THRESHOLDS
        weights = cascade.BBOX_REG_WEIGHTS if cascade.IOUS else [head_cfg.BBOX_REG_WEIGHTS]
        if len(ious) != len(weights):
            raise UserError(f"The IoU thresholds {ious} need as many sets of BBOX_REG_WEIGHTS.")
        stages: list[BoxStage] = []
        for iou, box_weights in zip(ious, weights, strict=True):
            head = build_head(cfg, input_shape)
            classifier = TextClassifier(head.class_width, text_width, cfg.MODEL.CLASSIFIER.SCALE)
            judges = head_cfg.PREDICT_IOU and len(stages) == len(ious) - 1
            stages.append(BoxStage(head, classifier, head.box_width, box_weights, iou, judges))
        return {
            "stages": stages,
            "mask_head": MaskHead(cfg, input_shape) if cfg.MODEL.MASK_ON else None,
            "namer": ClipNamer(cfg, text_width) if cfg.MODEL.CLIP_NAMING.ENABLED else None,
            "rois_per_image": heads.BATCH_SIZE_PER_IMAGE,
            "positive_fraction": heads.POSITIVE_FRACTION,
            "score_threshold": heads.SCORE_THRESH_TEST,
            "nms_threshold": heads.NMS_THRESH_TEST,
            "use_objectness": heads.MULT_PROPOSAL_SCORE,
        }

    def embed(self, features: Features, boxes: list[torch.Tensor]) -> torch.Tensor:
        """(N, D) unit vectors, image after image. A cascade's stages all learn from their mean."""
        regions = [stage(features, boxes).regions for stage in self._stages]
        return F.normalize(sum(regions[1:], regions[0])) if regions[1:] else regions[0]

    def sums(
        self,
        features: Features,
        proposals: Sequence[Proposals],
        targets: Sequence[Target],
        image_sizes: Sequence[Size],
        class_vectors: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        boxes = list(map(self._sample, proposals, targets))
        sums = {}
        if self.mask_head is not None:
            matches = list(map(self._stages[0].match, boxes, targets))
            sums = self.mask_head.sums(features, boxes, matches, targets)
        if len(self._stages) > 1:
            features = {
                name: _with_gradient(x, 1 / len(self._stages)) for name, x in features.items()
            }
        for stage, suffix in zip(self._stages, self.suffixes, strict=True):
            outputs = stage(features, boxes)
            own = stage.sums(outputs, boxes, targets, class_vectors)
            sums |= {name + suffix: value for name, value in own.items()}
            if stage is not self._stages[-1]:
                clipped = map(clip_boxes, stage.refine(outputs, boxes), image_sizes)
                boxes = [b[(b[:, 2:] > b[:, :2]).all(dim=1)] for b in clipped]
        return sums

    def _sample(self, proposals: Proposals, target: Target) -> torch.Tensor:
        boxes = torch.cat([proposals.boxes, target.boxes])
        is_positive = self._stages[0].match(boxes, target) >= 0
        chosen = sample_positives_and_negatives(
            is_positive.long(), self.rois_per_image, self.positive_fraction, target.rng
        )
        return boxes[torch.cat(chosen)]

    def losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        losses = {
            f"loss_{name}{suffix}": totals[name + suffix] / totals["rois" + suffix].clamp(min=1)
            for suffix in self.suffixes
            for name in ("cls", "box_reg")
        }
        if self._stages[-1].fit is not None:
            last = self.suffixes[-1]
            losses["loss_iou"] = totals["iou" + last] / totals["judged" + last].clamp(min=1)
        if self.mask_head is not None:
            losses["loss_mask"] = totals["mask"] / totals["mask_cells"].clamp(min=1)
        return losses

    def finders(
        self, features: Features, proposals: Sequence[Proposals], image_sizes: Sequence[Size]
    ) -> list[Finder]:
        boxes, regions = [proposal.boxes for proposal in proposals], []
        for stage in self._stages:
            outputs = stage(features, boxes)
            regions.append(outputs.regions)
            boxes = list(map(clip_boxes, stage.refine(outputs, boxes), image_sizes))
        by_image = split_by_image(torch.stack(regions, dim=1), boxes)
        fits: Sequence[torch.Tensor | None] = [None] * len(boxes)
        if stage.fit is not None:
            fits = split_by_image(stage.fit(outputs.box_features).sigmoid(), boxes)
        return [
            _RegionFinder(
                self,
                {name: level[i : i + 1] for name, level in features.items()},
                Proposals(boxes[i], proposals[i].objectness),
                by_image[i],
                fits[i],
                size,
            )
            for i, size in enumerate(image_sizes)
        ]


@dataclass
class _RegionFinder(Finder):
    heads: TextROIHeads
    features: Features  # of this image alone
    refined: Proposals
    regions: torch.Tensor  # (N, stages, D)
    fits: torch.Tensor | None  # (N, 1) predicted IoU
    size: Size

    def _probabilities(
        self, boxes: torch.Tensor, regions: torch.Tensor, class_vectors: torch.Tensor
    ) -> torch.Tensor:
        classifier, namer = self.heads._stages[0].classifier, self.heads.namer
        own = sigmoid_(classifier.compare(regions, class_vectors)).mean(dim=1)
        if namer is None:
            return own
        return namer.blend(own, namer.embed(self.features, boxes), boxes, class_vectors)

    def find(self, class_vectors: torch.Tensor, count: int, with_masks: bool) -> Instances:
        heads, boxes = self.heads, self.refined.boxes
        scores = self._probabilities(boxes, self.regions, class_vectors)
        if self.fits is not None:
            scores = scores * self.fits
        if heads.use_objectness:
            scores = scores.mul_(self.refined.objectness[:, None]).sqrt_()
        rows, classes = (scores > heads.score_threshold).nonzero().unbind(dim=1)
        scores = scores[rows, classes]
        kept = best_after_nms(boxes[rows], scores, heads.nms_threshold, count, classes)
        found = detections(
            self.size,
            boxes[rows[kept]],
            scores[kept],
            classes[kept],
            F.normalize(self.regions[rows[kept]].mean(dim=1)),
        )
        if heads.mask_head is not None and with_masks:
            # Masks know no class, and one box is often found under many.
            distinct, copies = rows[kept].unique(return_inverse=True)
            found.pred_masks = heads.mask_head(self.features, [boxes[distinct]]).sigmoid()[copies]
        return found

    def proposals(self, class_vectors: torch.Tensor, count: int) -> torch.Tensor:
        return self.refined.boxes[:count]

    def name(self, boxes: torch.Tensor, class_vectors: torch.Tensor) -> torch.Tensor:
        regions = [stage(self.features, [boxes]).regions for stage in self.heads._stages]
        return self._probabilities(boxes, torch.stack(regions, dim=1), class_vectors)


def _with_gradient(features: torch.Tensor, factor: float) -> torch.Tensor:
    """The same values, with the gradient that flows back through them scaled."""
    view = features.view_as(features)
    if view.requires_grad:
        view.register_hook(lambda gradient: gradient * factor)
    return view
