"""How much of a COCO AP50 is owed to the choice of test images.

Shapes: S resamplings, I images, K classes, N detections of a class.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmcdet.data.records import Dataset
from mmcdet.evaluation.detections import Detections
from mmcdet.evaluation.protocols import COCO_DETECTIONS
from mmcdet.evaluation.scoring import CROWDED_PAIRS, loose_matches, matched_columns, true_counts

RESAMPLINGS = 1000
RECALLS = np.linspace(0, 1, 101)


@dataclass
class Figure:
    value: float
    resampled: np.ndarray | None  # over the test images
    lowest: float = 0.0  # that it could be

    @classmethod
    def mean_of(cls, figures: Sequence["Figure"]) -> "Figure":
        """Over seeds, which are resampled too: always alike, so that two means are paired."""
        value = float(np.mean([figure.value for figure in figures]))
        rows = [figure.resampled for figure in figures if figure.resampled is not None]
        if len(rows) < len(figures):
            return cls(value, None)
        seeds = np.random.default_rng(1).integers(len(rows), size=np.shape(rows))
        return cls(value, np.take_along_axis(np.array(rows), seeds, axis=0).mean(axis=0))

    @property
    def interval(self) -> list[float]:
        """Centred on the value: repeated images raise AP's precision envelope, and so its mean."""
        if self.resampled is None:
            return []
        errors = self.resampled - np.nanmean(self.resampled)
        return (self.value + np.nanpercentile(errors, [2.5, 97.5])).clip(self.lowest, 100).tolist()

    def __sub__(self, other: "Figure") -> "Figure":
        if self.resampled is None or other.resampled is None:
            return Figure(self.value - other.value, None)
        return Figure(self.value - other.value, self.resampled - other.resampled, -100)

    def __format__(self, style: str) -> str:
        interval = ", ".join(format(end, style) for end in self.interval)
        return format(self.value, style) + (f" [{interval}]" if interval else "")


def resampling_weights(num_images: int, count: int = RESAMPLINGS) -> np.ndarray:
    """(S, I): how often each image is drawn. Always the same, so that two models are paired."""
    return np.random.default_rng(0).multinomial(num_images, [1 / num_images] * num_images, count)


def resampled_ap50(
    dataset: Dataset, detections: Detections, weights: np.ndarray, kind: str = "bbox"
) -> dict[str, np.ndarray]:
    """AP50, AP50-novel and AP50-base, each (S,), and NaN where none of their boxes is drawn.

    `weights` has images in the order of their ids.
    """
    return group_means(dataset, resampled_class_ap50(dataset, detections, weights, kind))


def can_resample(dataset: Dataset, detections: Detections, cap: int) -> bool:
    """The scorer cuts very crowded pictures into parts, which are no longer whole test images."""
    found = np.bincount(detections.images, minlength=len(dataset.records))
    pairs = found * [len(record["objects"]) for record in dataset.records]
    return cap <= COCO_DETECTIONS or bool(pairs.max() <= CROWDED_PAIRS)


def resampled_class_ap50(
    dataset: Dataset,
    detections: Detections,
    weights: np.ndarray,
    kind: str = "bbox",
    cap: int = COCO_DETECTIONS,
) -> np.ndarray:
    """(S, K). With a `cap` of its own, ask `can_resample` first."""
    ap = np.full((len(weights), len(dataset.categories)), np.nan)
    for label, entries in loose_matches(dataset, detections, kind, cap).items():
        ap[:, label] = 100 * _class_ap50(entries, weights)
    return ap


def group_means(dataset: Dataset, ap: np.ndarray) -> dict[str, np.ndarray]:
    """(S, K) -> each (S,)"""
    is_novel = np.isin(dataset.class_names, dataset.novel)
    groups = {"AP50": is_novel | True, "AP50-novel": is_novel, "AP50-base": ~is_novel}
    return {
        name: np.ma.masked_invalid(ap[:, members]).mean(axis=1).filled(np.nan)
        for name, members in groups.items()
        if members.any()
    }


def _class_ap50(entries: list[dict[str, Any]], weights: np.ndarray) -> np.ndarray:
    """(S,), and NaN where a resampling has no true box."""
    images = np.array([entry["image_id"] - 1 for entry in entries])
    totals = weights[:, images] @ true_counts(entries)
    scores, matches, ignored = matched_columns(entries)
    order = np.argsort(-scores, kind="stable")
    order = order[ignored[order] == 0]
    owners = np.repeat(images, [len(entry["dtScores"]) for entry in entries])[order]
    is_true, drawn = matches[order] > 0, weights.astype(np.float32)[:, owners]  # (N,), (S, N)
    # Precision peaks only at true detections, so only those columns are kept.
    hits, seen = drawn[:, is_true].cumsum(axis=1).astype(float), drawn.cumsum(axis=1)[:, is_true]
    envelope = np.maximum.accumulate((hits / seen.clip(min=1))[:, ::-1], axis=1)[:, ::-1]
    envelope = np.pad(envelope, ((0, 0), (0, 1)))
    return np.array(
        [
            row[np.searchsorted(own / total, RECALLS)].mean() if total else np.nan
            for row, own, total in zip(envelope, hits, totals, strict=True)
        ]
    )
