"""From an annotation file and a predictions file to AP, against the data sets' own packages."""

import contextlib
import io
import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from mmcdet.benchmarks.timing import CPU, race
from mmcdet.benchmarks.training import Bench
from mmcdet.config import load_config
from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.evaluation.evaluate import evaluate_predictions
from mmcdet.utils.files import cache_root

SIDE = 640
POLYGON_POINTS = 24


def _write_files(
    folder: Path, num_images: int, num_classes: int, boxes: int, detections: int, is_lvis: bool
) -> tuple[Path, Path]:
    """`boxes` and `detections` are per image. Each image shows three classes."""
    rng = np.random.default_rng(0)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    rows = []
    for image in range(1, num_images + 1):
        classes = rng.permutation(num_classes)[:15] + 1
        images.append({"id": image, "file_name": f"{image}.jpg", "height": SIDE, "width": SIDE})
        if is_lvis:
            images[-1]["neg_category_ids"] = classes[3:].tolist()
            images[-1]["not_exhaustive_category_ids"] = []
        truth, labels = (
            rng.uniform(5, SIDE / 2, (boxes, 4)).round(2),
            rng.choice(classes[:3], boxes),
        )
        for box, label in zip(truth.tolist(), labels.tolist(), strict=True):
            outline = rng.uniform(0, SIDE, (1, 2 * POLYGON_POINTS)).round(2).tolist()
            entry = {"id": len(annotations) + 1, "image_id": image, "category_id": label}
            shape = {"bbox": box, "area": box[2] * box[3], "iscrowd": 0, "segmentation": outline}
            annotations.append(entry | shape)
        near = rng.integers(boxes, size=detections)
        found = (truth[near] * rng.lognormal(0, 0.1, (detections, 4))).round(2)
        is_right = rng.random(detections) < 0.3
        named = np.where(is_right, labels[near], rng.integers(num_classes, size=detections) + 1)
        scores = (rng.random(detections) * (1 + is_right) / 2).round(5)
        rows += [
            {"image_id": image, "category_id": label, "bbox": box, "score": score}
            for label, box, score in zip(
                named.tolist(), found.tolist(), scores.tolist(), strict=True
            )
        ]
    categories = [
        {"id": k, "name": str(k), "frequency": "rcf"[k % 3]} for k in range(1, num_classes + 1)
    ]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    paths = folder / "truth.json", folder / "found.json"
    for path, value in zip(paths, (content, rows), strict=True):
        path.write_text(json.dumps(value))
    return paths


def _race(bench: Bench, files: tuple[Path, Path], stock: Callable[..., float]) -> dict[str, float]:
    spec, cfg, ap = DataSpec("made_up", "", str(files[0])), load_config(), {}

    def ours() -> None:
        evaluation = evaluate_predictions(cfg, files[1], spec, bench.folder)
        ap["ours"] = evaluation.results[spec.name]["bbox"]["AP"] / 100

    def first_time() -> None:
        shutil.rmtree(cache_root() / "index", ignore_errors=True)
        ours()

    def theirs() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            ap["stock"] = stock(*map(str, files))

    results = race({"ours": first_time, "ours again": ours}, CPU, bench.repeats)
    results |= race({"stock": theirs}, CPU, repeats=1, warm_up=0)  # it takes a minute
    ratios = {
        "ratio": results["stock s"] / results["ours s"],
        "ratio again": results["stock s"] / results["ours again s"],
    }
    return results | ratios | {"AP difference": abs(ap["ours"] - ap["stock"])}


def _pycocotools(truth_file: str, predictions_file: str) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(truth_file)
    scorer = COCOeval(truth, truth.loadRes(predictions_file), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats[0]


def _lvis(truth_file: str, predictions_file: str) -> float:
    # The package imports OpenCV to draw, and uses an alias that NumPy has dropped.
    with mock.patch.dict(sys.modules, cv2=mock.Mock()):
        from lvis import LVISEval
    with mock.patch.object(np, "float", float, create=True):
        scorer = LVISEval(truth_file, predictions_file, "bbox")
        scorer.run()
    return scorer.results["AP"]


def coco_scoring(bench: Bench) -> dict[str, float]:
    """COCO val's size against pycocotools. "Again" is with the annotations' index cached."""
    return _race(bench, _write_files(bench.folder, 5000, 80, 7, 100, False), _pycocotools)


def lvis_scoring(bench: Bench) -> dict[str, float]:
    """LVIS minival's size against lvis. "Again" is with the annotations' index cached."""
    return _race(bench, _write_files(bench.folder, 4809, 1203, 10, 300, True), _lvis)
