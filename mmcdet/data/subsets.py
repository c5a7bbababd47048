"""Choosing among a data set's images: held-out ones, a balanced subset, and repeats."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from mmcdet.data.records import Record
from mmcdet.utils.seeds import derive_seed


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


def hold_out(records: Sequence[Record], count: int) -> tuple[list[Record], list[Record]]:
    """Those to train on, and about `count` others. File names alone decide the order of drawing.

    Every class keeps an image to train on. Roboflow's altered copies of a picture stay together.
    """
    copies: dict[str, list[Record]] = {}
    for record in records:
        copies.setdefault(record["file"].partition(".rf.")[0], []).append(record)
    left = Counter(name for record in records for name in _classes(record))
    held: set[str] = set()
    for source in sorted(copies, key=derive_seed):
        own = Counter(name for record in copies[source] for name in _classes(record))
        if len(held) < count and all(left[name] > images for name, images in own.items()):
            left -= own
            held.update(record["file"] for record in copies[source])
    return [r for r in records if r["file"] not in held], [r for r in records if r["file"] in held]


def repeat_factors(records: Iterable[Record], threshold: float) -> np.ndarray:
    """An image repeats sqrt(threshold / the share of images with its rarest class) times.

    A model's labels do not count: a stage's length is settled before they are made.
    """
    classes = [set() if "asked" in record else _classes(record) for record in records]
    counts = Counter(name for names in classes for name in names)
    rarest = np.array([min(map(counts.__getitem__, names), default=np.inf) for names in classes])
    return np.sqrt(threshold * len(classes) / rarest).clip(min=1)
