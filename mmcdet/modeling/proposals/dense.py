"""What the heads that predict at every cell share.

Shapes: B images, A cells over all levels, C channels.
"""

from collections.abc import Sequence

import torch
from torch import nn

from mmcdet.modeling.ops.norms import group_norm
from mmcdet.modeling.ops.selection import top_indices


def small_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
    nn.init.normal_(conv.weight, std=0.01)
    conv.bias = nn.Parameter(torch.zeros(out_channels))
    return conv


def conv_tower(channels: int, num_convs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(num_convs):
        layers += [small_conv(channels, channels), group_norm(channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def by_cell(levels: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each (B, C, H, W) -> (B, A, C)"""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)


def best_by_level(logits: torch.Tensor, sizes: Sequence[int], count: int) -> list[torch.Tensor]:
    """(B, A) -> for each level, the places in A of its `count` best"""
    best, first = [], 0
    for level in logits.split(list(sizes), dim=1) if len(sizes) > 1 else [logits]:
        best.append(first + top_indices(level, count))
        first = first + level.shape[1]
    return best


def cell_centres(map_size: Sequence[int], stride: int, device: torch.device) -> torch.Tensor:
    """(cells, 2): x and y in pixels, row by row."""
    rows, columns = ((torch.arange(side, device=device) + 0.5) * stride for side in map_size)
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y], dim=2).flatten(0, 1)
