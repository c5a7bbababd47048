"""ATSS's assignment of boxes to anchors, for a whole batch at once.

Shapes: B images, N boxes, A anchors over all levels, K candidates of a box. Boxes are xyxy pixels.
"""

from collections.abc import Sequence

import torch

from mmcdet.modeling.ops.boxes import centres_of, in_bounded_memory, paired_iou
from mmcdet.modeling.proposals.dense import cell_centres

INSIDE_MARGIN = 0.01


def make_anchors(
    map_size: Sequence[int], stride: int, scale: float, device: torch.device
) -> torch.Tensor:
    """(cells, 4): one square on each cell's centre, row by row."""
    centres = cell_centres(map_size, stride, device)
    return torch.cat([centres - scale * stride / 2, centres + scale * stride / 2], dim=1)


def centerness(points: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """(..., 2), (..., 4) -> (...): 1 at a box's centre, and 0 on its edge."""
    before, after = points - boxes[..., :2], boxes[..., 2:] - points
    return (torch.minimum(before, after) / torch.maximum(before, after)).prod(dim=-1).sqrt()


@torch.no_grad()
def assign(
    anchors: torch.Tensor,
    level_sizes: Sequence[int],
    boxes: torch.Tensor,
    candidates_per_level: int,
) -> torch.Tensor:
    """(B, A): each anchor's box, or -1. boxes (B, N, 4) is padded with empty boxes."""

    def part(own: torch.Tensor) -> tuple[torch.Tensor]:
        return (_assign(anchors, level_sizes, own, candidates_per_level),)

    return in_bounded_memory(part, boxes.shape[1] * len(anchors), boxes)[0]


def _assign(
    anchors: torch.Tensor,
    level_sizes: Sequence[int],
    boxes: torch.Tensor,
    candidates_per_level: int,
) -> torch.Tensor:
    num_boxes, points = boxes.shape[1], centres_of(anchors)
    x, y = centres_of(boxes)[..., None].unbind(dim=2)
    distances = (x - points[:, 0]).square() + (y - points[:, 1]).square()  # (B, N, A)
    nearest, first = [], 0
    for level in distances.split(list(level_sizes), dim=2):
        count = min(candidates_per_level, level.shape[2])
        nearest.append(first + level.topk(count, dim=2, largest=False).indices)
        first += level.shape[2]
    candidates = torch.cat(nearest, dim=2)  # (B, N, K)

    boxes = boxes[:, :, None]
    iou = paired_iou(anchors[candidates], boxes)
    margins = torch.cat(
        [points[candidates] - boxes[..., :2], boxes[..., 2:] - points[candidates]], 3
    )
    is_positive = iou >= iou.mean(dim=2, keepdim=True) + iou.std(dim=2, keepdim=True)
    is_positive &= margins.amin(dim=3) > INSIDE_MARGIN

    # An anchor that several boxes want goes to the highest IoU, and then to the first box.
    claims, claimed = iou.where(is_positive, -1).flatten(1), candidates.flatten(1)
    best = claims.new_zeros(len(boxes), len(anchors)).scatter_reduce(1, claimed, claims, "amax")
    claimants = torch.arange(claims.shape[1], device=boxes.device) // candidates.shape[2]
    winners = claimants.where(claims == best.gather(1, claimed), num_boxes)
    matches = torch.full_like(best, num_boxes, dtype=torch.long)
    matches.scatter_reduce_(1, claimed, winners, "amin")
    return matches.where(matches < num_boxes, -1)
