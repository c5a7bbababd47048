"""AP as COCO, LVIS and Open Images define it, and its splits by kind of class. In percent.

Shapes: T IoU thresholds from 0.5 to 0.95, K classes, A area ranges (all, small, medium, large).
"""

from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np

from mmcdet.data.records import Dataset, Record
from mmcdet.evaluation.crowding import independent_parts
from mmcdet.evaluation.detections import Detections
from mmcdet.evaluation.openimages import openimages_ap50
from mmcdet.evaluation.protocols import COCO_DETECTIONS, best_of_each

CROWDED_PAIRS = 250_000  # of true and found boxes, beyond which a picture is scored in parts


def score_detections(
    dataset: Dataset,
    detections: Detections,
    family: str = "coco",
    with_masks: bool = False,
    cap: int = COCO_DETECTIONS,
) -> dict[str, Any]:
    """`bbox`, `segm` and `per_class` of results.json. A mean over no true box is None.

    COCO's AP counts the best `cap` detections of each image and class.
    """
    if family != "coco":
        detections = verified(dataset, detections)
    if family == "openimages":
        ap50 = openimages_ap50(dataset, detections)
        per_class = {
            name: {"AP50": _mean(ap50[k : k + 1])} for k, name in enumerate(dataset.class_names)
        }
        return {"bbox": {"AP50": _mean(ap50)}, "per_class": per_class}
    results: dict[str, Any] = {}
    per_class = {name: {} for name in dataset.class_names}
    for kind in ["bbox", "segm"] if with_masks else ["bbox"]:
        scorer = matcher(dataset, detections, kind, family == "lvis", cap)
        scorer.evaluate()
        scorer.accumulate()
        assert scorer.eval is not None
        ap = np.asarray(scorer.eval["precision"])[..., 0].mean(axis=1)  # (T, K, A)
        results[kind] = _summary(dataset, ap, family)
        prefix = "mask-" if kind == "segm" else ""
        for k, scores in enumerate(per_class.values()):
            scores |= {f"{prefix}AP": _mean(ap[:, k, 0]), f"{prefix}AP50": _mean(ap[:1, k, 0])}
    return results | {"per_class": per_class}


def _summary(dataset: Dataset, by_area: np.ndarray, family: str) -> dict[str, float | None]:
    ap = by_area[..., 0]
    scores = {"AP": _mean(ap), "AP50": _mean(ap[0]), "AP75": _mean(ap[5])}
    scores |= {f"AP{size}": _mean(by_area[..., area]) for area, size in enumerate("sml", start=1)}
    if family == "lvis":
        frequencies = np.array([category.get("frequency", "") for category in dataset.categories])
        scores |= {f"AP{kind}": _mean(ap[:, frequencies == kind]) for kind in "rcf"}
    if dataset.novel:
        is_novel = np.isin(dataset.class_names, dataset.novel)
        for group, members in (("novel", is_novel), ("base", ~is_novel)):
            scores |= {f"AP50-{group}": _mean(ap[0, members]), f"AP-{group}": _mean(ap[:, members])}
    return scores


def _mean(ap: np.ndarray) -> float | None:
    return 100 * float(ap[ap >= 0].mean()) if (ap >= 0).any() else None


def verified(dataset: Dataset, detections: Detections) -> Detections:
    """A class is ignored in the images where nobody looked for it."""
    label_of = {name: label for label, name in enumerate(dataset.class_names)}
    is_verified = np.zeros((len(dataset.records), len(label_of)), bool)
    for row, record in zip(is_verified, dataset.records, strict=True):
        names = [*record["verified"], *(box["name"] for box in record["objects"])]
        row[[label_of[name] for name in names if name in label_of]] = True
    return detections[is_verified[detections.images, detections.classes]]


def matcher(
    dataset: Dataset,
    detections: Detections,
    kind: str = "bbox",
    is_lvis: bool = False,
    cap: int = COCO_DETECTIONS,
) -> hotcoco.COCOeval:
    """Ready to evaluate. Its image and category ids count from 1.

    With a `cap` above COCO's own, its images may be parts of the data set's.
    """
    records = list(dataset.records)
    image_ids = _ordered_ids(records)
    if cap > COCO_DETECTIONS and kind == "bbox" and not is_lvis:
        records, image_ids, detections = _in_parts(records, image_ids, detections, cap)
    truth = _ground_truth(dataset, records, image_ids, with_masks=kind == "segm")
    masks = list(detections.masks) if kind == "segm" else None
    areas = detections.boxes[:, 2].astype(float) * detections.boxes[:, 3]
    if masks:
        areas = np.asarray(hotcoco.mask.area(masks), float)
    if is_lvis:  # `lvis` never sees a detection of no area
        detections, areas = detections[areas > 0], areas[areas > 0]
        masks = masks and list(detections.masks)
    rows = np.column_stack(
        [image_ids[detections.images], detections.boxes, detections.scores, detections.classes + 1]
    )
    found = truth.load_res(rows.astype(np.float64), segmentation=masks or None)
    if masks:
        found.update_anns(ids=np.arange(1, len(rows) + 1), area=areas)
    if is_lvis:  # the protocol's own caps have been applied
        found = found.cap_detections_per_image(None)
    scorer = hotcoco.COCOeval(truth, found, kind, lvis_style=is_lvis)
    scorer.params.max_dets = [max(len(rows), 1) if is_lvis else cap]
    return scorer


