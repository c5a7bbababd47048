"""Labels made by a model: the rules, the losses, the files, and what a run then says of itself."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import DINOV2, EVERY_DETECTOR, OWL, TINY_FINER_LEVEL, TINY_MODELS
from helpers import with_samples

import mmcdet
from mmcdet.checkpoints.checkpoint import Checkpoint
from mmcdet.cli import main
from mmcdet.data.builtin.catalog import resolve_spec
from mmcdet.data.builtin.scenes import BASE, NOVEL
from mmcdet.data.samples import SampleText
from mmcdet.data.unlabelled import load_pictures
from mmcdet.engine.feed import announce
from mmcdet.inference.detector import Prediction
from mmcdet.inference.labels import choose_labels
from mmcdet.methods.base import Batch
from mmcdet.modeling.detectors.owl_examples import vectors_of_examples

FROZEN_CLIP = "quick/coco_mini_clip.yaml"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_which_detections_become_labels():
    rows = [
        ("cat", 0.9, 0),
        ("dog", 0.8, 0),  # the same object
        ("cow", 0.7, 20),  # the caption does not name it
        ("cat", 0.3, 40),
        ("dog", 0.1, 60),  # the caption vouches for one
        ("dog", 0.09, 80),
        ("emu", 0.01, 100),  # named, but not to be seen
    ]
    names, scores, lefts = zip(*rows, strict=True)
    boxes = np.array([[left, 0, left + 10, 10] for left in lefts], np.float32)
    found = Prediction(boxes, np.array(scores), list(names), None, (10, 110), None)
    named = ["cat", "dog", "emu"]
    labels = choose_labels(found, dict.fromkeys(names, 0.5), named, named)
    assert [(box["name"], box["score"], box["crowd"]) for box in labels] == [
        ("cat", 0.9, False),
        ("dog", 0.1, False),
        ("cow", 0.7, True),
        ("cat", 0.3, True),
    ]
    assert [box.get("certainty") for box in labels] == [0.988, 0.5, None, 0.155]


def test_a_class_that_nobody_looked_for_is_no_negative():
    texts = [SampleText(0), SampleText(1, asked=("moon",)), SampleText(2, ("star",), asked=())]
    assert Batch(0, texts[:1], None).looked_for(["cross", "moon"]) is None
    looked_for = Batch(0, texts, None, truly_boxed={"cross"}).looked_for(["cross", "moon", "star"])
    assert looked_for.tolist() == [[True, False, False], [False, True, False], [False, False, True]]


@pytest.mark.parametrize("name", EVERY_DETECTOR)
def test_nothing_in_a_doubtful_box_is_a_negative(name, tiny_trainer, algorithms):
    trainer = tiny_trainer(name, SOLVER__SOURCES=["boxes"])
    trainer.method.eval()
    (share,) = trainer.steps[0]

    def losses(share, **changes):
        values = trainer.compute_gradients(announce([with_samples(share, **changes)])).read()
        return {key: value for key, value in values.items() if key.startswith("loss_")}

    nothing, all_over = np.zeros((0, 4), np.float32), np.float32([[-1e6, -1e6, 1e6, 1e6]])
    plain, spared = losses(share), losses(share, doubtful=all_over)
    assert losses(share, doubtful=nothing) == plain
    assert 0 < sum(spared.values()) < sum(plain.values())  # the positives still count
    empty = with_samples(
        share, boxes=torch.zeros(0, 4), polygons=(), text=lambda s: SampleText(s.text.seed)
    )
    assert sum(losses(empty).values()) > 0
    assert sum(losses(empty, doubtful=all_over).values()) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", [name for name in TINY_MODELS if "aligndet" not in name])
def test_a_soft_label_counts_as_far_as_it_is_certain(name, tiny_trainer, algorithms):
    trainer = tiny_trainer(name, SOLVER__SOURCES=["boxes"])
    detector, canvas = trainer.method.eval().detector, trainer.steps[0][0].canvases[0]
    targets = detector.targets(canvas, [[0] * len(sample.boxes) for sample in canvas])

    @torch.no_grad()
    def sums(certainty):
        certainties = None if certainty is None else torch.full(targets.labels.shape, certainty)
        own = dataclasses.replace(targets, certainties=certainties)
        found = detector.box_sums(detector.images(canvas), own, detector.class_vectors)
        return {key: value.item() for key, value in found.items()}

    plain, sure, half, faint = map(sums, (None, 1.0, 0.5, 1e-9))
    assert sure == pytest.approx(plain, rel=1e-4)
    assert half == pytest.approx({key: (sure[key] + faint[key]) / 2 for key in sure}, rel=1e-3)
    for key in plain:
        if key.startswith(("box_reg", "rpn_loc", "centernet_loc", "centernet_agn_pos", "iou")):
            assert faint[key] == pytest.approx(0, abs=1e-5)
    assert all(faint[key] != plain[key] for key in plain.keys() & {"cls", "rpn_cls", "peaks"})


def test_doubtful_boxes_of_trained_classes_are_soft_labels(tiny_trainer, scene_folder, tmp_path):
    content = read(scene_folder / "annotations/instances_val.json")
    image, (trained, other, *_) = content["images"][0], content["categories"]
    rows = [(trained, 0, 0.8), (trained, 1, 0.2), (trained, 0, None), (trained, 1, None)]
    boxes = [
        {"id": n, "image_id": image["id"], "category_id": category["id"], "iscrowd": crowd}
        | {"bbox": [10 * n, 0, 9, 9]}
        | ({"certainty": certainty} if certainty else {})
        for n, (category, crowd, certainty) in enumerate([*rows, (other, 1, 0.3)], start=1)
    ]

    def sample(name=DINOV2, soft=True):
        labels = content | {"info": {"labellers": []}, "images": [image], "annotations": boxes}
        path = tmp_path / f"{boxes[0]['certainty']}.json"
        path.write_text(json.dumps(labels))
        data = [{"boxes": str(path), "images": str(scene_folder / "val")}]
        changes = {"DATASETS__TRAIN": data, "SOLVER__SOURCES": ["boxes"], "LABELLING__SOFT": soft}
        return tiny_trainer(name, **changes).steps[0][0].samples[0]

    soft, hard = sample(), sample(soft=False)
    assert soft.certainties.tolist() == pytest.approx([0.8, 0.2, 1]) and len(soft.doubtful) == 2
    assert hard.certainties is None and (len(hard.boxes), len(hard.doubtful)) == (2, 3)
    with pytest.raises(mmcdet.UserError, match="Only TextRCNN"):
        sample(OWL)
    boxes[0]["certainty"] = 80
    with pytest.raises(mmcdet.UserError, match="annotation 1 has the certainty 80"):
        sample()


@pytest.fixture(scope="module")
def self_training(tiny_config_file, tiny_settings):
    return tiny_config_file(
        STAGES=["boxes", "stage1"],
        STAGE__stage1__DATASETS__UNLABELLED=tiny_settings["DATASETS.CAPTIONS"],
        LABELLING__THRESHOLD=1e-30,  # a toy is sure of nothing
    )


@pytest.fixture(scope="module")
def run(self_training, tmp_path_factory):
    return mmcdet.train(self_training, output=tmp_path_factory.mktemp("run"))


def test_a_stage_trains_on_what_the_one_before_labels(run, scene_folder):
    labels = read(run.folder / "stage1/labels-1.json")
    (labeller,) = labels["info"]["labellers"]
    assert labels["info"]["description"] == "model-labelled"
    assert labeller["weights"].endswith("boxes/last.pth") and set(labeller["boxes_of"]) <= set(BASE)
    names = {category["id"]: category["name"] for category in labels["categories"]}
    captions = read(scene_folder / "annotations/captions_captions.json")["annotations"]
    sure = [box for box in labels["annotations"] if not box["iscrowd"]]
    novel = [box for box in sure if names[box["category_id"]] in NOVEL]
    assert novel and all(0 < box["score"] <= 1 for box in sure)
    for box in novel:
        assert names[box["category_id"]] in captions[box["image_id"] - 1]["caption"]

    protocol = run.results["demo_val"]["protocol"]
    assert protocol["labellers"] == [labeller]
    taught = {names[box["category_id"]] for box in novel}
    assert set(protocol["novel_classes_with_model_labels"]) == taught
    assert protocol["novel_classes_with_training_boxes"] == []
    assert protocol["novel_classes_with_labellers_boxes"] == []
    assert taught <= set(mmcdet.Detector.load(run.weights).classes)


def test_a_resumed_stage_keeps_its_labels_and_ends_alike(run, self_training, tmp_path, monkeypatch):
    class Stop(Exception):
        pass

    def stop(trainer, step, take=mmcdet.engine.trainer.Trainer.take_step):
        if trainer.cfg.STAGES == ["stage1"] and trainer.step == 3:
            raise Stop
        return take(trainer, step)

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr("mmcdet.engine.trainer.Trainer.take_step", stop)
        mmcdet.train(self_training, output=tmp_path)
    monkeypatch.setattr("mmcdet.workflows.experiment.label_stage", None)
    resumed = mmcdet.train(self_training, output=tmp_path, resume=True)
    whole, parts = (torch.load(own.weights)["model"] for own in (run, resumed))
    assert all(torch.equal(whole[key], parts[key]) for key in whole)


def test_corrected_labels_are_never_replaced(run, self_training, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    path = folder / "stage1/labels-1.json"
    data = [{"boxes": str(path), "images": str(tmp_path)}]
    with pytest.raises(mmcdet.UserError, match="would remove"):
        changes = {"DATASETS.TRAIN": data, "STAGES": ["boxes"]}
        mmcdet.train(self_training, output=folder, overwrite=True, overrides=changes)
    corrected = read(path)
    del corrected["annotations"][0]
    path.write_text(json.dumps(corrected))
    with pytest.raises(mmcdet.UserError, match="never replaced"):
        mmcdet.train(self_training, output=folder, overwrite=True)
    mmcdet.train(self_training, output=folder, resume=True)
    assert read(path) == corrected


def test_a_box_file_with_no_box_lists_pictures_to_label(scene_folder, tmp_path):
    content = read(scene_folder / "annotations/instances_val.json") | {"annotations": []}
    (tmp_path / "empty.json").write_text(json.dumps(content))
    spec = resolve_spec({"boxes": tmp_path / "empty.json", "images": scene_folder / "val"})
    assert len(load_pictures(spec).records) == len(content["images"])


def test_owls_vectors_are_not_fitted_against_doubtful_boxes(tiny_trainer):
    trainer = tiny_trainer(OWL, SOLVER__SOURCES=["boxes"])
    detector, (share,) = trainer.method.detector, trainer.steps[0]

    def highest_logits(doubtful):
        asked = tuple(detector.class_names)
        changes = {"doubtful": doubtful, "text": lambda s: dataclasses.replace(s.text, asked=asked)}
        canvases = with_samples(share, **changes).canvases
        vectors = vectors_of_examples(detector, canvases, asked, detector.class_vectors, True)
        return detector.patches(detector.images(canvases[0])).logits(vectors).mean()

    assert highest_logits(np.float32([[-1e6, -1e6, 1e6, 1e6]])) > highest_logits(np.zeros((0, 4)))


def test_two_ranks_make_the_labels_that_one_does(run, self_training, tmp_path):
    script = tmp_path / "two.py"
    script.write_text(
        "import mmcdet.cli, mmcdet.workflows.labelling as labelling\n"
        "labelling.PICTURES_PER_PART = 4\n"
        "if __name__ == '__main__':\n    mmcdet.cli.main()\n"
    )
    settings = ["LABELLING.WEIGHTS", run.folder / "boxes/last.pth", "SOLVER.MAX_ITER", "1"]
    options = ["--config-file", self_training, "--output", tmp_path / "run", "--num-gpus", "2"]
    subprocess.run([sys.executable, script, "train", *options, *settings], check=True)
    one, two = (read(own / "stage1/labels-1.json") for own in (run.folder, tmp_path / "run"))
    assert one["images"] == two["images"]
    for key in ("image_id", "category_id", "score"):
        columns = ([box[key] for box in own["annotations"]] for own in (one, two))
        assert next(columns) == pytest.approx(next(columns), abs=2e-4)


def test_a_labeller_that_had_novel_boxes_is_named_as_a_leak(run, tiny_config_file, tmp_path):
    """The labels are known for a model's wherever they are used."""
    labels = read(run.folder / "stage1/labels-1.json")
    labels["info"]["labellers"][0]["boxes_of"].append("star")
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    images = mmcdet.load_config(run.folder / "config.yaml").DATASETS.CAPTIONS[0]["images"]
    data = [{"boxes": str(tmp_path / "labels.json"), "images": images}]
    config = tiny_config_file(STAGES=["boxes"], DATASETS__TRAIN=data, SOLVER__MAX_ITER=1)
    protocol = mmcdet.train(config, output=tmp_path / "run").results["demo_val"]["protocol"]
    assert protocol["novel_classes_with_labellers_boxes"] == ["star"]
    assert protocol["novel_classes_with_training_boxes"] == []


