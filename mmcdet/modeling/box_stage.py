"""One pass of a two-stage detector's head over some boxes. A cascade has several.

Shapes: N boxes, K classes, D text width. Boxes are xyxy pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, pairwise_iou
from torch import nn

from mmcdet.modeling.box_heads import Features
from mmcdet.modeling.detector import Target
from mmcdet.modeling.predictor import TextClassifier
from mmcdet.modeling.selection import split_by_image

# A box that overlaps no true one this much may hold an object that nobody labelled.
LEAST_JUDGED_IOU = 0.2


@dataclass
class StageOutputs:
    """Image after image."""

    regions: torch.Tensor  # (N, D) unit vectors
    box_features: torch.Tensor  # (N, width)


class BoxStage(nn.Module):
    def __init__(
        self,
        head: nn.Module,
        classifier: TextClassifier,
        box_width: int,
        box_weights: Sequence[float],
        iou_threshold: float,
        predict_iou: bool = False,
    ) -> None:
        super().__init__()
        self.head = head
        self.classifier = classifier
        hidden, last = nn.Linear(box_width, box_width), nn.Linear(box_width, 4)
        nn.init.kaiming_uniform_(hidden.weight, a=1)
        nn.init.normal_(last.weight, std=0.001)
        nn.init.zeros_(hidden.bias)
        nn.init.zeros_(last.bias)
        self.regressor = nn.Sequential(hidden, nn.ReLU(), last)  # the same for every class
        self.fit: nn.Module | None = None
        if predict_iou:
            self.fit = nn.Sequential(
                nn.Linear(box_width, box_width), nn.ReLU(), nn.Linear(box_width, 1)
            )
        self.box_coder = Box2BoxTransform(weights=tuple(box_weights))
        self.matcher = Matcher([iou_threshold], [0, 1])

    def forward(self, features: Features, boxes: list[torch.Tensor]) -> StageOutputs:
        class_features, box_features = self.head(features, boxes)
        return StageOutputs(self.classifier.embed(class_features), box_features)

    @torch.no_grad()
    def refine(self, outputs: StageOutputs, boxes: list[torch.Tensor]) -> list[torch.Tensor]:
        deltas = self.regressor(outputs.box_features).float()
        refined = self.box_coder.apply_deltas(deltas, torch.cat(boxes))
        return split_by_image(refined, boxes)

    def match(self, boxes: torch.Tensor, target: Target) -> torch.Tensor:
        """(N,): each box's true box, or -1."""
        matches, is_positive = self.matcher(pairwise_iou(Boxes(target.boxes), Boxes(boxes)))
        return matches.where(is_positive == 1, -1)

    def sums(
        self,
        outputs: StageOutputs,
        boxes: list[torch.Tensor],
        targets: Sequence[Target],
        class_vectors: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        logits = self.classifier.compare(outputs.regions, class_vectors)
        one_hot, counted = torch.zeros_like(logits), torch.ones_like(logits)
        positive_rows, wanted_deltas, first = [], [], 0
        for image_boxes, target in zip(boxes, targets, strict=True):
            matches = self.match(image_boxes, target)
            positives = (matches >= 0).nonzero()[:, 0]
            matches = matches[positives]
            positive_rows.append(first + positives)
            one_hot[positive_rows[-1], target.labels[matches]] = 1
            wanted_deltas.append(
                self.box_coder.get_deltas(image_boxes[positives], target.boxes[matches])
            )
            if target.counted_classes is not None:
                counted[first : first + len(image_boxes)] = target.counted_classes
            first += len(image_boxes)
        deltas = self.regressor(outputs.box_features[torch.cat(positive_rows)]).float()
        return self._fit_sums(outputs, boxes, targets) | {
            "cls": F.binary_cross_entropy_with_logits(logits, one_hot, counted, reduction="sum"),
            "box_reg": (deltas - torch.cat(wanted_deltas)).abs().sum(),
            "rois": logits.new_tensor(len(logits)),
        }

    def _fit_sums(
        self, outputs: StageOutputs, boxes: list[torch.Tensor], targets: Sequence[Target]
    ) -> dict[str, torch.Tensor]:
        """Learning each refined box's IoU with its object."""
        if self.fit is None:
            return {}
        overlaps = torch.cat(
            [
                F.pad(pairwise_iou(Boxes(own), Boxes(target.boxes)), (0, 1)).amax(dim=1)
                for own, target in zip(self.refine(outputs, boxes), targets, strict=True)
            ]
        )
        is_judged = (overlaps >= LEAST_JUDGED_IOU).float()
        logits = self.fit(outputs.box_features)[:, 0].float()
        loss = F.binary_cross_entropy_with_logits(logits, overlaps, is_judged, reduction="sum")
        return {"iou": loss, "judged": is_judged.sum()}
