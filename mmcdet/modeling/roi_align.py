"""RoIAlign as a sparse matrix product. It equals torchvision's, aligned, with adaptive sampling.

A bin's value is a weighted sum of feature cells, and the weight is a row factor times a column
factor. Shapes: B images, N boxes, C channels, H x W cells, P bins a side. Boxes are xyxy pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torchvision.ops import roi_align

from mmcdet.modeling.selection import part_indices


def _axis_weights(
    start: torch.Tensor, end: torch.Tensor, cells: int, bins: int, step: int
) -> torch.Tensor:
    """(N, P, cells): each cell's share in every `step`-th of `bins` bins from start to end (N,)."""
    size = (end - start) / bins
    count = size.ceil().clamp(min=0)[:, None, None]  # samples per bin
    sample = torch.arange(int(count.max()) if len(count) else 0, device=start.device)
    bin_index = torch.arange(0, bins, step, device=start.device)[:, None]
    size = size[:, None, None]
    points = start[:, None, None] + bin_index * size + (sample + 0.5) * size / count.clamp(min=1)
    share = ((sample < count) & (points >= -1) & (points <= cells)) / count.clamp(min=1)
    points = points.clamp(0, cells - 1)
    below = points.floor()
    weights = points.new_zeros(len(start), len(bin_index), cells)
    weights.scatter_add_(2, below.long(), share * (1 - (points - below)))
    return weights.scatter_add_(
        2, (below.long() + 1).clamp(max=cells - 1), share * (points - below)
    )


def _row_and_column_weights(
    boxes: list[torch.Tensor], features: torch.Tensor, stride: int, bins: int, step: int
) -> tuple[torch.Tensor, torch.Tensor]:
    left, top, right, bottom = (torch.cat(boxes) / stride - 0.5).unbind(dim=1)
    height, width = features.shape[2:]
    rows = _axis_weights(top, bottom, height, bins, step)
    return rows, _axis_weights(left, right, width, bins, step)


def _windows(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The run of K cells that holds each bin's weight: indices and weights, both (N, P, K)."""
    touched = weights > 0
    first = touched.byte().argmax(dim=2, keepdim=True)
    length = int(touched.sum(dim=2).max()) + 1 if len(weights) else 1  # +1: one may round to zero
    cells = first + torch.arange(length, device=weights.device)
    return cells, F.pad(weights, (0, length)).gather(2, cells)


@dataclass
class _SparseMatrix:
    columns: torch.Tensor  # of each entry, row after row
    weights: torch.Tensor  # one per entry
    counts: torch.Tensor  # of each row's entries
    width: int

    def times(self, dense: torch.Tensor) -> torch.Tensor:
        starts = self.counts.cumsum(dim=0) - self.counts
        return F.embedding_bag(
            self.columns, dense.contiguous(), starts, mode="sum", per_sample_weights=self.weights
        )

    @cached_property
    def transposed(self) -> "_SparseMatrix":
        rows = torch.repeat_interleave(self.counts, output_size=len(self.columns))
        order = self.columns.argsort(stable=True)
        counts = self.columns.bincount(minlength=self.width)
        return _SparseMatrix(rows[order], self.weights[order], counts, len(self.counts))


class _Product(torch.autograd.Function):
    """The gradient is a product too, and so several times as fast as `embedding_bag`'s own."""

    @staticmethod
    def forward(context: Any, matrix: _SparseMatrix, dense: torch.Tensor) -> torch.Tensor:
        context.matrix = matrix
        return matrix.times(dense)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, context.matrix.transposed.times(gradients[0])


@dataclass
class RoIPooler:
    """Pools the same boxes from any map of one size."""

    matrix: _SparseMatrix  # (N x P x P, B x H x W)
    side: int

    @classmethod
    def build(
        cls,
        features: torch.Tensor,
        boxes: list[torch.Tensor],
        stride: int,
        bins: int,
        step: int = 1,
    ) -> "RoIPooler":
        """With `step` 2, every second row and column of the pooled map is left out."""
        height, width = features.shape[2:]
        image_index = part_indices(boxes)
        by_row, by_column = _row_and_column_weights(boxes, features, stride, bins, step)
        (rows, by_row), (columns, by_column) = _windows(by_row), _windows(by_column)
        rows = (rows + image_index[:, None, None] * height) * width
        # (N, P, P, K rows, K columns)
        weights = by_row[:, :, None, :, None] * by_column[:, None, :, None, :]
        cells = rows[:, :, None, :, None] + columns[:, None, :, None, :]
        used = weights > 0
        counts = used.sum(dim=(3, 4)).flatten()
        chosen = used.flatten().nonzero()[:, 0]
        entries = cells.flatten()[chosen], weights.flatten()[chosen]
        return cls(_SparseMatrix(*entries, counts, len(features) * height * width), by_row.shape[1])

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        """(B, C, H, W) -> (N, C, P, P), channels last in memory."""
        table = features.permute(0, 2, 3, 1).flatten(0, 2)
        pooled = _Product.apply(self.matrix, table.float())
        pooled = pooled.to(features.dtype).view(-1, self.side, self.side, features.shape[1])
        return pooled.permute(0, 3, 1, 2)


def roi_pooler(
    features: torch.Tensor, boxes: list[torch.Tensor], stride: int, bins: int, step: int = 1
) -> Callable[[torch.Tensor], torch.Tensor]:
    """An `RoIPooler`; or, in a graph that is being exported, ONNX's own operator."""
    if torch.jit.is_tracing():
        rois = F.pad(torch.cat(boxes), (1, 0))  # such a graph takes one image, whose index is 0
        return lambda maps: roi_align(maps, rois, bins, 1 / stride, 0, True)[..., ::step, ::step]
    return RoIPooler.build(features, boxes, stride, bins, step)


def box_means(features: torch.Tensor, boxes: list[torch.Tensor], stride: int) -> torch.Tensor:
    """RoIAlign to a single bin, which touches too many cells to be sparse. -> (N, C)"""
    if torch.jit.is_tracing():
        return roi_pooler(features, boxes, stride, 1)(features).flatten(1)
    rows, columns = _row_and_column_weights(boxes, features, stride, bins=1, step=1)
    weights = (rows.transpose(1, 2) * columns).flatten(1).split([len(b) for b in boxes])
    tables = features.permute(0, 2, 3, 1).flatten(1, 2)
    return torch.cat([w @ table for w, table in zip(weights, tables, strict=True)])
