"""Choosing the regions of a captioned image (Table 1a), and training the score that chooses.

Shapes: B images, A anchors, R chosen regions, C channels, K concepts of the step, D text width.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from aligndet.atss import Positives, TextATSS
from aligndet.head import Cells
from mmcdet.modeling.classifier import full_precision
from mmcdet.modeling.ops.boxes import centres_of, clip_boxes, paired_iou, take
from mmcdet.modeling.ops.selection import Proposals, batch_after_nms

PRIOR_LOGIT = math.log(0.01 / 0.99)
MEAN_ACTIVATION = (2 * math.pi) ** -0.5  # of a ReLU after a norm
SIMILARITIES_AT_ONCE = 2**26


@dataclass
class AnchorRegions(Proposals):
    """Proposals with what Eq. 1 compares."""

    features: torch.Tensor  # (B, R, C)
    offsets: torch.Tensor  # (B, R) added to each region's w: log o_k, or zero


class ProposalSelector(nn.Module):
    """`objectness` is o_k = sigmoid(W_v f_k + W_t t + b), with t the step's mean concept.

    That text term is one number for all anchors, so it cannot change their ranking. In
    `objectness_by_text`, it is a learned multiple of each anchor's best w over the step's concepts.
    `class` and `iou` are extra outputs of the box tower. `centerness` and `similarity` need none.
    """

    def __init__(
        self,
        kind: str,
        channels: int,
        text_width: int,
        bias: float,
        count: int,
        nms_threshold: float,
    ) -> None:
        super().__init__()
        self.kind = kind
        self.bias = bias
        self.count = count
        self.nms_threshold = nms_threshold
        self.is_objectness = kind in ("objectness", "objectness_by_text")
        self.is_learned = self.is_objectness or kind in ("class", "iou")
        if self.is_learned:
            self.visual = nn.Linear(channels, 1, bias=not self.is_objectness)
            # o_k has no learned bias, so the weights themselves make objects start out rare.
            mean = 0 if kind == "iou" else PRIOR_LOGIT / (MEAN_ACTIVATION * channels)
            nn.init.normal_(self.visual.weight, mean, std=0.01)
        if kind == "objectness":
            self.textual = nn.Linear(text_width, 1, bias=False)
        elif kind == "objectness_by_text":
            self.text_weight = nn.Parameter(torch.zeros(()))

    def _learned_logits(
        self, detector: TextATSS, cells: Cells, vectors: torch.Tensor
    ) -> torch.Tensor:
        """(B, A), with b = 0. vectors is (K, D)."""
        with full_precision(vectors):
            if not self.is_objectness:
                return self.visual(cells.box_features.float())[..., 0]
            visual = self.visual(cells.class_features.float())[..., 0]
            if self.kind == "objectness":
                return visual + self.textual(vectors.sum(dim=0) / max(len(vectors), 1))
            return visual + self.text_weight * _best_similarity(detector, cells, vectors)

    def loss_sum(
        self, detector: TextATSS, cells: Cells, positives: Positives, vectors: torch.Tensor
    ) -> torch.Tensor:
        """On box data: ATSS's positives, or their boxes' IoU."""
        logits = self._learned_logits(detector, cells, vectors)
        if self.kind != "iou":
            ones = positives.mask[..., None]
            return detector.focal_loss(
                positives.sparing(logits[..., None]), positives.anchors, ones
            )
        iou = paired_iou(detector.decode(cells, positives.anchors).detach(), positives.boxes)
        return F.binary_cross_entropy_with_logits(
            take(logits, positives.anchors), iou, positives.mask.float(), reduction="sum"
        )

    def forward(
        self, detector: TextATSS, cells: Cells, limits: torch.Tensor, vectors: torch.Tensor
    ) -> AnchorRegions:
        """`vectors` holds the whole step's concepts: an image's own would give its caption away."""
        if self.is_learned:
            logits = self._learned_logits(detector, cells, vectors)
        elif self.kind == "centerness":
            logits = cells.centerness
        else:
            logits = _best_similarity(detector, cells, vectors)
        in_picture = (centres_of(cells.anchors) < limits[..., :2]).all(dim=2)
        in_picture[:, 0] = True  # a picture may be smaller than half a cell
        chosen, mask = self._best(detector, cells, logits.detach(), in_picture)
        offsets = F.logsigmoid(take(logits, chosen) + self.bias)
        return AnchorRegions(
            objectness=take(logits, chosen).detach().sigmoid(),
            features=take(cells.naming_features, chosen).float(),
            offsets=offsets if self.is_objectness else torch.zeros_like(offsets),
            boxes=clip_boxes(detector.decode(cells, chosen).detach(), limits),
            mask=mask,
        )

    @torch.no_grad()
    def _best(
        self, detector: TextATSS, cells: Cells, scores: torch.Tensor, allowed: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Anchors (B, R), and a mask that is False in the padding."""
        if self.nms_threshold < 1:
            boxes = detector.box_coder.decode(cells.deltas, cells.anchors.expand_as(cells.deltas))
            return batch_after_nms(boxes, scores, allowed, self.nms_threshold, self.count)
        order = scores.where(allowed, -torch.inf).argsort(dim=1, descending=True, stable=True)
        return order[:, : self.count], take(allowed, order[:, : self.count])


@torch.no_grad()
def _best_similarity(detector: TextATSS, cells: Cells, vectors: torch.Tensor) -> torch.Tensor:
    """(B, A): the highest w that any of the concepts (K, D) gives each anchor."""
    features, concepts = cells.naming_features, detector.alignment.project(vectors)
    rows = features.flatten(0, 1).float().split(max(SIMILARITIES_AT_ONCE // len(concepts), 1))
    return (
        torch.cat([(own @ concepts.T).amax(dim=1) for own in rows]).view(len(features), -1).float()
    )
