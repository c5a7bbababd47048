"""Choosing among boxes: seeded sampling for training, and NMS. Boxes are xyxy pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torchvision.ops import batched_nms, nms


@dataclass
class Proposals:
    boxes: torch.Tensor  # (N, 4), best first
    objectness: torch.Tensor  # (N,) in 0..1


def sample_positives_and_negatives(
    labels: torch.Tensor, count: int, positive_fraction: float, rng: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices of up to `count` of the labels (N,): 1 is positive, 0 negative, -1 ignored."""

    def draw(label: int, wanted: int) -> torch.Tensor:
        candidates = (labels == label).nonzero()[:, 0]
        chosen = torch.randperm(len(candidates), generator=rng)[:wanted]
        return candidates[chosen.to(labels.device)]

    positives = draw(1, int(count * positive_fraction))
    return positives, draw(0, count - len(positives))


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


def clip_boxes(boxes: torch.Tensor, image_size: tuple[int, int]) -> torch.Tensor:
    height, width = image_size
    x, y = boxes[:, 0::2].clamp(0, width), boxes[:, 1::2].clamp(0, height)
    return torch.stack([x, y], dim=2).flatten(1)


def split_by_image(rows: torch.Tensor, boxes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """`rows` has one for each of `boxes`, image after image."""
    return [rows] if len(boxes) == 1 else list(rows.split([len(own) for own in boxes]))


def part_indices(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """For each row of the concatenated matrices, the index of the one that it came from."""
    return torch.cat([torch.full_like(part[:, 0], n).long() for n, part in enumerate(parts)])
