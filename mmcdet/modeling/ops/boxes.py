"""Geometry of batches of boxes. Nothing here reads a value back from the device.

Shapes: B images, G true boxes, N other boxes. Boxes are xyxy pixels, and padding is all zeros.
"""

from collections.abc import Callable

import torch
from detectron2.modeling.box_regression import Box2BoxTransform

PAIRS_AT_ONCE = 2**26  # of true and other boxes; each temporary then takes 256 MiB
TINY_AREA = 1e-12


def take(values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """(B, N) or (B, N, C), and each image's rows (B, M) -> (B, M) or (B, M, C)"""
    if values.ndim == 3:
        rows = rows[..., None].expand(-1, -1, values.shape[2])
    return values.gather(1, rows)


def areas(boxes: torch.Tensor) -> torch.Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def has_area(boxes: torch.Tensor) -> torch.Tensor:
    """False for NaN too, so a diverged run goes on to a non-finite loss, which is named."""
    return (boxes[..., 2:] > boxes[..., :2]).all(dim=-1)


def centres_of(boxes: torch.Tensor) -> torch.Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def lie_in(points: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """(B, N, 2) or (N, 2), and (B, G, 4) -> (B, N), True for a point inside any of the boxes."""
    points, boxes = points.unsqueeze(-3), boxes[:, :, None]
    return ((boxes[..., :2] < points) & (points < boxes[..., 2:])).all(dim=3).any(dim=1)


def clip_boxes(boxes: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    """`limits` broadcasts against the boxes: width, height, width, height."""
    return boxes.clamp(min=0).minimum(limits)


def _shared_and_union(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, ...]:
    width, height = (
        (
            first[..., axis + 2].minimum(second[..., axis + 2])
            - first[..., axis].maximum(second[..., axis])
        ).clamp(min=0)
        for axis in (0, 1)
    )
    shared = width * height
    return shared, (areas(first) + areas(second) - shared).clamp(min=TINY_AREA)


def paired_iou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Of boxes that broadcast against each other."""
    shared, union = _shared_and_union(first, second)
    return shared / union


def paired_giou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """The generalised IoU. torchvision's waits for the device."""
    shared, union = _shared_and_union(first, second)
    sides = first[..., 2:].maximum(second[..., 2:]) - first[..., :2].minimum(second[..., :2])
    hull = (sides[..., 0] * sides[..., 1]).clamp(min=TINY_AREA)
    return shared / union - (hull - union) / hull


def in_bounded_memory(
    function: Callable[..., tuple[torch.Tensor, ...]], pairs_per_image: int, *batches: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """`function(*batches)`, in several parts if the images are crowded. A compiler fuses the pairs'
    temporaries away, and needs no parts."""
    if torch.compiler.is_compiling() or len(batches[0]) * pairs_per_image <= PAIRS_AT_ONCE:
        return function(*batches)
    size = max(PAIRS_AT_ONCE // pairs_per_image, 1)
    parts = map(function, *(batch.split(size) for batch in batches))
    return tuple(torch.cat(column) for column in zip(*parts, strict=True))


def best_matches(truth: torch.Tensor, boxes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """(B, G, 4), (B, N, 4) -> each box's highest IoU, and with which true box. Both are (B, N)."""

    def match(truth: torch.Tensor, boxes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(paired_iou(truth[:, :, None], boxes[:, None]).max(dim=1))

    return in_bounded_memory(match, truth.shape[1] * boxes.shape[1], truth, boxes)


def by_certainty(
    counts: torch.Tensor, certainties: torch.Tensor | None, owners: torch.Tensor
) -> torch.Tensor:
    """(B, N): where `counts` is True, the certainty (B, G) of each one's true box, and else 0."""
    return counts.float() if certainties is None else counts * take(certainties, owners)


class BoxCoder(Box2BoxTransform):
    """Detectron2's deltas, for batches."""

    def decode(self, deltas: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        return self.apply_deltas(deltas.flatten(0, -2), boxes.flatten(0, -2)).view_as(deltas)

    def loss_sum(
        self, deltas: torch.Tensor, boxes: torch.Tensor, truth: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        """L1, over the boxes (B, N, 4) each by its share (B, N). Detectron2's own `get_deltas`
        waits for the device, to refuse empty boxes."""
        sides = boxes[..., 2:] - boxes[..., :2]
        shifts = (centres_of(truth) - centres_of(boxes)) / sides
        growths = ((truth[..., 2:] - truth[..., :2]) / sides).log()
        columns = (*shifts.unbind(dim=-1), *growths.unbind(dim=-1))
        wanted = torch.stack([w * c for w, c in zip(self.weights, columns, strict=True)], dim=-1)
        shares = shares[..., None]
        return ((deltas - wanted.where(shares.bool(), 0)).abs() * shares).sum()
