"""Random draws on the device that depend on a sample's seed alone, and have fixed shapes.

Shapes: B images, N candidates, S drawn ones.
"""

from dataclasses import dataclass

import torch

KEY_LIMIT = 2**32


def _scrambled(numbers: torch.Tensor) -> torch.Tensor:
    """A bijection of the 32-bit numbers, held in int64 so that no product overflows."""
    for _ in range(2):
        numbers = ((numbers ^ (numbers >> 16)) * 0x45D9F3B) & (KEY_LIMIT - 1)
    return numbers ^ (numbers >> 16)


def random_keys(seeds: torch.Tensor, length: int, purpose: int = 0) -> torch.Tensor:
    """(B,) -> (B, length) under `KEY_LIMIT`, all different within a row. A longer row begins with
    the shorter one. Draws for two purposes are independent."""
    first = purpose * 2**28
    places = _scrambled(torch.arange(first, first + length, device=seeds.device))
    return _scrambled(places ^ (seeds[:, None] & (KEY_LIMIT - 1)))


@dataclass
class Drawn:
    """Positives come first, then negatives, then padding."""

    rows: torch.Tensor  # (B, S) indices of candidates
    mask: torch.Tensor  # (B, S), False in the padding
    is_positive: torch.Tensor  # (B, S)


def draw_positives_and_negatives(
    is_positive: torch.Tensor,
    is_negative: torch.Tensor,
    keys: torch.Tensor,
    count: int,
    positive_fraction: float,
) -> Drawn:
    """Up to `count` of each image's candidates: those with the highest keys. All are (B, N)."""
    length = keys.shape[1]
    best = keys.where(is_positive, -1).topk(min(int(count * positive_fraction), length)).indices
    is_chosen = torch.zeros_like(is_positive).scatter(1, best, True) & is_positive
    priority = (keys + KEY_LIMIT).where(is_chosen, keys.where(is_negative, -1))
    priority, rows = priority.topk(min(count, length))
    return Drawn(rows, priority >= 0, priority >= KEY_LIMIT)
