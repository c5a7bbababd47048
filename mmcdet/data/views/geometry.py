"""How large a picture is made, and which part of it is kept."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.data.transforms import ResizeShortestEdge
from PIL import Image

from mmcdet.data.views.shapes import StepShapes


@dataclass(frozen=True)
class View:
    """Resize, then keep a window, then perhaps flip it. Sizes are width, height."""

    original: tuple[int, int]
    resized: tuple[Any, Any]  # whole pixels, except in a padded square
    size: tuple[Any, Any]
    corner: tuple[int, int] = (0, 0)
    flipped: bool = False

    def pixels(self, picture: Image.Image, channel_order: str) -> torch.Tensor:
        """(3, H, W) uint8"""
        scale = np.divide(self.original, self.resized)
        end = np.minimum(np.add(self.corner, self.size) * scale, self.original)
        window: Any = None if self.size == self.resized else (*(self.corner * scale), *end)
        image = torch.from_numpy(
            np.array(picture.resize(self.size, Image.Resampling.BILINEAR, window))
        )
        reversed_axes = [1] * self.flipped + [2] * (channel_order == "BGR")
        return (image.flip(reversed_axes) if reversed_axes else image).permute(2, 0, 1)

    def points(self, coordinates: Sequence[float] | np.ndarray) -> np.ndarray:
        """x, y, x, y, ... on the original picture -> (points, 2) on `pixels`"""
        points = (
            np.reshape(coordinates, (-1, 2)) * np.divide(self.resized, self.original) - self.corner
        )
        if self.flipped:
            points[:, 0] = self.size[0] - points[:, 0]
        return points


@dataclass(frozen=True)
class ShortSide:
    """Detectron2's resizing."""

    choices: Sequence[int]  # a step draws one
    max_side: int

    def __call__(self, size: tuple[int, int], rng: random.Random, step: StepShapes) -> View:
        resized = self._resized(*size, step)
        return View(size, resized, resized)

    def canvas(self, view: View, step: StepShapes) -> tuple[int, int]:
        """The least size that holds any of the step's pictures that are upright as this one is."""
        width, height = view.original
        span = step.portrait if width < height else step.landscape
        extremes = (self._resized(np.clip(aspect, 1e-6, 1e6), 1, step) for aspect in span)
        widths, heights = zip(view.size, *extremes, strict=True)
        return max(widths), max(heights)

    def _resized(self, width: float, height: float, step: StepShapes) -> tuple[int, int]:
        short_side = self.choices[step.seed % len(self.choices)]
        rows, columns = ResizeShortestEdge.get_output_shape(
            height, width, short_side, self.max_side
        )
        return max(columns, 1), max(rows, 1)


@dataclass(frozen=True)
class ResizeCrop:
    """Detic's: the long side becomes `side` times a random scale, and at most a square is kept."""

    side: int
    scales: Sequence[float]  # lowest, highest

    def canvas(self, view: View, step: StepShapes) -> tuple[int, int]:
        return self.side, self.side

    def __call__(self, size: tuple[int, int], rng: random.Random, step: StepShapes) -> View:
        factor = rng.uniform(*self.scales) * self.side / max(size)
        width, height = (max(int(factor * length), 1) for length in size)
        kept = (min(width, self.side), min(height, self.side))
        corner = (rng.randint(0, width - kept[0]), rng.randint(0, height - kept[1]))
        return View(size, (width, height), kept, corner)
