"""The loader's resizing, in operations that an exported graph can hold for any picture's size.

Shapes: H and W of the picture, N new pixels along one axis, T old pixels that each one reads.
"""

from collections.abc import Callable
from typing import Any

import torch

from mmcdet.data.views.square import BLUR_REACH

FIXED_ONE = 2**22


def _triangle(distances: torch.Tensor) -> torch.Tensor:
    return (1 - distances).clamp(min=0)


def _cubic(distances: torch.Tensor) -> torch.Tensor:
    near = (1.5 * distances - 2.5) * distances * distances + 1
    far = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    return near * (distances < 1) + far * ((distances >= 1) & (distances < 2))


def _resample(
    pixels: torch.Tensor,
    axis: int,
    new: Any,
    kernel: Callable[[torch.Tensor], torch.Tensor] = _triangle,
) -> torch.Tensor:
    """Pillow's filter along one axis of (H, W, 3) int32, in its fixed-point arithmetic."""
    old: Any = torch.as_tensor(pixels.shape[axis])
    scale = old[None].double() / new[None].double()  # the tracer makes a bare scalar float32
    width = scale.clamp(min=1)  # the filter widens when it shrinks
    reach = width * (2 if kernel is _cubic else 1)
    centres = (torch.arange(new)[:, None].double() + 0.5) * scale
    taps = (centres - reach + 0.5).floor() + torch.arange((2 * reach).ceil().long()[0] + 1)
    weights = kernel((taps + 0.5 - centres).abs() / width) * ((taps >= 0) & (taps < old))
    weights = (weights / weights.sum(dim=1, keepdim=True) * FIXED_ONE + 0.5).floor().int()
    lines = pixels.transpose(0, axis)[taps.long().clamp(min=0).minimum(old - 1)]
    sums = (lines * weights[..., None, None]).sum(dim=1, dtype=torch.int32) + FIXED_ONE // 2
    return sums.div(FIXED_ONE, rounding_mode="floor").clamp(0, 255).transpose(0, axis)


def _sides(image: torch.Tensor) -> torch.Tensor:
    return torch.stack([torch.as_tensor(side) for side in image.shape[:2]]).double()


def resized(image: torch.Tensor, short_side: int, max_side: int) -> torch.Tensor:
    """(H, W, 3) -> (3, height, width): the very pixels that `ShortSide` gives."""
    sides = _sides(image)
    wanted = sides * (sides.new_tensor([short_side]) / sides.amin(0, keepdim=True))
    shrinking = (sides.new_tensor([max_side]) / wanted.amax(0, keepdim=True)).clamp(max=1)
    wanted = (wanted * shrinking + 0.5).long().clamp(min=1)
    # Pillow shrinks the height first where it loses over twice as much as the width, and rounds
    # after each pass. A pass to the size that an axis already has changes nothing.
    lost = sides.long() - wanted
    height = torch.where((lost[0] > 0) & (lost[0] > 2 * lost[1]), wanted[0], sides.long()[0])
    pixels = _resample(_resample(image.int(), 0, height), 1, wanted[1])
    return _resample(pixels, 0, wanted[0]).float().permute(2, 0, 1)


def squared(image: torch.Tensor, side: int, is_padded: bool) -> tuple[torch.Tensor, Any]:
    """(H, W, 3) -> (3, side, side), and the picture's height and width in that.

    These are `Square`'s pixels, but for a level here and there: it rounds its weights otherwise.
    """
    if not is_padded:
        pixels, new = image.int(), torch.tensor(side)
        pixels = _resample(_resample(pixels, 1, new, _cubic), 0, new, _cubic)
        return pixels.float().permute(2, 0, 1), (side, side)
    sides = _sides(image).float()
    longer = sides.amax(0, keepdim=True)
    taps, weights = _blurred_taps(longer, side)
    pixels = image.float()
    for axis in (0, 1):
        is_inside = taps < sides[axis]
        lines = pixels.transpose(0, axis)[(taps * is_inside).long()]
        pixels = (lines * (weights * is_inside)[..., None, None]).sum(dim=1).transpose(0, axis)
    return pixels.round().permute(2, 0, 1), tuple((sides * side / longer).unbind())


def _blurred_taps(longer: torch.Tensor, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A Gaussian blur and then linear sampling, as places (N, T) and their weights (N, T)."""
    scale = longer / side
    sigma = ((scale - 1) / 2).clamp(min=0)
    reach: Any = (BLUR_REACH * sigma).ceil()
    offsets = torch.arange(2 * reach.long()[0] + 1) - reach
    blur = (-0.5 * (offsets / sigma.clamp(min=1e-6)) ** 2).softmax(dim=0)
    centres = ((torch.arange(side)[:, None] + 0.5) * scale - 0.5).clamp(min=0)
    below, share = centres.floor(), centres - centres.floor()
    taps = torch.cat([below + offsets, (below + 1).minimum(longer - 1) + offsets], dim=1)
    mirrored = (longer - 1 - (longer - 1 - taps.abs()).abs()).abs()
    return mirrored, torch.cat([(1 - share) * blur, share * blur], dim=1)
