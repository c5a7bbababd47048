"""ATSS's dense head, with GLIP's dot product in place of a fixed classifier.

Shapes: B images, A anchors over all levels, C channels, K concepts, D text width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from mmcdet.modeling.classifier import full_precision
from mmcdet.modeling.proposals.dense import by_cell, conv_tower, small_conv

NAMING_MAP_NORM = 6.0  # of a cell's vector from a backbone map: about that of the tower's


@dataclass
class Cells:
    class_features: torch.Tensor  # (B, A, C)
    box_features: torch.Tensor  # (B, A, C)
    naming_features: torch.Tensor  # (B, A, C + more): `class_features`, and any backbone maps'
    deltas: torch.Tensor  # (B, A, 4)
    centerness: torch.Tensor  # (B, A) logits
    anchors: torch.Tensor  # (A, 4) xyxy pixels
    map_sizes: list[tuple[int, int]]  # per level

    @property
    def level_sizes(self) -> list[int]:
        return [height * width for height, width in self.map_sizes]


class TextAlignment(nn.Module):
    """logit = x . Linear(t / 2) / exp(s) + (t . u + b). The first term is the paper's w."""

    def __init__(self, text_width: int, channels: int, prior: float) -> None:
        super().__init__()
        self.projection = nn.Linear(text_width, channels)
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.bias = nn.Linear(text_width, 1)
        nn.init.zeros_(self.bias.weight)
        nn.init.constant_(self.bias.bias, math.log(prior / (1 - prior)))

    def project(self, vectors: torch.Tensor) -> torch.Tensor:
        """(..., D) -> (..., C), whose dot product with a cell's features is w."""
        with full_precision(vectors):
            return self.projection(vectors / 2) / self.log_scale.exp()

    def forward(self, features: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        """(..., A, C), (..., K, D) -> (..., A, K)"""
        with full_precision(vectors):
            weights, biases = self.project(vectors), self.bias(vectors)
            return features.float() @ weights.transpose(-1, -2) + biases.transpose(-1, -2)


class AtssHead(nn.Module):
    def __init__(self, channels: int, num_levels: int, num_convs: int) -> None:
        super().__init__()
        self.class_tower = conv_tower(channels, num_convs)
        self.box_tower = conv_tower(channels, num_convs)
        self.geometry = small_conv(channels, 5)  # four deltas, and centerness
        self.scales = nn.Parameter(torch.ones(num_levels))

    def forward(
        self,
        levels: Sequence[tuple[torch.Tensor, int]],
        naming_maps: Sequence[tuple[torch.Tensor, int]],
        anchors: torch.Tensor,
    ) -> Cells:
        """Each map comes with its stride. `naming_maps` reach the text directly, which saves a
        small tower from relearning them."""
        maps, strides = zip(*levels, strict=True)
        sizes = [(level.shape[2], level.shape[3]) for level in maps]
        class_features = by_cell([self.class_tower(level) for level in maps])
        box_maps = [self.box_tower(level) for level in maps]
        geometry = [self.geometry(level).float() for level in box_maps]
        naming = [
            by_cell(
                [_resized(source, size, s // own) for size, s in zip(sizes, strides, strict=True)]
            )
            for source, own in naming_maps
        ]
        return Cells(
            class_features=class_features,
            box_features=by_cell(box_maps),
            naming_features=torch.cat([class_features, *naming], dim=2)
            if naming
            else class_features,
            deltas=by_cell(
                [level[:, :4] * s for level, s in zip(geometry, self.scales, strict=True)]
            ),
            centerness=by_cell([level[:, 4:] for level in geometry])[..., 0],
            anchors=anchors,
            map_sizes=sizes,
        )


def _resized(source: torch.Tensor, size: tuple[int, int], shrink: int) -> torch.Tensor:
    """(B, C, H, W) on a level whose stride is `shrink` times its own, or finer if that is 0."""
    width = int(source.shape[1])
    if shrink > 1:
        source = F.avg_pool2d(source, shrink, ceil_mode=True)
    elif shrink == 0:
        source = F.interpolate(source, size, mode="bilinear")
    gain = source.new_full([width], NAMING_MAP_NORM / math.sqrt(width))
    return F.layer_norm(source.permute(0, 2, 3, 1), [width], gain).permute(0, 3, 1, 2)
