"""Choosing the regions of a captioned image (Table 1a), and training the score that chooses.

Shapes: B images, A anchors, R chosen regions, C channels, K concepts of the step, D text width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from aligndet.assignment import centres_of, paired_iou
from aligndet.atss import Positives, TextATSS
from aligndet.head import Cells
from mmcdet.modeling.predictor import full_precision
from mmcdet.modeling.selection import best_after_nms

PRIOR_LOGIT = math.log(0.01 / 0.99)
MEAN_ACTIVATION = (2 * math.pi) ** -0.5  # of a ReLU after a norm
CONCEPTS_AT_ONCE = 4096


@dataclass
class Proposals:
    features: torch.Tensor  # (B, R, C)
    offsets: torch.Tensor  # (B, R) added to each region's w: log o_k, or zero
    boxes: torch.Tensor  # (B, R, 4) xyxy pixels
    mask: torch.Tensor  # (B, R), False in the padding


class ProposalSelector(nn.Module):
    """`objectness` is o_k = sigmoid(W_v f_k + W_t t + b), with t the step's mean concept.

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
        self.is_learned = kind in ("objectness", "class", "iou")
        if self.is_learned:
            self.visual = nn.Linear(channels, 1, bias=kind != "objectness")
            # o_k has no learned bias, so the weights themselves make objects start out rare.
            mean = 0 if kind == "iou" else PRIOR_LOGIT / (MEAN_ACTIVATION * channels)
            nn.init.normal_(self.visual.weight, mean, std=0.01)
        if kind == "objectness":
            self.textual = nn.Linear(text_width, 1, bias=False)

    def _learned_logits(self, cells: Cells, vectors: torch.Tensor) -> torch.Tensor:
        """(B, A), with b = 0. vectors is (K, D)."""
        with full_precision(vectors):
            if self.kind != "objectness":
                return self.visual(cells.box_features.float())[..., 0]
            mean = vectors.sum(dim=0) / max(len(vectors), 1)
            return self.visual(cells.class_features.float())[..., 0] + self.textual(mean)

    def loss_sum(
        self, detector: TextATSS, cells: Cells, positives: Positives, vectors: torch.Tensor
    ) -> torch.Tensor:
        """On box data: ATSS's positives, or their boxes' IoU."""
        logits = self._learned_logits(cells, vectors)
        if self.kind != "iou":
            return detector.focal_loss(logits, positives.places)
        iou = paired_iou(detector.decode(cells, *positives.places).detach(), positives.boxes)
        return F.binary_cross_entropy_with_logits(logits[positives.places], iou, reduction="sum")

    def forward(
        self,
        detector: TextATSS,
        cells: Cells,
        image_sizes: Sequence[tuple[int, int]],
        vectors: torch.Tensor,
    ) -> Proposals:
        """`vectors` holds the whole step's concepts: an image's own would give its caption away."""
        if self.is_learned:
            logits = self._learned_logits(cells, vectors)
        elif self.kind == "centerness":
            logits = cells.centerness
        else:
            logits = _best_similarity(cells.naming_features, detector.alignment.project(vectors))
        sides = logits.new_tensor(image_sizes).flip(1)[:, None]  # (B, 1, 2) width, height
        in_picture = (centres_of(cells.anchors) < sides).all(dim=2)
        in_picture[:, 0] = True  # a picture may be smaller than half a cell
        chosen = self._best(detector, cells, logits.detach().masked_fill(~in_picture, -torch.inf))
        images = torch.arange(len(chosen), device=chosen.device)[:, None]
        mask, chosen = (chosen >= 0) & in_picture[images, chosen], chosen.clamp(min=0)
        offsets = F.logsigmoid(logits[images, chosen] + self.bias)
        boxes = detector.decode(cells, images, chosen).detach()
        return Proposals(
            features=cells.naming_features[images, chosen].float(),
            offsets=offsets if self.kind == "objectness" else torch.zeros_like(offsets),
            boxes=boxes.clamp(min=0).minimum(sides.repeat(1, 1, 2)),
            mask=mask,
        )

    @torch.no_grad()
    def _best(self, detector: TextATSS, cells: Cells, scores: torch.Tensor) -> torch.Tensor:
        """(B, R) anchors, padded with -1."""
        if self.nms_threshold >= 1:
            rows = list(scores.argsort(dim=1, descending=True, stable=True)[:, : self.count])
        else:
            anchors = torch.arange(scores.shape[1], device=scores.device)
            rows = [
                best_after_nms(
                    detector.decode(cells, i, anchors), row, self.nms_threshold, self.count
                )
                for i, row in enumerate(scores)
            ]
        return torch.stack([F.pad(row, (0, self.count - len(row)), value=-1) for row in rows])


@torch.no_grad()
def _best_similarity(features: torch.Tensor, concepts: torch.Tensor) -> torch.Tensor:
    """(B, A, C), (K, C) -> (B, A)"""
    best = torch.full(features.shape[:2], torch.finfo().min, device=features.device)
    for image, row in zip(features, best, strict=True):
        for chunk in concepts.split(CONCEPTS_AT_ONCE) if len(concepts) else ():
            row.clamp_(min=(image.float() @ chunk.T).amax(dim=1).float())
    return best
