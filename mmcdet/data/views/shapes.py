"""Pictures of like shape, which a step takes together so that they fit one canvas.

A picture's aspect is its width over its height.
"""

import base64
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmcdet.data.records import Dataset, Record, RecordFile

Span = tuple[float, float]  # the lowest and the highest aspect
ANY_PORTRAIT: Span = (0.0, 1.0)
ANY_LANDSCAPE: Span = (1.0, math.inf)
UNKNOWN = -1  # the group of pictures whose records give no size


@dataclass(frozen=True)
class StepShapes:
    """What all of a step's pictures have in common."""

    seed: int = 0  # draws their size
    portrait: Span = ANY_PORTRAIT
    landscape: Span = ANY_LANDSCAPE


@dataclass(frozen=True)
class ShapeGroups:
    groups: np.ndarray  # (pictures,) each one's group
    spans: dict[int, Span]  # by group

    @classmethod
    def of(cls, datasets: Sequence[Dataset], limits: Sequence[float]) -> "ShapeGroups":
        """Portrait and landscape, each divided where long side over short passes a limit."""
        edges = sorted({1.0, *limits, *(1 / limit for limit in limits)})
        key = ["shapes", [dataset.records.path.name for dataset in datasets], edges]
        records = (record for dataset in datasets for record in dataset.records)
        header = RecordFile.cached(key, lambda: ([], _grouped(records, edges))).header
        groups = np.frombuffer(base64.b64decode(header["groups"]), np.int8)
        return cls(groups, {group: (low, high) for group, low, high in header["spans"]})

    def arranged(self, order: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """`order`, rearranged so that nearly each whole batch in it is of one group."""
        whole = len(order) - len(order) % batch_size
        by_group = order[:whole][self.groups[order[:whole]].argsort(kind="stable")]
        return np.append(rng.permutation(by_group.reshape(-1, batch_size)), order[whole:])

    def of_step(self, indices: Sequence[int], seed: int) -> StepShapes:
        present = np.unique(self.groups[indices]).tolist()
        if UNKNOWN in present:
            return StepShapes(seed)
        spans = [self.spans[group] for group in present]
        portrait = [aspect for span in spans for aspect in span if aspect < 1] or ANY_PORTRAIT
        landscape = [aspect for span in spans for aspect in span if aspect >= 1] or ANY_LANDSCAPE
        return StepShapes(seed, (min(portrait), max(portrait)), (min(landscape), max(landscape)))


def _grouped(records: Iterable[Record], edges: Sequence[float]) -> dict[str, Any]:
    sizes = (record.get("size", (0, 0)) for record in records)
    aspects = np.fromiter((width / height if height > 0 else 0 for height, width in sizes), float)
    groups = np.where(aspects > 0, np.digitize(aspects, edges), UNKNOWN).astype(np.int8)
    members = {group: aspects[groups == group] for group in np.unique(groups).tolist()}
    return {
        "groups": base64.b64encode(groups.tobytes()).decode(),
        "spans": [(group, own.min(), own.max()) for group, own in members.items()],
    }
