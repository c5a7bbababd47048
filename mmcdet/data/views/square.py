"""OWL's input: every picture becomes one square, with the pixels that transformers gives it."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import gaussian_blur, resize

from mmcdet.data.views.geometry import View
from mmcdet.data.views.shapes import StepShapes

BLUR_REACH = 3  # standard deviations


@dataclass(frozen=True, kw_only=True)
class SquareView(View):
    """`size` is the picture's part of the square, which need not be whole pixels."""

    side: int
    is_padded: bool

    def pixels(self, picture: Image.Image, channel_order: str) -> torch.Tensor:
        """(3, side, side) uint8"""
        image = torch.from_numpy(np.array(picture))
        reversed_axes = [1] * self.flipped + [2] * (channel_order == "BGR")
        image = (image.flip(reversed_axes) if reversed_axes else image).permute(2, 0, 1)
        whole = round(max(self.resized))
        if self.is_padded:
            image = _padded_and_resized(image, whole)
        else:
            image = resize(image, [whole, whole], InterpolationMode.BICUBIC)
        if whole == self.side:
            return image
        left, top = self.corner
        left = round(self.resized[0] - left - self.size[0]) if self.flipped else left
        return F.pad(image, (-left, self.side + left - whole, -top, self.side + top - whole))


def _padded_and_resized(image: torch.Tensor, side: int) -> torch.Tensor:
    """OWLv2's: black below or to the right, a Gaussian blur if it shrinks, and plain sampling."""
    _, height, width = image.shape
    longer = max(height, width)
    square = F.pad(image, (0, longer - width, 0, longer - height)).float()
    if (sigma := (longer / side - 1) / 2) > 0:
        taps = 2 * math.ceil(BLUR_REACH * sigma) + 1
        for kernel in ([taps, 1], [1, taps]):
            square = gaussian_blur(square, kernel, [sigma, sigma])
    return resize(square, [side, side], antialias=False).round_().byte()


@dataclass(frozen=True)
class Square:
    side: int
    is_padded: bool  # or else stretched
    scales: Sequence[float] = (1.0, 1.0)  # the lowest and highest zoom, after which it is cropped

    def canvas(self, view: View, step: StepShapes) -> tuple[int, int]:
        return self.side, self.side

    def __call__(self, size: tuple[int, int], rng: random.Random, step: StepShapes) -> View:
        whole = max(round(rng.uniform(*self.scales) * self.side), 1)
        width, height = (whole * length / max(size) if self.is_padded else whole for length in size)
        kept = min(width, self.side), min(height, self.side)
        corner = rng.randint(0, int(width - kept[0])), rng.randint(0, int(height - kept[1]))
        return SquareView(
            size, (width, height), kept, corner, side=self.side, is_padded=self.is_padded
        )
