"""A 3x3 convolution of many small maps as three matrix products (Winograd; Lavin and Gray 2016).

On a 7x7 map it multiplies 121 times per pair of channels, where the direct way does 441 times.
PyTorch has no such kernel for the CPU. Shapes: N maps, C channels, T transformed cells.
"""

import functools

import torch

TILE = 4  # cells a side; rounding errors grow quickly beyond it
POINTS = (0, 1, -1, 0.5, -2)


def _evaluation(num_points: int, num_terms: int) -> torch.Tensor:
    """From a polynomial's coefficients to its values at `POINTS`, the last of them at infinity."""
    finite = torch.tensor(POINTS[: num_points - 1]).double()[:, None] ** torch.arange(num_terms)
    return torch.cat([finite, torch.eye(num_terms)[-1:]])


@functools.cache
def _transforms(side: int) -> list[torch.Tensor]:
    """Of the input (T, cells), the kernel (T, 9) and the output (cells, T), in float64."""
    inputs, kernels, outputs = [], [], []
    padded = torch.eye(side + 2).double()[:, 1:-1]
    for start in range(0, side, TILE):
        size = min(TILE, side - start) + 2
        inputs.append(_evaluation(size, size).inverse().T @ padded[start : start + size])
        kernels.append(_evaluation(size, 3))
        outputs.append(_evaluation(size, size - 2).T)
    along_one_axis = torch.cat(inputs), torch.cat(kernels), torch.block_diag(*outputs)
    return [torch.kron(matrix, matrix) for matrix in along_one_axis]


def winograd_conv(maps: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """`conv2d` with padding 1, for square maps (N, C, side, side) that are channels last."""
    count, _, side, _ = maps.shape
    to_input, to_kernel, to_output = (matrix.to(maps) for matrix in _transforms(side))
    kernels = (to_kernel @ weight.permute(2, 3, 1, 0).reshape(9, -1)).unflatten(1, (-1, len(bias)))
    cells = torch.bmm(to_input.expand(count, -1, -1), maps.permute(0, 2, 3, 1).flatten(1, 2))
    products = torch.bmm(cells.transpose(0, 1), kernels).transpose(0, 1)  # (N, T, C)
    result = torch.baddbmm(bias, to_output.expand(count, -1, -1), products)
    return result.unflatten(1, (side, side)).permute(0, 3, 1, 2)
