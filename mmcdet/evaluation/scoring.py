"""Box AP as COCO and LVIS define it, and its splits by kind of class. Scores are percentages.

Shapes: T IoU thresholds from 0.5 to 0.95, K classes, A area ranges (all, small, medium, large).
"""

from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np

from mmcdet.data.records import Dataset, Record
from mmcdet.evaluation.detections import Detections

COCO_DETECTIONS = 100  # per image and class, as pycocotools counts them


def score_boxes(
    dataset: Dataset, detections: Detections, is_federated: bool = False
) -> dict[str, Any]:
    """`bbox` and `per_class` of results.json. A mean over no class with a true box is None."""
    by_area = _average_precision(dataset, detections, is_federated)
    ap = by_area[..., 0]
    scores = {"AP": _mean(ap), "AP50": _mean(ap[0]), "AP75": _mean(ap[5])}
    scores |= {f"AP{size}": _mean(by_area[..., area]) for area, size in enumerate("sml", start=1)}
    if is_federated:
        frequencies = np.array([category.get("frequency", "") for category in dataset.categories])
        scores |= {f"AP{kind}": _mean(ap[:, frequencies == kind]) for kind in "rcf"}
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


def _average_precision(dataset: Dataset, detections: Detections, is_federated: bool) -> np.ndarray:
    """(T, K, A), and -1 where there is no true box."""
    records = list(dataset.records)
    image_ids = _ordered_ids(records)
    truth = _ground_truth(dataset, records, image_ids)
    if is_federated:
        detections = _verified(dataset, records, detections)
    rows = np.column_stack(
        [image_ids[detections.images], detections.boxes, detections.scores, detections.classes + 1]
    )
    found = truth.load_res(rows.astype(np.float64))
    if is_federated:  # the protocol's caps have been applied
        found = found.cap_detections_per_image(None)
    scorer = hotcoco.COCOeval(truth, found, "bbox", lvis_style=is_federated)
    scorer.params.max_dets = [max(len(rows), 1) if is_federated else COCO_DETECTIONS]
    scorer.evaluate()
    scorer.accumulate()
    assert scorer.eval is not None
    return np.asarray(scorer.eval["precision"])[..., 0].mean(axis=1)


def _verified(dataset: Dataset, records: Sequence[Record], detections: Detections) -> Detections:
    """LVIS ignores a class where nobody looked for it. That is most rows, so they go early."""
    label_of = {name: label for label, name in enumerate(dataset.class_names)}
    is_verified = np.zeros((len(records), len(label_of)), bool)
    for row, record in zip(is_verified, records, strict=True):
        names = [*record["absent"], *(box["name"] for box in record["objects"])]
        row[[label_of[name] for name in names if name in label_of]] = True
    detections = detections[is_verified[detections.images, detections.classes]]
    return detections[detections.boxes[:, 2] * detections.boxes[:, 3] > 0]  # as `lvis` does


def _ordered_ids(records: Sequence[Record]) -> np.ndarray:
    """Whole numbers in the order of the data's own ids, which is what breaks ties in score."""
    ids = [(isinstance(record["id"], str), record["id"]) for record in records]
    return np.argsort(sorted(range(len(ids)), key=ids.__getitem__)) + 1


def _ground_truth(
    dataset: Dataset, records: Sequence[Record], image_ids: np.ndarray
) -> hotcoco.COCO:
    category_ids = {name: index + 1 for index, name in enumerate(dataset.class_names)}
    objects = [box for record in records for box in record["objects"]]

    def ids_of(names: Sequence[str]) -> list[int]:
        return [category_ids[name] for name in names if name in category_ids]

    images = [
        {
            "id": image_id,
            "height": 0,
            "width": 0,
            "neg_category_ids": ids_of(record.get("absent", [])),
            "not_exhaustive_category_ids": ids_of(record.get("partial", [])),
        }
        for image_id, record in zip(image_ids.tolist(), records, strict=True)
    ]
    return hotcoco.COCO.from_arrays(
        images,
        [{"id": category_id, "name": name} for name, category_id in category_ids.items()],
        np.repeat(image_ids, [len(record["objects"]) for record in records]),
        [category_ids[box["name"]] for box in objects],
        np.array([box["bbox"] for box in objects]),
        area=[box["area"] for box in objects],
        iscrowd=[box["crowd"] for box in objects],
    )
