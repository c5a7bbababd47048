"""A 3x3 convolution as three matrix products (Winograd; Lavin and Gray 2016).

For a tile of 4x4 cells it multiplies 36 times per pair of channels, where the direct way does 144
times. PyTorch has no such kernel for the CPU. Shapes: N tiles, C channels, T transformed cells.
"""

import functools

import torch
import torch.nn.functional as F

TILE = 4  # cells a side; rounding errors grow quickly beyond it
POINTS = (0, 1, -1, 0.5, -2)
WHOLE_UP_TO = 2 * TILE  # a square map so small is transformed in one piece


def _evaluation(num_points: int, num_terms: int) -> torch.Tensor:
    """From a polynomial's coefficients to its values at `POINTS`, the last of them at infinity."""
    finite = torch.tensor(POINTS[: num_points - 1]).double()[:, None] ** torch.arange(num_terms)
    return torch.cat([finite, torch.eye(num_terms)[-1:]])


@functools.cache
def _transforms(side: int, has_border: bool) -> list[torch.Tensor]:
    """Of the input (T, cells), the kernel (T, 9) and the output (cells, T), in float64."""
    inputs, kernels, outputs = [], [], []
    padded = torch.eye(side + 2).double()[:, slice(None) if has_border else slice(1, -1)]
    for start in range(0, side, TILE):
        size = min(TILE, side - start) + 2
        inputs.append(_evaluation(size, size).inverse().T @ padded[start : start + size])
        kernels.append(_evaluation(size, 3))
        outputs.append(_evaluation(size, size - 2).T)
    along_one_axis = torch.cat(inputs), torch.cat(kernels), torch.block_diag(*outputs)
    return [torch.kron(matrix, matrix) for matrix in along_one_axis]


class WinogradConv:
    """`conv2d` with padding 1. The result is channels last in memory."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        self.weight = weight
        self.bias = bias
        self._kernels: dict[int, torch.Tensor] = {}  # (T, C, C) for each side of a tile

    def __call__(self, maps: torch.Tensor) -> torch.Tensor:
        count, _, height, width = maps.shape
        cells = maps.permute(0, 2, 3, 1)
        if height == width <= WHOLE_UP_TO:
            result = self._convolve(cells.flatten(1, 2), height)
            return result.unflatten(1, (height, width)).permute(0, 3, 1, 2)
        padded = F.pad(cells, (0, 0, 1, 1 + -width % TILE, 1, 1 + -height % TILE))
        # Tiles overlap. Cut out by index, their gradient is several times as fast as `unfold`'s.
        places = torch.arange(padded.shape[:3].numel()).view(padded.shape[:3])
        places = places.unfold(1, TILE + 2, TILE).unfold(2, TILE + 2, TILE)
        tiles = F.embedding(places.reshape(-1, (TILE + 2) ** 2), padded.flatten(0, 2))
        result = self._convolve(tiles, TILE).view(*places.shape[:3], TILE, TILE, -1)
        result = result.transpose(2, 3).reshape(count, -1, places.shape[2] * TILE, len(self.bias))
        return result[:, :height, :width].contiguous().permute(0, 3, 1, 2)

    def _convolve(self, tiles: torch.Tensor, side: int) -> torch.Tensor:
        """(N, cells, C), with a border of one cell or without -> (N, side x side, C)"""
        transforms = _transforms(side, has_border=tiles.shape[1] > side**2)
        to_input, to_kernel, to_output = (matrix.to(tiles) for matrix in transforms)
        if side not in self._kernels:
            kernels = to_kernel @ self.weight.permute(2, 3, 1, 0).reshape(9, -1)
            self._kernels[side] = kernels.unflatten(1, (-1, len(self.bias)))
        cells = torch.bmm(to_input.expand(len(tiles), -1, -1), tiles)
        products = torch.bmm(cells.transpose(0, 1), self._kernels[side]).transpose(0, 1)
        return torch.baddbmm(self.bias, to_output.expand(len(tiles), -1, -1), products)
