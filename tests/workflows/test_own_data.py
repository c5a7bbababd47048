"""`mmcdet train --boxes --images`, fine-tuning, and what a run says of each class."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import DINOV2, TINY_MODELS
from PIL import Image

from mmcdet import Detector
from mmcdet.cli import main
from mmcdet.config import as_overrides, load_config, stage_config
from mmcdet.data.builtin import scenes
from mmcdet.data.builtin.catalog import DataSpec, resolve_spec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.data.samples import Sample, SampleText
from mmcdet.data.sources import load_training_data
from mmcdet.evaluation.detections import Detections
from mmcdet.evaluation.diagnosis import Diagnosis
from mmcdet.evaluation.threshold import fit_threshold
from mmcdet.workflows.own_data import FROZEN_CLIP_RECIPE, OwnFiles, own_data_config
from mmcdet.workflows.schedule import Amounts, fit_schedule

README = Path(__file__).parents[2] / "README.md"
SHORT = {"SOLVER.MAX_ITER": 3, "SOLVER.IMS_PER_BATCH": 2, "SOLVER.CAPTIONS_PER_BATCH": 2}


def words(settings):
    return [word if isinstance(word, str) else json.dumps(word) for word in as_overrides(settings)]


@pytest.fixture(scope="module")
def files(scene_folder):
    """Boxes and captions of the same five pictures."""
    annotations = scene_folder / "annotations"
    boxes, captions = (str(annotations / f"{kind}_val.json") for kind in ("instances", "captions"))
    return {"boxes": boxes, "images": str(scene_folder / "val"), "captions": captions}


@pytest.fixture(scope="module")
def run(scene_folder, tiny_clip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "output/run"
    toy = TINY_MODELS["quick/coco_mini_clip.yaml"] | SHORT | {"TEXT.MODEL": tiny_clip}
    toy |= {"MODEL.TIMM.PRETRAINED": False, "CONCEPTS.MIN_COUNT": 2}
    # Anchors of the shapes' size find some of them at once, so there is a threshold to fit.
    toy |= {"MODEL.PROPOSAL_GENERATOR.NAME": "RPN", "MODEL.RPN.IN_FEATURES": ["fused"]}
    toy |= {"MODEL.ANCHOR_GENERATOR.SIZES": [[30]], "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[1]]}
    toy |= {"MODEL.CLASSIFIER.SCALE": 2, "TEST.DETECTIONS_PER_IMAGE": 500}
    toy |= {f"INPUT.MAX_SIZE_{kind}": 96 for kind in ("TRAIN", "CAPTIONS", "TEST")}
    data = ["--boxes", "annotations/instances_boxes.json", "--images", "boxes"]
    data += ["--captions", "annotations/captions_captions.json", "--caption-images", "captions"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(scene_folder)
        data += ["--config-file", FROZEN_CLIP_RECIPE]
        main(["train", *data, "--novel", "Squares,moon", "--output", str(folder), *words(toy)])
    return folder


def test_one_command_gives_a_model_a_threshold_and_a_diagnosis(run):
    result = json.loads((run / "results.json").read_text())["val"]
    assert result["protocol"]["images"] == 3 and result["protocol"]["novel_classes"] == ["square"]
    assert result["protocol"]["novel_classes_with_training_boxes"] == []
    assert result["diagnosis"]["square"]["training_boxes"] == 0
    assert result["diagnosis"]["square"]["caption_mentions"] > 0
    assert result["diagnosis"]["circle"]["training_boxes"] > 0
    assert "Confused with" in (run / "report.html").read_text()
    detector = Detector.load(run / "model_final.pth")
    assert detector.threshold == result["threshold"]["score"]
    assert {"circle", "Squares", "moon"} <= set(detector.classes)


def test_the_readmes_python_example_runs(default_owl, scene_folder):
    (example,) = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    Image.open(scene_folder / "val/0001.png").save("photo.jpg")
    exec(example, {})
    assert Image.open("found.jpg").size == (128, 128)


def test_fine_tuning_keeps_what_the_model_found(run, scene_folder, tmp_path):
    content = json.loads((scene_folder / "annotations/instances_boxes.json").read_text())
    for category in content["categories"]:
        category["name"] = "circle" if category["name"] == "circle" else f"new {category['name']}"
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    start = shutil.copy(run / "model_final.pth", tmp_path / "start.pth")
    data = ["--boxes", str(tmp_path / "boxes.json"), "--images", str(scene_folder / "boxes")]
    sizes = {"INPUT.MAX_SIZE_TRAIN": 64, "INPUT.MAX_SIZE_TEST": 64, "SOLVER.WARMUP_ITERS": 0}
    sizes |= {"TEST.KEEP_BEST": False}
    options = ["--weights", str(start), "--output", str(tmp_path / "tuned"), *words(SHORT | sizes)]
    main(["train", *data, *options])
    before, picture = Detector.load(start), scene_folder / "val/0001.png"
    start.unlink()
    tuned = tmp_path / "tuned/model_final.pth"
    after = Detector.load(tuned)

    old, new = before(picture, ["cross", "star"], 0), after(picture, ["cross", "star"], 0)
    assert len(old) and np.array_equal(old.scores, new.scores)
    assert before(picture, ["circle"], 0).scores[0] != after(picture, ["circle"], 0).scores[0]
    mixed = after(picture, ["cross", "new cross"], 0)
    assert set(mixed.labels) == {"cross", "new cross"} and (np.diff(mixed.scores) <= 0).all()
    assert {"cross", "new cross", "moon"} <= set(after.classes)
    assert tuned.stat().st_size < 1.3 * (run / "model_final.pth").stat().st_size

    def scored(weights, output):
        test = ["--boxes", str(scene_folder / "annotations/instances_val.json")]
        test += ["--images", str(scene_folder / "val"), "--output", str(output)]
        main(["eval", "--weights", str(weights), *test])
        return json.loads((output / "predictions.json").read_text())

    stars = [
        [row for row in scored(weights, tmp_path / name) if row["category_id"] == 9]
        for name, weights in (("a", run / "model_final.pth"), ("b", tuned))
    ]
    before, after = (max(rows, key=lambda row: row["score"]) for rows in stars)
    assert after == before | {"score": pytest.approx(before["score"], rel=1e-5)}


def test_held_out_pictures_are_in_no_source(default_owl, tmp_path):
    scenes.write_scenes(tmp_path / "s", {"boxes": 1, "grounding": 1, "captions": 1, "val": 20})
    boxes, captions = (f"s/annotations/{kind}_val.json" for kind in ("instances", "captions"))
    both = ["SOLVER.SOURCES", "[boxes, captions]"]
    cfg = own_data_config(OwnFiles(boxes, "s/val", captions), None, both)
    held_out = {r["file"] for r in load_test_boxes(resolve_spec(cfg.DATASETS.TEST[0])).records}
    for source in load_training_data(cfg).sources:
        trained = [record["file"] for record in source.datasets[0].records]
        assert (len(trained), len(held_out)) == (17, 3) and held_out.isdisjoint(trained)


@pytest.mark.parametrize(
    ("recipe", "stages"),
    [
        (None, ["vectors"]),
        (FROZEN_CLIP_RECIPE, ["boxes"]),
        (DINOV2, ["boxes"]),
        ("aligndet/swin_t.yaml", ["train"]),
    ],
)
def test_captions_are_optional(default_owl, files, recipe, stages):
    cfg = own_data_config(OwnFiles(files["boxes"], files["images"]), recipe, ["SEED", 7])
    assert (stages, 7) == (cfg.STAGES, cfg.SEED)
    assert cfg.STAGE[stages[0]].SOLVER.SOURCES == ["boxes"]


def test_a_recipes_self_training_labels_the_users_captioned_pictures(files):
    cfg = own_data_config(OwnFiles(**files), DINOV2, [])
    unlabelled = [stage_config(cfg, name).DATASETS.UNLABELLED for name in cfg.STAGES]
    assert unlabelled == [[], [], cfg.DATASETS.CAPTIONS]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--novel", "sqare"], "Did you mean 'square'"),
        (["--val-images", "."], "--val-images needs --val-boxes"),
        (["--images", "."], "cannot be read|not in"),
        (["--boxes", str(README.parent / "environment.yml")], "give the folder"),
        (["--captions", "gone.csv"], "gone.csv"),
    ],
)
def test_a_mistaken_option_is_named(files, options, message, default_owl, tmp_path):
    given = {"--boxes": files["boxes"], "--images": files["images"]} | dict([options])
    with pytest.raises(SystemExit, match=message):
        main(["train", *as_overrides(given)])
    assert [path.name for path in tmp_path.iterdir()] == ["google"]


def test_two_classes_that_read_alike_are_refused(files, tmp_path):
    (tmp_path / "boxes.json").write_text(Path(files["boxes"]).read_text().replace("ring", "Stars"))
    with pytest.raises(SystemExit, match="'star' and 'Stars'"):
        main(["train", "--boxes", str(tmp_path / "boxes.json"), "--images", files["images"]])


def test_the_schedule_fits_the_data_and_the_device():
    def fitted(images, small_box, device="cpu"):
        cfg = load_config("base/frozen_clip_r50.yaml")
        settings = fit_schedule(cfg, Amounts(images, 0, small_box), device)
        return settings["INPUT.MAX_SIZE_TEST"], settings["STAGE.boxes.SOLVER.MAX_ITER"]

    assert fitted(100, 0.02)[0] > fitted(100, 0.3)[0] == fitted(20_000, 0.02)[0]
    assert fitted(20_000, 0.02, "cuda")[0] > fitted(100, 0.02)[0]
    assert fitted(10, 0.3)[1] < fitted(3000, 0.3)[1] < fitted(3000, 0.3, "cuda")[1]


def test_the_threshold_parts_true_detections_from_false_ones(tmp_path):
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [20 * i, 0, 9, 9]} for i in range(3)]
    content = {"images": [{"id": 1, "file_name": ""}], "categories": [{"id": 1, "name": "a"}]}
    (tmp_path / "truth.json").write_text(json.dumps(content | {"annotations": boxes}))
    dataset = load_test_boxes(DataSpec("", "", str(tmp_path / "truth.json")))
    found = np.array([[x, 0, 9, 9] for x in (0, 20, 100, 120, 140, 160, 40)], float)
    scores, zeros = np.array([0.9, 0.405, 0.195, 0.1, 0.1, 0.1, 0.05]), np.zeros(7, int)
    detections = Detections(zeros, zeros, found, scores, np.full(7, None))
    assert fit_threshold(dataset, detections, "coco") == pytest.approx(
        {"score": 0.3, "precision": 100, "recall": 200 / 3}
    )
    assert fit_threshold(dataset, detections[2:6], "coco") is None


def test_the_diagnosis_tells_missed_boxes_from_misnamed_ones():
    class Finder:
        def proposals(self, vectors, count):
            return torch.tensor([[0.0, 0, 10, 12], [40, 0, 50, 30]])

        def name(self, boxes, vectors):
            return torch.eye(3)[[0, 1, 1]]

    boxes = torch.tensor([[x, 0.0, x + 10, 10] for x in (0, 20, 40, 60)])
    sample = Sample(None, None, SampleText(0, ("cat", "cat", "Dogs", "unasked")), boxes)
    diagnosis, names = Diagnosis(), ["cat", "Dogs", "owl"]
    diagnosis.add_image(Finder(), sample, names, torch.eye(3))
    saw = {"boxes_of": ["cat"], "boxes": {"Cat": 5}, "mentions": {"dog": 7}}
    rows = (diagnosis + diagnosis).by_class(names, saw)
    assert [list(row.values()) for row in rows.values()] == [
        [5, 0, 4, 50, 50, {"Dogs": 50}],
        [0, 7, 2, 0, 100, {}],
        [0, 0, 0, None, None, {}],
    ]
