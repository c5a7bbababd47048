"""report.html says what is wrong with a model, and shows it."""

import itertools
import json
import warnings

import lxml.html
import pytest
import test_openimages
from PIL import Image
from test_scoring import made_up_truth, noisy_predictions, our_results

from mmcdet.cli import main
from mmcdet.config import load_config
from mmcdet.data.builtin.catalog import resolve_spec
from mmcdet.evaluation.detections import read_predictions
from mmcdet.evaluation.protocols import choose_protocol
from mmcdet.evaluation.report.gallery import detection_galleries
from mmcdet.evaluation.report.matching import match
from mmcdet.evaluation.report.page import write_report

CAT, DOG, BIRD = [10, 10, 60, 60], [100, 20, 80, 80], [20, 90, 30, 30]


def read_page(folder):
    return lxml.html.fromstring((folder / "report.html").read_text(encoding="utf-8"))


def text_of(element):
    return " ".join(element.text_content().split())


def texts(page, path):
    return [text_of(element) for element in page.xpath(path)]


def score_pets(folder, names=("cat", "dog", "bird"), finds=None):
    """Cats are always found, dogs twice and once as a cat, and birds never."""
    truth = {
        "images": [
            {"id": i, "file_name": f"{i}.png", "width": 200, "height": 150} for i in range(3)
        ],
        "categories": [{"id": k, "name": name} for k, name in enumerate(names)],
        "annotations": [
            {"id": 3 * i + k + 1, "image_id": i, "category_id": k, "bbox": box}
            for i in range(3)
            for k, box in enumerate([CAT, DOG, BIRD])
        ],
    }
    if finds is None:
        finds = [(i, 0, CAT, 0.9) for i in range(3)]
        finds += [(1, 1, DOG, 0.8), (2, 1, DOG, 0.3), (0, 0, DOG, 0.7)]
    for image in truth["images"]:
        Image.new("RGB", (200, 150), "grey").save(folder / image["file_name"])
    keys = "image_id", "category_id", "bbox", "score"
    rows = [dict(zip(keys, find, strict=True)) for find in finds]
    return our_results(folder, truth, rows, "--images", folder)


def scored_files(folder):
    spec = resolve_spec({"boxes": str(folder / "truth.json"), "images": str(folder)})
    dataset, detections = read_predictions(folder / "rows.json", spec)
    protocol = choose_protocol(load_config(), spec, dataset)
    return dataset, protocol.cap(detections), protocol


def test_it_opens_with_the_weakest_classes_and_explains_each_mistake(tmp_path):
    result = score_pets(tmp_path)
    page = read_page(tmp_path / "out")
    assert texts(page, "//h2")[0] == "Verdict on truth"
    assert texts(page, "//*[@class='headline']") == [
        f"The model scores {result['bbox']['AP']:.1f} AP."
    ]
    assert texts(page, "//li/b") == ["bird", "dog"]
    assert "With only 3 test boxes" in texts(page, "//li")[0]
    assert texts(page, "//table[@class='classes']/tr/th[1]") == ["Class", "bird", "dog", "cat"]
    assert {"Recall, %", "Precision, %", "bird", "100"} <= {*texts(page, "//svg//text")}
    for sentence in (
        "misses 4 of 9 true boxes",
        "1 of the model's 6 finds are false",
        "Missed dog: it was taken for cat.",
        "Missed bird: no find fits it.",
        "False cat at 0.70: the object is labelled dog.",
    ):
        assert sentence in text_of(page)
    (bold,) = page.xpath("//div[p[contains(., 'False cat')]]//rect[@class='bold']")
    drawn = [float(bold.get(key)) for key in ("x", "y", "width", "height")]
    assert drawn == pytest.approx([side * 480 / 200 for side in DOG])
    assert all(link.startswith(("#", "data:")) for link in page.xpath("//@href | //@src"))


@pytest.mark.parametrize(("own", "missed"), [(0.85, 6), (None, 5)])
def test_the_models_own_threshold_comes_before_the_fitted_one(tmp_path, own, missed):
    result = score_pets(tmp_path) | {"threshold": {"score": 0.5, "precision": 1, "recall": 1}}
    galleries = detection_galleries(*scored_files(tmp_path), result, own)
    write_report(tmp_path / "report.html", "pets", {"only": {"truth": result}}, galleries)
    wanted = f"At a score of {own or 0.5:.2f} or more, the model misses {missed} of 9"
    assert wanted in text_of(read_page(tmp_path))


@pytest.mark.parametrize(
    ("changes", "wanted", "unwanted"),
    [
        ({"proposal_recall": 12}, "proposals cover 12% of its boxes", "names"),
        ({"naming_accuracy": 30, "confused_with": {"cat": 60}}, "calls 60% “cat”", "proposals"),
        ({"naming_accuracy": 30, "training_boxes": 4}, "label more boxes", "plainer"),
        ({"naming_accuracy": 30, "training_boxes": 0}, "add captions that name it", "label more"),
        ({"naming_accuracy": 30, "training_boxes": None}, "plainer name", "It had"),
        ({"test_boxes": 1}, "only 1 test box,", "larger pictures"),
    ],
)
def test_the_advice_follows_the_diagnosis(tmp_path, changes, wanted, unwanted):
    result = score_pets(tmp_path)
    fine = {"training_boxes": 500, "caption_mentions": 3, "test_boxes": 40, "confused_with": {}}
    fine |= {"proposal_recall": 95, "naming_accuracy": 95}
    result["diagnosis"] = {"cat": fine, "dog": fine, "bird": fine | changes}
    write_report(tmp_path / "report.html", "pets", {"only": {"truth": result}}, [])
    advice = texts(read_page(tmp_path), "//li")[0]
    assert wanted in advice and unwanted not in advice


