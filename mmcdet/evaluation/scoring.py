"""COCO's box AP, and its split into base and novel classes. Scores are percentages.

Shapes: T IoU thresholds from 0.5 to 0.95, K classes, A area ranges (all, small, medium, large).
"""

from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np

from mmcdet.data.records import Dataset, Record
from mmcdet.evaluation.detections import Detections

COCO_DETECTIONS = 100  # per image and class, as pycocotools counts them


def score_boxes(dataset: Dataset, detections: Detections) -> dict[str, Any]:
    """`bbox` and `per_class` of results.json. A mean over no class with a true box is None."""
    by_area = _average_precision(dataset, detections)
    ap = by_area[..., 0]
    scores = {"AP": _mean(ap), "AP50": _mean(ap[0]), "AP75": _mean(ap[5])}
    scores |= {f"AP{size}": _mean(by_area[..., area]) for area, size in enumerate("sml", start=1)}
    if dataset.novel:
        is_novel = np.isin(dataset.class_names, dataset.novel)
        for group, members in (("novel", is_novel), ("base", ~is_novel)):
            scores |= {f"AP50-{group}": _mean(ap[0, members]), f"AP-{group}": _mean(ap[:, members])}
    per_class = {
        name: {"AP": _mean(ap[:, k]), "AP50": _mean(ap[:1, k])}
        for k, name in enumerate(dataset.class_names)
    }
    return {"bbox": scores, "per_class": per_class}


def _mean(ap: np.ndarray) -> float | None:
    return 100 * float(ap[ap >= 0].mean()) if (ap >= 0).any() else None


def _average_precision(dataset: Dataset, detections: Detections) -> np.ndarray:
    """(T, K, A), and -1 where there is no true box."""
    records = list(dataset.records)
    image_ids = _ordered_ids(records)
    truth = _ground_truth(dataset, records, image_ids)
    rows = np.column_stack(
        [image_ids[detections.images], detections.boxes, detections.scores, detections.classes + 1]
    )
    scorer = hotcoco.COCOeval(truth, truth.load_res(rows.astype(np.float64)), "bbox")
    scorer.params.max_dets = [COCO_DETECTIONS]
    scorer.evaluate()
    scorer.accumulate()
    assert scorer.eval is not None
    return np.asarray(scorer.eval["precision"])[..., 0].mean(axis=1)


def _ordered_ids(records: Sequence[Record]) -> np.ndarray:
    """Whole numbers in the order of the data's own ids, which is what breaks ties in score."""
    ids = [(isinstance(record["id"], str), record["id"]) for record in records]
    return np.argsort(sorted(range(len(ids)), key=ids.__getitem__)) + 1


def _ground_truth(
    dataset: Dataset, records: Sequence[Record], image_ids: np.ndarray
) -> hotcoco.COCO:
    category_ids = {name: index + 1 for index, name in enumerate(dataset.class_names)}
    objects = [box for record in records for box in record["objects"]]
    return hotcoco.COCO.from_arrays(
        [{"id": image_id, "height": 0, "width": 0} for image_id in image_ids.tolist()],
        [{"id": category_id, "name": name} for name, category_id in category_ids.items()],
        np.repeat(image_ids, [len(record["objects"]) for record in records]),
        [category_ids[box["name"]] for box in objects],
        np.array([box["bbox"] for box in objects]),
        area=[box["area"] for box in objects],
        iscrowd=[box["crowd"] for box in objects],
    )
