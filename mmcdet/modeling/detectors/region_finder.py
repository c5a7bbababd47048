"""A two-stage detector's detections.

Shapes: N boxes of an image, K classes, D text width. Boxes are xyxy pixels.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.structures import Instances

from mmcdet.modeling.classifier import sigmoid_
from mmcdet.modeling.detector import Finder, Images, detections
from mmcdet.modeling.ops.boxes import clip_boxes
from mmcdet.modeling.ops.selection import Proposals, best_after_nms
from mmcdet.modeling.roi_heads.box_heads import Features
from mmcdet.modeling.roi_heads.heads import TextROIHeads

Precision = Callable[[], AbstractContextManager[Any]]


def region_finders(
    heads: TextROIHeads,
    features: Features,
    proposals: Proposals,
    images: Images,
    precision: Precision,
) -> list[Finder]:
    boxes, regions = proposals.boxes, []
    for stage in heads.box_stages:
        outputs = stage(features, boxes)
        regions.append(outputs.regions)
        boxes = clip_boxes(stage.refine(outputs, boxes), images.limits)
    fits = None if stage.fit is None else stage.fit(outputs.box_features).float().sigmoid()
    by_stage, finders = torch.stack(regions, dim=2), list[Finder]()
    for image, size in enumerate(images.image_sizes):
        rows = proposals.mask[image].nonzero()[:, 0]
        finder = _RegionFinder(
            heads,
            {name: level[image : image + 1] for name, level in features.items()},
            boxes[image, rows],
            proposals.objectness[image, rows],
            by_stage[image, rows],
            None if fits is None else fits[image, rows],
            size,
            precision,
        )
        finders.append(finder)
    return finders


@dataclass
class _RegionFinder(Finder):
    heads: TextROIHeads
    features: Features  # of this image alone
    boxes: torch.Tensor  # (N, 4) refined, the best proposal first
    objectness: torch.Tensor  # (N,)
    regions: torch.Tensor  # (N, stages, D)
    fits: torch.Tensor | None  # (N, 1) predicted IoU
    size: tuple[int, int]
    precision: Precision

    def _probabilities(
        self, boxes: torch.Tensor, regions: torch.Tensor, class_vectors: torch.Tensor
    ) -> torch.Tensor:
        classifier, namer = self.heads.box_stages[0].classifier, self.heads.namer
        own = sigmoid_(classifier.compare(regions, class_vectors)).mean(dim=1)
        if namer is None:
            return own
        with self.precision():
            named = namer.embed(self.features, boxes)
        return namer.blend(own, named, boxes, class_vectors)

    def find(self, class_vectors: torch.Tensor, count: int, with_masks: bool) -> Instances:
        heads, boxes = self.heads, self.boxes
        scores = self._probabilities(boxes, self.regions, class_vectors)
        if self.fits is not None:
            scores = scores * self.fits
        if heads.use_objectness:
            scores = scores.mul_(self.objectness[:, None]).sqrt_()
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
            with self.precision():
                logits = heads.mask_head(self.features, boxes[distinct], torch.zeros_like(distinct))
            found.pred_masks = logits.sigmoid()[copies]
        return found

    def proposals(self, class_vectors: torch.Tensor, count: int) -> torch.Tensor:
        return self.boxes[:count]

    def name(self, boxes: torch.Tensor, class_vectors: torch.Tensor) -> torch.Tensor:
        with self.precision():
            regions = [stage(self.features, boxes[None]).regions for stage in self.heads.box_stages]
        return self._probabilities(boxes, torch.stack(regions, dim=2)[0], class_vectors)
