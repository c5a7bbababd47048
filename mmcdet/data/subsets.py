"""Giving rare classes their due: a balanced subset, and repeat-factor sampling."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from mmcdet.data.records import Record


def _classes(record: Record) -> set[str]:
    return {box["name"] for box in record["objects"]}


def balanced_subset(records: Sequence[Record], size: int) -> list[Record]:
    """As if the classes took turns to draw one of their images. It is always the same subset."""
    order = list(range(len(records)))
    random.Random(0).shuffle(order)
    drawn: Counter[str] = Counter()
    turn = {}
    for index in order:
        names = _classes(records[index])
        turn[index] = min((drawn[name] for name in names), default=len(records))
        drawn.update(names)
    return [records[index] for index in sorted(sorted(order, key=turn.__getitem__)[:size])]


def repeat_factors(records: Iterable[Record], threshold: float) -> np.ndarray:
    """An image repeats sqrt(threshold / the share of images with its rarest class) times."""
    classes = list(map(_classes, records))
    counts = Counter(name for names in classes for name in names)
    rarest = np.array([min(map(counts.__getitem__, names), default=np.inf) for names in classes])
    return np.sqrt(threshold * len(classes) / rarest).clip(min=1)
