"""Choosing the best boxes, and NMS.

Shapes: B images, N boxes of each, R chosen ones. Boxes are xyxy pixels.
"""

from dataclasses import dataclass

import torch
from torchvision.ops import batched_nms, nms

from mmcdet.modeling.ops.boxes import take

BOXES_PER_NMS = 8192  # images share a call up to this many, since its cost is quadratic
IMAGE_SPACING = 2.0**20  # pixels; in float64, such shifts round no corner


@dataclass
class Proposals:
    """Best first, and zero in the padding."""

    boxes: torch.Tensor  # (B, R, 4)
    objectness: torch.Tensor  # (B, R) in 0..1
    mask: torch.Tensor  # (B, R), False in the padding

    @classmethod
    def of(
        cls, boxes: torch.Tensor, objectness: torch.Tensor, rows: torch.Tensor, mask: torch.Tensor
    ) -> "Proposals":
        """From all candidates, and what `batch_after_nms` gives."""
        chosen = take(boxes, rows).where(mask[..., None], 0)
        return cls(chosen, take(objectness, rows).where(mask, 0), mask)

    def trimmed(self) -> "Proposals":
        """Without the padding that all images have. This waits for the device."""
        used = self.mask.any(dim=0).nonzero()[:, 0]
        return Proposals(*(values[:, used] for values in vars(self).values()))


def top_indices(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Of the `count` highest along the last axis, or of all if there are fewer. Best first."""
    if torch.jit.is_tracing():  # `min` would fix the traced picture's size in an exported graph
        return scores.argsort(dim=-1, descending=True)[..., :count]
    return scores.topk(min(count, scores.shape[-1])).indices


def _best_first(scores: torch.Tensor, count: int) -> torch.Tensor:
    """The start of a stable sort, without sorting the rest. `topk` orders ties as it likes."""
    if count >= len(scores):
        return scores.argsort(descending=True, stable=True)
    is_worse = scores < scores.topk(count).values[-1:]
    rows = (~is_worse).nonzero()[:, 0]
    return rows[scores[rows].argsort(descending=True, stable=True)[:count]]


def best_after_nms(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    threshold: float,
    count: int,
    classes: torch.Tensor | None = None,
) -> torch.Tensor:
    """Indices of the `count` best boxes that survive NMS, within each class if there are classes.

    A box is only ever suppressed by a better one, so NMS over the best few gives the start of the
    full answer. Only as many boxes as that takes are looked at.
    """

    def survivors(rows: torch.Tensor) -> torch.Tensor:
        ranks = -torch.arange(rows.shape[0], device=rows.device).float()  # breaks ties
        if classes is None:
            return rows[nms(boxes[rows], ranks, threshold)[:count]]
        # Classes are kept apart by a shift that grows with their number, at which float32 would
        # round the corners. ONNX's NMS takes nothing wider.
        dtype = torch.float32 if torch.jit.is_tracing() else torch.float64
        kept = batched_nms(boxes[rows].to(dtype), ranks.to(dtype), classes[rows], threshold)
        return rows[kept[:count]]

    if torch.jit.is_tracing():  # a graph has no loop, and ONNX's sort is always stable
        return survivors(scores.argsort(descending=True))
    length = max(4 * count, 1)
    while len(kept := survivors(_best_first(scores, length))) < count and length < len(scores):
        length *= 3
    return kept


def batch_after_nms(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    is_candidate: torch.Tensor,
    threshold: float,
    count: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`best_after_nms` for boxes (B, N, 4): indices (B, R), and a mask without the padding.

    R is the lesser of `count` and N.
    """
    if torch.jit.is_tracing():  # such a graph takes one image
        rows = is_candidate[0].nonzero()[:, 0]
        rows = rows[best_after_nms(boxes[0, rows], scores[0, rows], threshold, count)][None]
        return rows, rows >= 0
    order = scores.where(is_candidate, -torch.inf).argsort(dim=1, descending=True, stable=True)
    boxes = take(boxes.where(is_candidate[..., None], 0), order)
    is_candidate, total, length = take(is_candidate, order), order.shape[1], 4 * count
    while True:
        length = total if 2 * length >= total else length
        kept = _survives(boxes[:, :length], threshold) & is_candidate[:, :length]
        if length == total or not (is_candidate[:, length] & (kept.sum(dim=1) < count)).any():
            break
        length *= 3
    places = kept.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
    return take(order, places), take(kept, places)


def _survives(boxes: torch.Tensor, threshold: float) -> torch.Tensor:
    """(B, N, 4), best first -> (B, N). Images are moved apart, so that one call takes several."""
    count, length, _ = boxes.shape
    shifts = IMAGE_SPACING * torch.arange(count, device=boxes.device).double()[:, None, None]
    apart = (boxes.clamp(-IMAGE_SPACING / 2, IMAGE_SPACING / 2) + shifts).flatten(0, 1)
    ranks = torch.arange(len(apart), 0, -1, device=boxes.device).double()
    kept = torch.zeros(len(apart), dtype=torch.bool, device=boxes.device)
    size = length * max(BOXES_PER_NMS // length, 1)
    for own, own_ranks, flags in zip(*(t.split(size) for t in (apart, ranks, kept)), strict=True):
        flags.index_fill_(0, nms(own, own_ranks, threshold), True)
    return kept.view(count, length)
