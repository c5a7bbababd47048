"""Pictures with thousands of boxes, at a cost that does not grow with the square of their number.

Boxes are x, y, width, height. Two that overlap at IoU 0.5 or more each hold the other's centre, and
a crowd region that holds half of a box holds its centre. So only such pairs need comparing.
"""

from collections.abc import Iterator

import numpy as np

PAIRS_AT_ONCE = 1_000_000
BOXES_PER_PART = 32
SLACK = 1e-3  # pixels, so that rounding loses no pair


def holding_pairs(boxes: np.ndarray, others: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows of `boxes`, and rows of `others` whose centres they hold. Some pairs at a time."""
    centres = others[:, :2] + others[:, 2:] / 2
    lows, highs = boxes[:, :2] - SLACK, boxes[:, :2] + boxes[:, 2:] + SLACK
    order = np.argsort(centres[:, 0])
    across = centres[order, 0]
    starts = across.searchsorted(lows[:, 0])
    counts = (across.searchsorted(highs[:, 0], "right") - starts).clip(min=0)
    for part in np.array_split(np.arange(len(boxes)), 1 + counts.sum() // PAIRS_AT_ONCE):
        own = counts[part]
        rows = np.repeat(part, own)
        columns = order[np.arange(len(rows)) + np.repeat(starts[part] - own.cumsum() + own, own)]
        down = centres[columns, 1]
        is_held = (lows[rows, 1] <= down) & (down <= highs[rows, 1])
        yield rows[is_held], columns[is_held]


def overlaps(
    boxes: np.ndarray, others: np.ndarray, is_crowd: np.ndarray | bool = False
) -> np.ndarray:
    """Of xywh boxes that broadcast: IoU, or the share of the other that a crowd region holds."""
    ends = np.minimum(boxes[..., :2] + boxes[..., 2:], others[..., :2] + others[..., 2:])
    shared = (ends - np.maximum(boxes[..., :2], others[..., :2])).clip(min=0).prod(axis=-1)
    area = others[..., 2:].prod(axis=-1)
    whole = np.where(is_crowd, area, area + boxes[..., 2:].prod(axis=-1) - shared)
    return np.divide(shared, whole, out=np.zeros_like(shared), where=whole > 0)


def independent_parts(
    truth: np.ndarray, is_crowd: np.ndarray, found: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A part's number for each true and each found box. No two that could match are parted."""
    groups = np.arange(len(truth) + len(found))  # each box's is named by its first member
    for rows, columns in holding_pairs(truth, found):
        is_near = overlaps(truth[rows], found[columns], is_crowd[rows]) > 0.5 - SLACK
        ends = np.stack([rows[is_near], len(truth) + columns[is_near]])
        while (ends := groups[ends[:, groups[ends[0]] != groups[ends[1]]]]).size:
            np.minimum.at(groups, ends.max(axis=0), ends.min(axis=0))
            while (groups != groups[groups]).any():
                groups = groups[groups]
    sizes = np.bincount(groups)
    parts = ((sizes.cumsum() - sizes) // BOXES_PER_PART)[groups]
    return parts[: len(truth)], parts[len(truth) :]
