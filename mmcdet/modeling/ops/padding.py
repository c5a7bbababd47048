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
