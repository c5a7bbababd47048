"""Our scores against those of pycocotools and lvis, from file to numbers."""

import copy
import json
import random
import sys
from unittest import mock

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmcdet.cli import main
from mmcdet.evaluation import protocols
from mmcdet.evaluation.detections import Detections

KEYS = ["AP", "AP50", "AP75", "APs", "APm", "APl"]


def made_up_truth(lvis=False):
    rng = random.Random(0)
    categories = [
        {"id": 3 * i + 2, "name": f"class {i}", "frequency": "rcf"[i % 3]} for i in range(9)
    ]
    ids = [category["id"] for category in categories]
    images, annotations = [], []
    for image_id in rng.sample(range(1000), 20):
        present = rng.sample(ids[:-1], rng.randrange(4))
        images.append({"id": image_id, "file_name": f"{image_id}.jpg", "height": 300, "width": 400})
        if lvis:
            images[-1]["neg_category_ids"] = rng.sample(sorted(set(ids) - set(present)), 2)
            images[-1]["not_exhaustive_category_ids"] = present[:1] * rng.randrange(2)
        for category_id in present * 3:
            box = [
                rng.uniform(0, 200),
                rng.uniform(0, 100),
                rng.uniform(5, 190),
                rng.uniform(5, 190),
            ]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_id,
                    "bbox": box,
                    "area": 0.7 * box[2] * box[3],
                    "iscrowd": int(not lvis and rng.random() < 0.1),
                }
            )
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def noisy_predictions(truth, false_per_image):
    """Perturbed copies of the true boxes, and false ones. Scores often tie."""
    rng, rows = random.Random(1), []
    for annotation in truth["annotations"] * 2:
        x, y, w, h = annotation["bbox"]
        box = [x + rng.gauss(0, 0.08) * w, y + rng.gauss(0, 0.08) * h, w * rng.uniform(0.8, 1.2), h]
        rows.append({key: annotation[key] for key in ("image_id", "category_id")} | {"bbox": box})
    used = sorted({annotation["category_id"] for annotation in truth["annotations"]})
    for image in truth["images"]:
        own = [a["category_id"] for a in truth["annotations"] if a["image_id"] == image["id"]]
        for _ in range(false_per_image):
            pool = rng.choice([used, own or used, image.get("neg_category_ids") or used])
            box = [
                rng.uniform(0, 300),
                rng.uniform(0, 200),
                rng.randrange(150),
                rng.uniform(1, 150),
            ]
            rows.append({"image_id": image["id"], "category_id": rng.choice(pool), "bbox": box})
    for index, row in enumerate(rows):
        row["score"] = round(rng.random() ** (1 if index < 2 * len(truth["annotations"]) else 3), 2)
    rng.shuffle(rows)
    return rows


def our_results(folder, truth, rows, *arguments):
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "rows.json").write_text(json.dumps(rows))
    files = ["--predictions", str(folder / "rows.json"), "--boxes", str(folder / "truth.json")]
    main(["eval", *files, "--output", str(folder / "out"), *map(str, arguments)])
    return json.loads((folder / "out/results.json").read_text())["truth"]


def test_coco_ap_equals_pycocotools(tmp_path):
    truth = made_up_truth()
    rows = noisy_predictions(truth, 400)
    ours = our_results(tmp_path, truth, rows, "--novel", "class 1,class 4,class 8")
    stock = COCO(tmp_path / "truth.json")
    scorer = COCOeval(stock, stock.loadRes(rows), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert [ours["bbox"][key] for key in KEYS] == pytest.approx(100 * scorer.stats[:6], abs=1e-6)
    ap50 = 100 * scorer.eval["precision"][0, :, :, 0, 2].mean(axis=0)
    assert ours["bbox"]["AP50-novel"] == pytest.approx(ap50[[1, 4]].mean())
    assert ours["bbox"]["AP50-base"] == pytest.approx(ap50[[0, 2, 3, 5, 6, 7]].mean())
    assert ours["per_class"]["class 3"]["AP50"] == pytest.approx(ap50[3])
    assert ours["per_class"]["class 8"]["AP50"] is None


def test_real_detections_get_their_known_score(shared, tmp_path):
    files = [
        shared / "data/formats/coco-results" / name
        for name in ("instances_val2017.json", "val2017_bbox_results.json")
    ]
    scores = our_results(tmp_path, *(json.loads(file.read_text()) for file in files))["bbox"]
    assert [scores[key] for key in KEYS[:3]] == pytest.approx([45.678, 67.871, 50.309], abs=1e-3)


def test_no_detections_score_zero(tmp_path):
    assert our_results(tmp_path, made_up_truth(), [])["bbox"]["AP50"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 1234}, "image_id 1234"),
        ({"category_id": 0}, "category_id 0"),
        ({"score": float("nan")}, "not a number"),
        ({"bbox": [1, 2]}, "COCO results format"),
    ],
)
def test_bad_predictions_are_named(tmp_path, change, message):
    truth = made_up_truth()
    with pytest.raises(SystemExit, match=message):
        our_results(tmp_path, truth, [noisy_predictions(truth, 0)[0] | change])


@pytest.fixture
def lvis(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", mock.Mock())  # only its drawing code needs OpenCV
    monkeypatch.setattr(np, "float", float, raising=False)
    import lvis

    return lvis


@pytest.mark.parametrize("per_class", [None, 60])
@pytest.mark.parametrize("data", ["made up", "real"])
def test_lvis_ap_and_fixed_ap_equal_the_lvis_packages(lvis, tmp_path, request, data, per_class):
    truth = made_up_truth(lvis=True)
    if data == "real":
        file = request.getfixturevalue("shared") / "data/formats/lvis/lvis_val_100.json"
        truth = json.loads(file.read_text())
    rows = noisy_predictions(truth, 420)
    fixed = (
        ["--protocol", "lvis_fixed", "TEST.DETECTIONS_PER_CLASS", per_class] if per_class else []
    )
    ours = our_results(tmp_path, truth, rows, *fixed)["bbox"]

    kept = copy.deepcopy(rows)
    if per_class:
        by_class = {}
        for row in sorted(kept, key=lambda row: -row["score"]):
            by_class.setdefault(row["category_id"], []).append(row)
        kept = [row for own in by_class.values() for row in own[:per_class]]
        assert len(kept) < 0.9 * len(rows)
    stock, cap = lvis.LVIS(str(tmp_path / "truth.json")), -1 if per_class else 300
    scorer = lvis.LVISEval(stock, lvis.LVISResults(stock, kept, cap), "bbox")
    scorer.params.max_dets = cap
    scorer.run()
    for key in [*KEYS, "APr", "APc", "APf"]:
        wanted = scorer.results[key]
        assert ours[key] == (None if wanted < 0 else pytest.approx(100 * wanted, abs=1e-6)), key
    assert ours["AP"] > 1


def test_capping_along_the_way_equals_capping_at_the_end(monkeypatch):
    monkeypatch.setattr(protocols, "ROWS_BETWEEN_CAPS", 50)
    rng = np.random.default_rng(0)
    parts = [
        Detections(
            np.full(40, image),
            rng.integers(5, size=40),
            rng.random((40, 4)),
            rng.random(40).round(1),
            np.full(40, None),
        )
        for image in range(9)
    ]
    protocol = protocols.Protocol("", "lvis", 300, per_class=17)
    whole = protocol.cap(Detections.join(parts))
    assert len(whole) == 5 * 17
    assert np.array_equal(protocol.collect(parts).boxes, whole.boxes)