def _in_parts(
    records: list[Record], image_ids: np.ndarray, detections: Detections, cap: int
) -> tuple[list[Record], np.ndarray, Detections]:
    """The same problem, with each crowded picture cut into several that share no match.

    The scorer compares each true box of a picture with each found one. Parts get ids of their own.
    """
    pairs = np.bincount(detections.images, minlength=len(records))
    pairs *= [len(record["objects"]) for record in records]
    if pairs.max(initial=0) <= CROWDED_PAIRS:
        return records, image_ids, detections
    kinds = detections.images.astype(np.int64) * (detections.classes.max() + 1) + detections.classes
    detections = best_of_each(detections, np.unique(kinds, return_inverse=True)[1], cap)
    # Ties go by the picture's id and then by row, which the parts must not change.
    detections = detections[np.lexsort([image_ids[detections.images], -detections.scores])]
    detections.scores = _untied(detections.scores)
    order, records = np.argsort(detections.images, kind="stable"), list(records)
    starts = detections.images[order].searchsorted(np.arange(len(records) + 1))
    for image in np.flatnonzero(pairs > CROWDED_PAIRS):
        record, rows = records[image], order[starts[image] : starts[image + 1]]
        true_parts, found_parts = independent_parts(
            np.array([box["bbox"] for box in record["objects"]], float),
            np.array([box["crowd"] for box in record["objects"]], bool),
            detections.boxes[rows].astype(float),
        )
        parts = [
            record | {"objects": []} for _ in range(max(true_parts.max(), found_parts.max()) + 1)
        ]
        for box, part in zip(record["objects"], true_parts, strict=True):
            parts[part]["objects"].append(box)
        detections.images[rows] = len(records) + found_parts
        records[image] = record | {"objects": []}
        records += parts
    return records, np.arange(1, len(records) + 1), detections


def _untied(scores: np.ndarray) -> np.ndarray:
    """Falling scores, each tie raised by a few of a float's smallest steps so that it falls too."""
    rising = scores[::-1].astype(float)
    later_twins = np.arange(len(rising)) - rising.searchsorted(rising)
    return (rising + later_twins * np.spacing(np.maximum(abs(rising), 1e-30)))[::-1]


def loose_matches(
    dataset: Dataset, detections: Detections, kind: str = "bbox", cap: int = COCO_DETECTIONS
) -> dict[int, list[dict[str, Any]]]:
    """By class: pycocotools' record of each image's matching at IoU 0.5, in the order of ids."""
    scorer = matcher(dataset, detections, kind, cap=cap)
    scorer.params.iou_thrs = [0.5]
    scorer.params.area_rng, scorer.params.area_rng_lbl = [[0, 1e10]], ["all"]
    scorer.evaluate()
    by_class: dict[int, list[dict[str, Any]]] = {}
    for entry in sorted(filter(None, scorer.eval_imgs), key=lambda entry: entry["image_id"]):
        by_class.setdefault(entry["category_id"] - 1, []).append(entry)
    return by_class


def true_counts(entries: Sequence[dict[str, Any]]) -> list[int]:
    """Of `loose_matches`: each image's true boxes, less those that are ignored."""
    return [len(entry["gtIgnore"]) - np.sum(entry["gtIgnore"]) for entry in entries]


def matched_columns(entries: Sequence[dict[str, Any]]) -> list[np.ndarray]:
    """Of `loose_matches`: each detection's score, its true box's id or 0, and if it is ignored."""
    return [
        np.concatenate([np.ravel(entry[key]) for entry in entries])
        for key in ("dtScores", "dtMatches", "dtIgnore")
    ]


def _ordered_ids(records: Sequence[Record]) -> np.ndarray:
    """Whole numbers in the order of the data's own ids, which is what breaks ties in score."""
    ids = [(isinstance(record["id"], str), record["id"]) for record in records]
    return np.argsort(sorted(range(len(ids)), key=ids.__getitem__)) + 1


def _ground_truth(
    dataset: Dataset, records: Sequence[Record], image_ids: np.ndarray, with_masks: bool
) -> hotcoco.COCO:
    category_ids = {name: index + 1 for index, name in enumerate(dataset.class_names)}
    objects = [box for record in records for box in record["objects"]]

    def ids_of(names: Sequence[str]) -> list[int]:
        return [category_ids[name] for name in names if name in category_ids]

    images = [
        dict(
            zip(("height", "width"), record.get("size", (0, 0)), strict=True),
            id=image_id,
            neg_category_ids=ids_of(record.get("verified", [])),
            not_exhaustive_category_ids=ids_of(record.get("partial", [])),
        )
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
        segmentation=[box["mask"] for box in objects] if with_masks else None,
    )
