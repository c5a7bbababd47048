"""The Open Images challenge's AP50, with its group-of boxes. Boxes are x, y, width, height."""

from collections import defaultdict

import numpy as np

from mmcdet.data.records import Annotation, Dataset
from mmcdet.evaluation.crowding import overlaps
from mmcdet.evaluation.detections import Detections

THRESHOLD = 0.5


def openimages_ap50(dataset: Dataset, detections: Detections) -> np.ndarray:
    """Per class, and -1 where there is no true box. Unverified detections must be gone already."""
    label_of = {name: label for label, name in enumerate(dataset.class_names)}
    truth: dict[tuple[int, int], list[Annotation]] = defaultdict(list)
    totals = np.zeros(len(label_of))
    for image, record in enumerate(dataset.records):
        for box in record["objects"]:
            truth[image, label_of[box["name"]]].append(box)
            totals[label_of[box["name"]]] += 1

    detections = detections[np.argsort(-detections.scores, kind="stable")]
    rows_of = defaultdict(list)
    for row, key in enumerate(
        zip(detections.images.tolist(), detections.classes.tolist(), strict=True)
    ):
        rows_of[key].append(row)
    is_true, counts = np.zeros(len(detections), bool), np.ones(len(detections), bool)
    for key in rows_of.keys() & truth.keys():
        is_true[rows_of[key]], counts[rows_of[key]] = _judge(
            detections.boxes[rows_of[key]], truth[key]
        )

    ap = np.full(len(totals), -1.0)
    for label in totals.nonzero()[0]:
        hits = is_true[counts & (detections.classes == label)]
        precision = hits.cumsum() / np.arange(1, len(hits) + 1)
        ap[label] = np.maximum.accumulate(precision[::-1])[::-1][hits].sum() / totals[label]
    return ap


def _judge(found: np.ndarray, truth: list[Annotation]) -> tuple[np.ndarray, np.ndarray]:
    """For one image's detections of one class, best first: which are true, and which count at all.

    All that fall within a group-of box merge into the best of them.
    """
    boxes, is_group = (
        np.array([box["bbox"] for box in truth]),
        np.array([box["crowd"] for box in truth]),
    )
    overlap = overlaps(boxes, found[:, None].astype(float), is_group)

    is_true, counts = np.zeros(len(found), bool), np.ones(len(found), bool)
    taken = set()
    for row, (single, group) in enumerate(
        zip(overlap * ~is_group, overlap * is_group, strict=True)
    ):
        if single.max() >= THRESHOLD and single.argmax() not in taken:
            is_true[row] = True
            taken.add(single.argmax())
        elif group.max() >= THRESHOLD:
            is_true[row] = counts[row] = group.argmax() not in taken
            taken.add(group.argmax())
    return is_true, counts