def test_owl_teaches_the_small_detector_from_a_folder(
    scene_folder, tiny_clip, default_owl, tmp_path
):
    shutil.copytree(scene_folder / "boxes", tmp_path / "photos")
    shutil.copy(scene_folder / "val/0001.png", tmp_path / "photos/a test picture.png")
    (tmp_path / "photos/broken.jpg").write_bytes(b"no picture")
    small = TINY_MODELS[DINOV2] | {"TEXT.MODEL": tiny_clip, "MODEL.TIMM.PRETRAINED": False}
    small |= {"SOLVER.MAX_ITER": 2, "INPUT.MAX_SIZE_TRAIN": 64, "INPUT.MAX_SIZE_TEST": 64}
    small |= TINY_FINER_LEVEL
    words = [str(word) for pair in small.items() for word in pair]
    val = ["--val-boxes", f"{scene_folder}/annotations/instances_val.json"]
    val += ["--val-images", f"{scene_folder}/val", "LABELLING.THRESHOLD", "0.001"]
    val += ["--novel", "star"]
    main(["train", "--images", "photos", "--classes", "Star,ring", "--output", "run", *val, *words])
    labels = read(tmp_path / "run/boxes/labels-1.json")
    assert [category["name"] for category in labels["categories"]] == ["Star", "ring"]
    assert len(labels["images"]) == 15 and "a test picture.png" not in json.dumps(labels)
    detector = mmcdet.Detector.load(tmp_path / "run/model_final.pth")
    assert type(detector.model).__name__ == "TextRCNN" and set(detector.classes) <= {"Star", "ring"}
    protocol = read(tmp_path / "run/results.json")["val"]["protocol"]
    assert "owlvit" in protocol["pretrained_detector"] and "caveat" in protocol
    assert protocol["novel_classes_with_training_boxes"] == []
    assert protocol["novel_classes_with_labellers_boxes"] is None
    assert Checkpoint.read(tmp_path / "run/model_final.pth").config.LABELLING.SOFT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labeller": "google/owlvit-base-patch32"}, "Say what to label"),
        ({"classes": "star", "labeller": "gone.pth"}, "gone.pth"),
        ({"classes": "star", "boxes": "boxes.json"}, "none to label"),
    ],
)
def test_a_labelling_that_cannot_work_is_refused(options, message, scene_folder, tmp_path):
    with pytest.raises(mmcdet.UserError, match=message):
        mmcdet.train(images=scene_folder / "boxes", output=tmp_path, **options)
