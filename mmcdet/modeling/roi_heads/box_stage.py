"""One pass of a two-stage detector's head over some boxes. A cascade has several.

Shapes: B images, N boxes of each, K classes, D text width. Boxes are xyxy pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from mmcdet.modeling.classifier import TextClassifier
from mmcdet.modeling.detector import Targets
from mmcdet.modeling.ops.boxes import BoxCoder, best_matches, by_certainty, centres_of, lie_in, take
from mmcdet.modeling.roi_heads.box_heads import Features

# A box that overlaps no true one this much may hold an object that nobody labelled.
LEAST_JUDGED_IOU = 0.2


@dataclass
class StageOutputs:
    regions: torch.Tensor  # (B, N, D) unit vectors
    box_features: torch.Tensor  # (B, N, width)


class BoxStage(nn.Module):
    compiled_methods = ("forward", "sums")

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
        self.box_coder = BoxCoder(weights=tuple(box_weights))
        self.iou_threshold = iou_threshold

    def forward(self, features: Features, boxes: torch.Tensor) -> StageOutputs:
        class_features, box_features = self.head(features, boxes)
        regions = self.classifier.embed(class_features)
        return StageOutputs(
            *(rows.view(*boxes.shape[:2], rows.shape[1]) for rows in (regions, box_features))
        )

    def refine(self, outputs: StageOutputs, boxes: torch.Tensor) -> torch.Tensor:
        return self.box_coder.decode(self.regressor(outputs.box_features).float(), boxes)

    def sums(
        self,
        outputs: StageOutputs,
        boxes: torch.Tensor,
        mask: torch.Tensor,
        targets: Targets,
        class_vectors: torch.Tensor,
    ) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """Over the boxes where `mask` (B, N) is True. Also gives the refined boxes."""
        iou, owners = best_matches(targets.boxes, boxes)
        is_positive = (iou >= self.iou_threshold) & mask
        logits = self.classifier.compare(outputs.regions, class_vectors)
        labels = take(targets.labels, owners)[..., None]
        wanted = by_certainty(is_positive, targets.certainties, owners)
        one_hot = torch.zeros_like(logits).scatter(2, labels, wanted[..., None])
        counted = mask[..., None].float()
        if targets.doubtful is not None:
            is_spared = lie_in(centres_of(boxes), targets.doubtful) & ~is_positive
            counted = counted * ~is_spared[..., None]
        if targets.counted_classes is not None:
            counted = counted * targets.counted_classes[:, None]
        deltas = self.regressor(outputs.box_features).float()
        refined = self.box_coder.decode(deltas.detach(), boxes)
        matched = take(targets.boxes, owners)
        sums = {
            "cls": F.binary_cross_entropy_with_logits(logits, one_hot, counted, reduction="sum"),
            "box_reg": self.box_coder.loss_sum(deltas, boxes, matched, wanted),
            "rois": mask.sum().float(),
        }
        if self.fit is not None:  # it learns each refined box's IoU with its object
            iou, owners = best_matches(targets.boxes, refined)
            judged = by_certainty((iou >= LEAST_JUDGED_IOU) & mask, targets.certainties, owners)
            fits = self.fit(outputs.box_features)[..., 0].float()
            sums["iou"] = F.binary_cross_entropy_with_logits(fits, iou, judged, reduction="sum")
            sums["judged"] = judged.sum()
        return sums, refined
