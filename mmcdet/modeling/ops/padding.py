"""Lists of indices, of different lengths, as one tensor."""

from collections.abc import Sequence

import torch

from mmcdet.utils.devices import send


def padded_ids(
    rows: Sequence[list[int]], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids padded with 0, and a mask that is False there. Both are (rows, longest or 1)."""
    longest = max(1, *map(len, rows))
    ids = send([row + [-1] * (longest - len(row)) for row in rows], device)
    return ids.clamp(min=0), ids >= 0


def picture_sides(images: torch.Tensor, cell: int) -> list[torch.Tensor]:
    """The heights (B,) and widths (B,) of images (B, 3, H, W) less their padding, which is zeros.

    They are counted in whole cells of so many pixels, and are at least 1.
    """
    sides, strengths = [], images.abs().amax(dim=1)
    for other_axis in (2, 1):
        is_used = strengths.amax(dim=other_axis) > 0  # (B, pixels along the axis)
        cells = torch.arange(is_used.shape[1], device=images.device) // cell
        sides.append((cells * is_used).amax(dim=1) + 1)
    return sides
