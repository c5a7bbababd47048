"""RoIAlign as a matrix product. It equals torchvision's, aligned, with adaptive sampling.

A bin's value is a weighted sum of feature cells, and the weight is a row factor times a column
factor. A CPU takes a sparse product. A GPU takes a dense one, which has fixed shapes, runs on its
tensor cores, and needs no atomic additions for the gradient.

Shapes: B images, N boxes of each, M boxes in all, C channels, H x W cells, P bins a side, K cells
that a bin may touch. Boxes are xyxy pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torchvision.ops import roi_align

from mmcdet.utils import devices

Pooler = Callable[[torch.Tensor], torch.Tensor]

MOST_DENSE_WEIGHTS = 2**28  # for one image
# Samples lie over half a cell apart, so at most four reach a cell. One more allows for rounding.
SAMPLES_PER_CELL = 5


@dataclass
class _Axis:
    """Boxes' bins along one axis of their maps, in cells."""

    starts: torch.Tensor  # (M, P, 1, 1)
    size: torch.Tensor  # (M, 1, 1, 1) of a bin
    length: Any  # of the map: a number, or (M, 1, 1, 1)

    def weights(self, cells: torch.Tensor) -> torch.Tensor:
        """(M, P, K): the share in each bin of `cells`, which are (K,) or (M, P, K)."""
        count, cells = self.size.ceil(), cells[..., None]  # count: of a bin's samples
        spacing = (self.size / count.clamp(min=1)).clamp(min=1e-9)
        first = ((cells - 1 - self.starts) / spacing - 0.5).floor().clamp(min=0)
        samples = first + torch.arange(SAMPLES_PER_CELL, device=cells.device)
        points = self.starts + (samples + 0.5) * spacing
        counts = (samples < count) & (points >= -1) & (points <= self.length)
        nearness = 1 - (points.clamp(min=0).clamp(max=self.length - 1) - cells).abs()
        return (nearness.clamp(min=0) * counts).sum(dim=3) / count[..., 0].clamp(min=1)

    def window(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """So many cells from each bin's start on, and their weights. Both are (M, P, K)."""
        first = self.starts.clamp(min=0).clamp(max=self.length - 1)[..., 0].long()
        cells = first + torch.arange(length, device=first.device)
        return cells, self.weights(cells)


def _axes(
    boxes: torch.Tensor, stride: Any, height: Any, width: Any, bins: int, step: int
) -> tuple[_Axis, _Axis]:
    """Down and across, for every `step`-th bin of boxes (M, 4)."""
    left, top, right, bottom = (boxes[..., None, None] / stride - 0.5).split(1, dim=1)
    places = torch.arange(0, bins, step, device=boxes.device)[:, None, None]
    tall, wide = (bottom - top) / bins, (right - left) / bins
    return _Axis(top + places * tall, tall, height), _Axis(left + places * wide, wide, width)


def cell_table(maps: torch.Tensor) -> torch.Tensor:
    """(B, C, H, W) -> (B, H x W, C)"""
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def image_indices(boxes: torch.Tensor) -> torch.Tensor:
    """(B, N, 4) -> (B x N,)"""
    images = torch.arange(boxes.shape[0], device=boxes.device)
    return images[:, None].expand(-1, boxes.shape[1]).flatten()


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
        counts = rows.new_zeros(self.width).scatter_add_(0, self.columns, torch.ones_like(rows))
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


def sparse_pooler(
    boxes: torch.Tensor, layouts: torch.Tensor, num_cells: int, bins: int, step: int = 1
) -> Pooler:
    """From a table of cells (num_cells, C) to (M, C, P, P), channels last in memory.

    For each of the boxes (M, 4), `layouts` (M, 4) has its map's first cell in the table, stride,
    height and width.
    """
    first, stride, height, width = layouts[..., None, None].split(1, dim=1)
    down, across = _axes(boxes.nan_to_num(), stride, height, width, bins, step)
    spans = torch.cat([down.size.minimum(height), across.size.minimum(width)], dim=1).flatten(1)
    tallest, widest = (F.pad(spans, (0, 0, 0, 1)).amax(dim=0).ceil().long() + 2).tolist()
    (rows, by_row), (columns, by_column) = down.window(tallest), across.window(widest)
    rows = first[..., 0] + rows * width[..., 0]
    # (M, P, P, K rows, K columns)
    weights = by_row[:, :, None, :, None] * by_column[:, None, :, None, :]
    cells = rows[:, :, None, :, None] + columns[:, None, :, None, :]
    used = weights > 0
    chosen = used.flatten().nonzero()[:, 0]
    matrix = _SparseMatrix(
        cells.flatten()[chosen], weights.flatten()[chosen], used.sum((3, 4)).flatten(), num_cells
    )

    def pool(table: torch.Tensor) -> torch.Tensor:
        pooled = _Product.apply(matrix, table.float()).to(table.dtype)
        return pooled.view(*weights.shape[:3], table.shape[1]).permute(0, 3, 1, 2)

    return pool


def _dense_pooler(
    like: torch.Tensor, boxes: torch.Tensor, stride: float, bins: int, step: int
) -> Pooler:
    height, width = like.shape[2:]
    by_row, by_column = (
        axis.weights(torch.arange(axis.length, device=boxes.device)).to(like.dtype)
        for axis in _axes(boxes.flatten(0, 1), stride, height, width, bins, step)
    )
    weights = by_row[:, :, None, :, None] * by_column[:, None, :, None, :]
    matrices = weights.reshape(len(boxes), -1, height * width)  # (B, N x P x P, H x W)

    def pool(maps: torch.Tensor) -> torch.Tensor:
        pooled = matrices @ cell_table(maps)
        return pooled.view(*weights.shape[:3], maps.shape[1]).permute(0, 3, 1, 2)

    return pool


def stock_roi_align(
    maps: torch.Tensor, boxes: torch.Tensor, images: torch.Tensor, stride: float, bins: int
) -> torch.Tensor:
    """torchvision's, in float32. boxes (M, 4) and their images (M,) -> (M, C, P, P)"""
    rois = torch.cat([images[:, None].float(), boxes], dim=1)
    return roi_align(maps.float(), rois, bins, 1 / stride, 0, True)


def roi_pooler(
    like: torch.Tensor, boxes: torch.Tensor, stride: float, bins: int, step: int = 1
) -> Pooler:
    """Pools boxes (B, N, 4) from any maps of the size and type of `like`, to (B x N, C, P, P).

    With `step` 2, every second row and column of the pooled map is left out.
    """
    height, width = like.shape[2:]
    flat, images = boxes.flatten(0, 1), image_indices(boxes)
    # A single bin touches too many cells to be sparse.
    is_dense = bins == 1 or devices.needs_fixed_shapes(like)
    if torch.jit.is_tracing() or (
        is_dense and boxes.shape[1] * (bins // step) ** 2 * height * width > MOST_DENSE_WEIGHTS
    ):
        return lambda maps: stock_roi_align(maps, flat, images, stride, bins)[
            ..., ::step, ::step
        ].to(maps.dtype)
    if is_dense:
        return _dense_pooler(like, boxes, stride, bins, step)
    layouts = [(image * height * width, stride, height, width) for image in range(len(like))]
    pool = sparse_pooler(flat, torch.tensor(layouts)[images], like[:, 0].numel(), bins, step)
    return lambda maps: pool(cell_table(maps).flatten(0, 1))


def box_means(features: torch.Tensor, boxes: torch.Tensor, stride: float) -> torch.Tensor:
    """RoIAlign to a single bin. (B, N, 4) -> (B x N, C)"""
    return roi_pooler(features, boxes, stride, bins=1)(features).flatten(1)