@pytest.mark.parametrize(
    ("kept", "wanted"),
    [
        (None, "AP fell from 40.0 (start) to 25.0 (tuned)."),
        ("start", "The best model is start, at 40.0 AP. Later training reached 25.0."),
    ],
)
def test_the_verdict_has_before_and_after_and_scores_are_plotted(tmp_path, kept, wanted):
    result = score_pets(tmp_path)
    rows = {"start": 40, "tuned": 25}
    results = {row: {"truth": result | {"bbox": {"AP": ap}}} for row, ap in rows.items()}
    metrics = [{"iteration": 0, "total_loss": float("nan"), "lr": 1}]
    metrics += [{"iteration": 1, "total_loss": 2, "val/AP": 0, "val/AP50": 30}]
    write_report(tmp_path / "report.html", "pets", results, [], metrics, {"tuned": 2}, kept=kept)
    page = read_page(tmp_path)
    assert wanted in text_of(page)
    words = {*texts(page, "//svg//text")}
    assert {"val/AP", "val/AP50", "total_loss", "Step"} <= words and "lr" not in words


def test_labels_of_a_pile_of_boxes_stay_apart(tmp_path):
    score_pets(tmp_path, finds=[(0, 1, [60 + i / 9, 50, 70, 60], 0.9) for i in range(90)])
    panels = read_page(tmp_path / "out").xpath("//figure[figcaption='Found'][.//text]")
    assert panels
    for panel in panels:
        labels = panel.xpath(".//rect[@class='label']")
        boxes = [[float(own.get(key)) for key in ("x", "y", "width", "height")] for own in labels]
        assert len(boxes) > 2
        for a, b in itertools.combinations(boxes, 2):
            assert any(
                min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i]) < 0.2 for i in (0, 1)
            )


def test_class_names_stay_text(tmp_path):
    names = "<script>a</script>", "_$\\frac$ & <img src=x>", "猫 🐕 कुत्ता"
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        score_pets(tmp_path, names)
    page = read_page(tmp_path / "out")
    assert not page.xpath("//script | //img")
    assert set(names[1:]) <= {*texts(page, "//div[contains(@class, 'plot')]//text")}


def test_no_detections_and_no_test_set_are_ordinary(tmp_path):
    score_pets(tmp_path, finds=[])
    text = text_of(read_page(tmp_path / "out"))
    assert "It found nothing" in text and "misses 9 of 9" in text
    write_report(tmp_path / "report.html", "empty", {"train": {}}, [], [], {"train": 0})
    assert "no verdict" in text_of(read_page(tmp_path))


@pytest.mark.parametrize("lvis", [False, True])
def test_the_area_under_each_curve_is_the_classs_ap50(tmp_path, lvis):
    truth = made_up_truth(lvis)
    result = our_results(tmp_path, truth, noisy_predictions(truth, 400))
    curves = match(*scored_files(tmp_path)).precisions()
    wanted = {name: own["AP50"] for name, own in result["per_class"].items() if own["AP50"]}
    assert {f"class {k}": curve.mean() for k, curve in curves.items()} == pytest.approx(wanted)
    assert "The pictures are left out, because" in text_of(read_page(tmp_path / "out"))


def test_an_open_images_group_is_one_true_box(tmp_path):
    whole, left, right = test_openimages.WHOLE, test_openimages.LEFT, test_openimages.RIGHT
    boxes = [("a", "Cat", whole, 1), ("b", "Cat", left, 0)]
    labels = [("a", "Cat", 1), ("b", "Cat", 1)]
    found = [("a", "Cat", left), ("a", "Cat", right), ("a", "Dog", left), ("b", "Cat", right)]
    test_openimages.scores(tmp_path, boxes, labels, found)
    text = text_of(read_page(tmp_path))
    assert "By AP50" in text and "1 of the model's 2 finds are false" in text


def test_a_training_run_has_advice_curves_and_pictures(tiny_config_file, tmp_path):
    config = tiny_config_file(
        STAGES=["boxes"], SOLVER__MAX_ITER=2, MODEL__ROI_HEADS__SCORE_THRESH_TEST=0
    )
    main(["train", "--config-file", config, "--output", str(tmp_path)])
    page = read_page(tmp_path)
    diagnosis = json.loads((tmp_path / "results.json").read_text())["demo_val"]["diagnosis"]
    tested = {name for name, row in diagnosis.items() if row["test_boxes"]}
    assert {*texts(page, "//table[@class='classes']/tr/th[1]")} == {"Class", *tested}
    assert "training box" in text_of(page.xpath("//ul")[0])
    assert "loss_cls" in texts(page, "//svg//text") and page.xpath("//rect[@class='bold']")
