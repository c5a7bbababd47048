"""Mask targets, drawn on the device from the polygons' edges.

They are the cells that pycocotools would fill: it rounds the corners to a finer grid, walks each
edge along its longer axis, and notes where the walk passes the middle of a column.

Shapes: B images, G true boxes, E edges, N boxes, Q pairs of a box and an edge, M cells a side.
"""

from dataclasses import dataclass

import torch

FINE = 5  # steps of the finer grid in a cell
LEAST_SIDE = 0.1  # Detectron2's, in pixels


@dataclass
class Outlines:
    edges: torch.Tensor  # (E, 4) float64 pixels, box after box: x, y of the start and of the end
    counts: torch.Tensor  # (B, G) of each true box's edges

    def within(
        self, boxes: torch.Tensor, owners: torch.Tensor, num_pairs: int, side: int
    ) -> torch.Tensor:
        """(N, M, M): the outline of each of `owners` (N,), which index B x G, as seen through one
        of `boxes` (N, 4). They have `num_pairs` edges in all."""
        all_counts = self.counts.flatten()
        counts = all_counts[owners]
        rows = torch.repeat_interleave(counts, output_size=num_pairs)  # (Q,)
        skipped = all_counts.cumsum(dim=0)[owners] - counts.cumsum(dim=0)
        edges = self.edges[torch.arange(num_pairs, device=rows.device) + skipped[rows]]
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=LEAST_SIDE)
        scales = torch.full_like(sides, side) / sides
        ends = (edges.view(-1, 2, 2) - boxes[rows, None, :2]) * scales[rows, None]
        tops, signs = _crossings((FINE * ends + 0.5).trunc(), side)
        columns = torch.arange(side, device=rows.device)
        places = (rows[:, None] * (side + 1) + tops) * side + columns
        changes = signs.new_zeros(len(boxes) * (side + 1) * side)
        changes.scatter_add_(0, places.flatten(), signs.flatten())
        return changes.view(-1, side + 1, side)[:, :side].cumsum(dim=1) != 0


def _crossings(ends: torch.Tensor, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Edges (Q, 2, 2) on the finer grid -> for each column, the first cell under the edge, and 1 or
    -1 by the way in which the edge passes, or 0 if it does not. Both are (Q, M)."""
    first, second = ends[..., None].unbind(dim=1)  # each (Q, 2, 1)
    before = FINE * torch.arange(side, device=ends.device) + FINE // 2  # a column's middle
    signs = (second[:, 0] > before).int() - (first[:, 0] > before).int()
    run, rise = (second - first).unbind(dim=1)
    is_flat = run.abs() >= rise.abs()
    is_backwards = torch.where(is_flat, run, rise) < 0
    x, y = torch.where(is_backwards[:, None], second, first).unbind(dim=1)

    slope = rise / run
    flat = (y + slope * (before - x + (slope < 0)) + 0.5).floor()
    slope = run / rise
    steps = ((before + 0.5 - x) / slope).round()
    has_passed = ((x + slope * steps + 0.5).floor() > before) == (slope > 0)
    steep = y + steps - has_passed.int()
    tops = ((torch.where(is_flat, flat, steep) + 0.5) / FINE - 0.5).clamp(0, side).ceil()
    return tops.where(signs != 0, 0).long(), signs
