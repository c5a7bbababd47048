"""The score above which detections are worth showing."""

import numpy as np

from mmcdet.data.records import Dataset
from mmcdet.evaluation.detections import Detections
from mmcdet.evaluation.protocols import COCO_DETECTIONS
from mmcdet.evaluation.scoring import loose_matches, matched_columns, true_counts, verified

CANDIDATES = np.arange(1, 100) / 100


def fit_threshold(
    dataset: Dataset, detections: Detections, family: str, cap: int = COCO_DETECTIONS
) -> dict[str, float] | None:
    """The one with the best F1 at IoU 0.5, every class counting alike. None if nothing is found."""
    detections = detections if family == "coco" else verified(dataset, detections)
    rows = []
    for entries in loose_matches(dataset, detections, cap=cap).values():
        if total := sum(true_counts(entries)):
            scores, matches, ignored = matched_columns(entries)
            shown, hits = (
                len(own) - np.sort(own).searchsorted(CANDIDATES)
                for own in (scores[ignored == 0], scores[(ignored == 0) & (matches > 0)])
            )
            rows.append([2 * hits / (shown + total), hits / shown.clip(min=1), hits / total])
    f1, precision, recall = np.mean(rows or np.zeros((1, 3, 1)), axis=0)
    if not f1.any():
        return None
    equals = np.flatnonzero(f1 == f1.max())
    best = equals[len(equals) // 2]  # the middle of a plateau is furthest from both kinds of error
    return {
        "score": float(CANDIDATES[best]),
        "precision": 100 * float(precision[best]),
        "recall": 100 * float(recall[best]),
    }
