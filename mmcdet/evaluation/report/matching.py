"""Which detections are right at IoU 0.5, and which true boxes they find.

The scorer knows too, but tells only through a dict for each image and class, which takes far
longer than the rest of the report. Shapes: N detections, M true boxes. Boxes are xywh.
"""

from dataclasses import dataclass

import numpy as np

from mmcdet.data.records import Dataset
from mmcdet.evaluation.bootstrap import RECALLS
from mmcdet.evaluation.crowding import holding_pairs, overlaps
from mmcdet.evaluation.detections import Detections
from mmcdet.evaluation.protocols import Protocol, best_of_each
from mmcdet.evaluation.scoring import verified

MATCH_IOU = 0.5
LANE = 1e6  # pixels; wider than any picture


@dataclass
class Matching:
    found: Detections  # best first, less those that the protocol ignores
    is_right: np.ndarray  # (N,)
    truth: Detections  # less COCO's crowds; a score is that of the box's detection, or -inf

    def precisions(self) -> dict[int, np.ndarray]:
        """By class with true boxes: the best precision at each of RECALLS or beyond, in percent."""
        totals = np.bincount(self.truth.classes)
        order = np.argsort(self.found.classes, kind="stable")
        starts = self.found.classes[order].searchsorted(np.arange(len(totals) + 1))
        curves = {}
        for label in np.flatnonzero(totals).tolist():
            ranks = 1 + np.flatnonzero(self.is_right[order[starts[label] : starts[label + 1]]])
            hits = np.arange(1, len(ranks) + 1)
            envelope = np.maximum.accumulate(np.append(hits / ranks, 0)[::-1])[::-1]
            curves[label] = 100 * envelope[(hits / totals[label]).searchsorted(RECALLS)]
        return curves


def match(dataset: Dataset, detections: Detections, protocol: Protocol) -> Matching:
    truth, is_crowd, partial, ids = _read_truth(dataset)

    def groups(boxes: Detections) -> np.ndarray:
        return boxes.images.astype(np.int64) * len(dataset.categories) + boxes.classes

    if protocol.family == "coco":
        dense = np.unique(groups(detections), return_inverse=True)[1]
        found = best_of_each(detections, dense, protocol.per_image_and_class)
    else:
        found = verified(dataset, detections)
    if protocol.family == "lvis":  # which never sees a detection of no area
        found = found[found.boxes[:, 2:].prod(axis=1) > 0]
    found = found[np.lexsort([ids[found.images], -found.scores])]  # ties go as in the scorer
    found.scores = found.scores.astype(float)  # as the true boxes will hold them

    # Open Images counts a group of objects as one true box. COCO never counts a crowd.
    counts = ~is_crowd | (protocol.family == "openimages")
    is_right, is_ignored = np.zeros(len(found), bool), np.isin(groups(found), partial)
    for row, box in _close_pairs(found.boxes, groups(found), truth.boxes, groups(truth), is_crowd):
        if not is_right[row] and counts[box] and truth.scores[box] == -np.inf:
            is_right[row], truth.scores[box] = True, found.scores[row]
        elif is_crowd[box]:
            is_ignored[row] = True
    is_kept = is_right | ~is_ignored
    return Matching(found[is_kept], is_right[is_kept], truth[counts])


def _read_truth(dataset: Dataset) -> tuple[Detections, np.ndarray, list[int], np.ndarray]:
    """Also which are crowds, the groups that LVIS has not fully boxed, and the images' ids."""
    label_of = {name: label for label, name in enumerate(dataset.class_names)}
    rows, partial, ids = [], [], []
    for image, record in enumerate(dataset.records):
        rows += [(image, label_of[o["name"]], o["crowd"], *o["bbox"]) for o in record["objects"]]
        ids.append(record["id"])
        partial += [
            image * len(dataset.categories) + label_of[name]
            for name in record.get("partial", [])
            if name in label_of
        ]
    table = np.array(rows, float).reshape(-1, 7)
    images, classes, crowds = table[:, :3].astype(int).T
    scores, masks = np.full(len(table), -np.inf), np.full(len(table), None)
    truth = Detections(images, classes, table[:, 3:], scores, masks)
    return truth, crowds > 0, partial, np.array(ids)


def _close_pairs(
    found: np.ndarray,
    found_groups: np.ndarray,
    truth: np.ndarray,
    true_groups: np.ndarray,
    is_crowd: np.ndarray,
) -> list[list[int]]:
    """A detection's row and a true box's, in the order in which COCO would try them."""
    lanes = np.unique(true_groups)
    candidates = np.flatnonzero(np.isin(found_groups, lanes))

    def side_by_side(boxes: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """With each group in a lane of its own, one sweep serves the whole data set."""
        return boxes + np.outer(lanes.searchsorted(groups), [LANE, 0, 0, 0])

    parts = []
    for boxes, columns in holding_pairs(
        side_by_side(truth, true_groups), side_by_side(found[candidates], found_groups[candidates])
    ):
        rows = candidates[columns]
        overlap = overlaps(truth[boxes], found[rows].astype(float), is_crowd[boxes])
        is_close = (overlap >= MATCH_IOU) & (true_groups[boxes] == found_groups[rows])
        parts.append((rows[is_close], boxes[is_close], overlap[is_close]))
    rows, boxes, overlap = map(np.concatenate, zip(*parts, strict=True))
    return np.column_stack([rows, boxes])[np.lexsort([-overlap, is_crowd[boxes], rows])].tolist()
