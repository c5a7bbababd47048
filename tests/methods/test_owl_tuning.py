"""Teaching OWL with boxes, examples and captions."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close

from mmcdet import Detector, UserError
from mmcdet.cli import main
from mmcdet.config import load_config
from mmcdet.data.builtin import scenes
from mmcdet.engine.progress import read_metrics
from mmcdet.engine.trainer import Trainer
from mmcdet.inference.examples import ExamplePictures
from mmcdet.methods.owl import words as owl_words
from mmcdet.modeling.backbones.owl_trunk import OwlTrunk
from mmcdet.modeling.detectors.owl import Patches
from mmcdet.modeling.detectors.owl_examples import fit_vectors
from mmcdet.workflows.schedule import Amounts, fit_schedule

QUICK = ["TEST.DTYPE", "float32", "DATALOADER.NUM_WORKERS", 0, "SOLVER.WARMUP_ITERS", 0]
EVERY_STAGE = ["STAGES", "[captions, vectors, heads]", "TEST.KEEP_BEST", False]
EVERY_STAGE += ["STAGE.captions.SOLVER.MAX_ITER", 3, "STAGE.heads.SOLVER.MAX_ITER", 4]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    scenes.write_scenes(folder, {"boxes": 60, "grounding": 1, "captions": 20, "val": 10})
    files = folder / "annotations"
    return {
        "boxes": ["--boxes", files / "instances_boxes.json", "--images", folder / "boxes"],
        "val": ["--val-boxes", files / "instances_val.json", "--val-images", folder / "val"],
        "captions": [
            *("--captions", files / "captions_captions.json"),
            *("--caption-images", folder / "captions"),
        ],
        "picture": folder / "val/0001.png",
    }


@pytest.fixture(scope="module")
def command(tiny_owls):
    def words(folder, *more):
        start = ["train", "--weights", tiny_owls["owlv2"], "--output", folder]
        return list(map(str, [*start, *QUICK, *more]))

    return words


@pytest.fixture(scope="module")
def run(command, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    quick = ["SOLVER.BASE_LR", 0.01, "STAGE.heads.SOLVER.MAX_ITER", 150]
    main(command(folder, *data["boxes"], *data["val"], *quick))
    return folder


@pytest.fixture
def every_word_is_new(monkeypatch):
    monkeypatch.setattr(owl_words, "KNOWN_LEAD", 99)


@pytest.fixture
def trunk_passes(monkeypatch):
    """The number of pictures in each."""
    counts, forward = [], OwlTrunk.forward
    monkeypatch.setattr(
        OwlTrunk, "forward", lambda own, x: counts.append(len(x)) or forward(own, x)
    )
    return counts


def test_a_run_scores_its_start_and_keeps_its_best_stage(run):
    scores = [read(run / name / "results.json")["val"] for name in ("start-model", "heads")]
    assert scores[1]["bbox"]["AP50"] > scores[0]["bbox"]["AP50"] + 2
    assert read(run / "results.json")["val"] == scores[1]
    assert "heads (kept)" in (run / "report.html").read_text()
    assert "caveat" in scores[1]["protocol"] and scores[1]["diagnosis"]["circle"]["training_boxes"]


def test_a_checkpoint_alone_gives_the_runs_scores_in_one_pass(run, data, tmp_path, trunk_passes):
    test = ["--boxes", data["val"][1], "--images", data["val"][3], "--output", tmp_path]
    main(["eval", "--weights", str(run / "model_final.pth"), *map(str, test)])
    (result,) = read(tmp_path / "results.json").values()
    assert result["bbox"] == read(run / "results.json")["val"]["bbox"]
    assert result["protocol"]["answered_by"].keys() == {"this", "earlier"}
    assert sum(trunk_passes) == 10


def test_untaught_classes_are_found_as_before_in_the_same_pass(run, data, tiny_owls, trunk_passes):
    roomy = ["TEST.DTYPE", "float32", "TEST.DETECTIONS_PER_IMAGE", 999]
    before = Detector.load(tiny_owls["owlv2"], "cpu", roomy)(data["picture"], ["cat", "circle"], 0)
    trunk_passes.clear()
    after = Detector.load(run / "model_final.pth", "cpu", roomy)(
        data["picture"], ["cat", "circle"], 0
    )
    assert trunk_passes == [1]
    old, new = (own.class_ids == 0 for own in (before, after))
    np.testing.assert_allclose(after.scores[new], before.scores[old], atol=1e-6)
    np.testing.assert_allclose(after.boxes[new], before.boxes[old], atol=1e-3)
    assert abs(after.scores[~new][0] - before.scores[~old][0]) > 1e-3


def test_a_tuned_model_exports_with_the_one_that_it_kept(run, data, tmp_path):
    options = ["--classes", "cat,circle", "--threshold", "0", "--output", str(tmp_path / "m.onnx")]
    main(["export", "--weights", str(run / "model_final.pth"), *options])
    image = np.array(Image.open(data["picture"]).convert("RGB"))
    _, scores, ids = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"image": image})
    wanted = Detector.load(run / "model_final.pth")(image, ["cat", "circle"], 0)
    for label in (0, 1):
        best = wanted.scores[wanted.class_ids == label][0]
        assert scores[ids == label][0] == pytest.approx(best, abs=5e-3)


def test_training_that_only_harms_leaves_the_start_model(run, command, data, tmp_path):
    harm = ["STAGES", "[heads]", "SOLVER.MAX_ITER", 3, "SOLVER.BASE_LR", 5]
    words = command(tmp_path, *data["boxes"], *data["val"], *harm)
    words[2] = str(run / "model_final.pth")
    main(words)
    assert "Training did not help" in (tmp_path / "log.txt").read_text()
    ours, start = (torch.load(folder / "model_final.pth") for folder in (tmp_path, run))
    assert_close(ours["model"], start["model"])
    assert (
        read(tmp_path / "results.json")["val"]["bbox"] == read(run / "results.json")["val"]["bbox"]
    )


def test_a_few_pictures_are_all_trained_on_by_default(default_owl, data, tmp_path, capsys):
    content = read(data["boxes"][1])
    content["images"] = content["images"][:3]
    ids = {image["id"] for image in content["images"]}
    content["annotations"] = [box for box in content["annotations"] if box["image_id"] in ids]
    (tmp_path / "few.json").write_text(json.dumps(content))
    main(["train", "--boxes", "few.json", *map(str, data["boxes"][2:])])
    printed = capsys.readouterr().out
    assert "3 pictures are too few to hold any out" in printed and "3 images with boxes" in printed
    assert load_config(tmp_path / "output/run/config.yaml").STAGES == ["vectors"]
    tuned, start = Detector.load("output/run/model_final.pth"), Detector.load()
    assert_close(tuned.model.state_dict(), start.model.state_dict())
    scores = [own(data["picture"], tuned.classes[:1], 0).scores[0] for own in (tuned, start)]
    assert scores[0] != scores[1]


def test_keys_of_the_frozen_clip_recipe_are_not_ignored(default_owl, data):
    with pytest.raises(SystemExit, match=r"finetune/frozen_clip\.yaml"):
        main(["train", *map(str, data["boxes"]), "INPUT.MAX_SIZE_TRAIN", "640"])


@pytest.mark.parametrize(
    ("amounts", "device", "stages", "blocks"),
    [
        (Amounts(8, 0, 0.1, 30), "cuda", ["vectors"], 4),
        (Amounts(9, 0, 0.1, 900, is_validated=False), "cuda", ["vectors"], 4),
        (Amounts(100, 0, 0.1, 700), "cpu", ["vectors", "heads"], 4),
        (Amounts(100, 0, 0.1, 700), "cuda", ["vectors", "heads", "blocks"], 4),
        (Amounts(5000, 0, 0.1, 9000), "cuda", ["vectors", "heads", "blocks"], 12),
    ],
)
def test_as_much_is_tuned_as_the_data_and_the_device_bear(amounts, device, stages, blocks):
    settings = fit_schedule(load_config("finetune/owl.yaml"), amounts, device)
    assert settings["STAGES"] == ["captions", *stages]
    assert settings.get("STAGE.blocks.MODEL.OWL.TUNED_BLOCKS", 4) == blocks


def test_each_captioned_picture_passes_the_trunk_once(command, data, tmp_path, monkeypatch):
    monkeypatch.setenv("MMCDET_CACHE", str(tmp_path / "cache"))
    main(command(tmp_path / "run", *data["captions"], "SOLVER.MAX_ITER", 4, "MODEL.DEVICE", "cpu"))
    assert len(list(tmp_path.rglob("*.features"))) == 20
    jitter = ["INPUT.CAPTION_AUGMENTATIONS", "[torchvision.RandomPhotometricDistort]"]
    main(command(tmp_path / "jitter", *data["captions"], "SOLVER.MAX_ITER", 1, *jitter))
    assert len(list(tmp_path.rglob("*.features"))) == 20


def test_tuned_blocks_leave_other_classes_to_the_start_model(command, data, tiny_owls, tmp_path):
    blocks = ["STAGES", "[blocks]", "SOLVER.MAX_ITER", 3, "MODEL.OWL.TUNED_BLOCKS", 1]
    main(command(tmp_path, *data["boxes"], *blocks, "TEST.KEEP_BEST", False))
    content = torch.load(tmp_path / "model_final.pth")
    ours, start = content["model"], content["earlier"]["model"]
    changed = {
        key.split(".")[2] for key in ours if "layers" in key and not ours[key].equal(start[key])
    }
    assert changed == {"1"}
    before, after = (
        Detector.load(weights, "cpu", ["TEST.DTYPE", "float32"])(data["picture"], ["cat"], 0).scores
        for weights in (tiny_owls["owlv2"], tmp_path / "model_final.pth")
    )
    assert np.array_equal(before, after)


def test_captions_alone_teach_new_words_and_leave_known_ones(
    command, data, tiny_owls, tmp_path, monkeypatch
):
    start = Detector.load(tiny_owls["owlv2"], "cpu", ["TEST.DTYPE", "float32"])
    for lead, is_taught in ((99, True), (-99, False)):
        monkeypatch.setattr(owl_words, "KNOWN_LEAD", lead)
        main(command(tmp_path / str(lead), *data["captions"], "SOLVER.MAX_ITER", 30))
        tuned = Detector.load(tmp_path / f"{lead}/model_final.pth")
        for name, changes in (("star", is_taught), ("cat", False)):
            before, after = (own(data["picture"], [name], 0).scores for own in (start, tuned))
            assert (abs(before[0] - after[0]) > 1e-5) == changes


def test_captions_leave_a_class_that_boxes_taught(run, command, data, tmp_path, every_word_is_new):
    words = command(tmp_path, *data["captions"], "SOLVER.MAX_ITER", 3, "--novel", "star (shape)")
    words[2] = str(run / "model_final.pth")
    main(words)
    before, after = (Detector.load(folder / "model_final.pth") for folder in (run, tmp_path))
    for name, is_same in (("circle", True), ("star (shape)", False)):
        old, new = (own(data["picture"], [name], 0).scores[0] for own in (before, after))
        assert (old == new) == is_same


def test_only_the_words_decay_in_the_captions_stage(command, data, tiny_owls, tmp_path):
    main(command(tmp_path, *data["captions"], "SOLVER.MAX_ITER", 3, "MODEL.OWL.TUNE_HEADS", True))
    tuned, start = (
        Detector.load(weights).model.heads.box_head.state_dict()
        for weights in (tmp_path / "model_final.pth", tiny_owls["owlv2"])
    )
    assert_close(tuned, start, rtol=0, atol=0)


def test_a_run_that_never_began_leaves_no_scores_behind(command, data, tiny_owls, tmp_path):
    words = command(tmp_path, *data["boxes"], *data["val"], "STAGES", "[vectors]")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "begin", lambda _: 1 / 0)
        main(words)
    words[2] = str(tiny_owls["owlvit"])
    main(words)
    assert read(tmp_path / "start-model/results.json")["val"]["protocol"]["weights"] == words[2]


def test_a_word_from_captions_outlasts_tuned_heads(command, data, tmp_path, every_word_is_new):
    main(command(tmp_path, *data["boxes"], *data["captions"], *EVERY_STAGE))
    taught, final = (
        Detector.load(tmp_path / name)(data["picture"], ["star"], 0).scores
        for name in ("captions/last.pth", "model_final.pth")
    )
    assert np.array_equal(taught, final)
    assert "star" in torch.load(tmp_path / "captions/last.pth")["vocabulary"]["taught"]


def test_a_stopped_run_ends_with_the_same_model(
    command, data, tmp_path, monkeypatch, every_word_is_new
):
    options = [*data["boxes"], *data["captions"], *EVERY_STAGE, "SOLVER.CHECKPOINT_PERIOD", 2]
    main(command(tmp_path / "whole", *options))
    take_step, stopped = Trainer.take_step, set()

    def stop_once_a_stage(trainer, step):
        if trainer.step == 2 and trainer.cfg.STAGES[0] not in stopped:
            stopped.add(trainer.cfg.STAGES[0])
            raise MemoryError
        return take_step(trainer, step)

    monkeypatch.setattr(Trainer, "take_step", stop_once_a_stage)
    for _ in range(2):
        with pytest.raises(MemoryError):
            main(command(tmp_path / "broken", "--resume", *options))
    main(command(tmp_path / "broken", "--resume", *options))
    whole, broken = (
        torch.load(tmp_path / name / "model_final.pth") for name in ("whole", "broken")
    )
    for pick in (
        lambda content: content["model"],
        lambda content: content["vocabulary"]["vectors"],
        lambda content: content["earlier"]["vocabulary"]["references"],
    ):
        assert_close(pick(whole), pick(broken), rtol=0, atol=0)


def test_two_ranks_with_micro_batches_train_as_one_does(command, data, tmp_path):
    options = [*data["boxes"], *data["captions"], *EVERY_STAGE, "TEST.KEEP_BEST", True]
    options += ["SOLVER.LOG_PERIOD", 1, "MODEL.DEVICE", "cpu"]
    main(command(tmp_path / "one", *options))
    divided = [
        "--num-gpus",
        2,
        "SOLVER.IMS_PER_MICRO_BATCH",
        1,
        "SOLVER.CAPTIONS_PER_MICRO_BATCH",
        7,
    ]
    words = command(tmp_path / "two", *options, *divided)
    subprocess.run([sys.executable, "-m", "mmcdet", *words], check=True)
    one, two = (read_metrics(tmp_path / name) for name in ("one", "two"))
    for key in ("total_loss", "gradient_norm"):
        assert [row[key] for row in two] == pytest.approx([row[key] for row in one], rel=1e-3)


def test_mmc_dets_own_losses_run_on_owl(command, data, tmp_path):
    method = ["MODEL.METHOD", "MMCDet", "MODEL.OWL.TUNE_HEADS", True, "MMCDET.NUM_REGIONS", 8]
    method += ["MMCDET.TEACHER.LAYERS", 1, "MMCDET.TEACHER.WIDTH", 16, "STAGES", "[captions]"]
    main(command(tmp_path, *data["captions"], *method, "SOLVER.MAX_ITER", 1))
    (row,) = read_metrics(tmp_path)
    assert min(row["loss_caption"], row["loss_mlm"], row["gradient_norm"]) > 0


def made_up_patches(kinds, looks):
    """kinds (N, 16) index `looks`, whose first is the background's."""
    vectors = F.normalize(looks[kinds] + 0.05 * torch.randn(*kinds.shape, 32) + looks[0], dim=2)
    corners = torch.cartesian_prod(*[torch.arange(4.0) / 4] * 2)
    boxes = torch.cat([corners, corners + 0.25], dim=1).expand(len(kinds), -1, -1)
    ones = torch.ones(*kinds.shape, 1)
    return Patches(vectors, -0.5 * ones, 13 * ones, boxes)


@pytest.mark.parametrize("is_exhaustive", [True, False])
def test_one_example_teaches_a_meaningless_name(is_exhaustive):
    looks, named = F.normalize(torch.randn(4, 32)), F.normalize(torch.randn(4, 32))
    kinds = torch.zeros(3, 16, dtype=torch.long)
    kinds[:, 5] = torch.tensor([1, 2, 3])
    kinds[:, 9:12] = 0 if is_exhaustive else kinds[:, 5:6]  # more of them, with no box
    shown, any_object = made_up_patches(kinds, looks), F.normalize(looks[1:].sum(0, keepdim=True))
    truth, labels = shown.boxes[:, 5:6], torch.arange(3)[:, None]
    vectors = fit_vectors(shown, truth, labels, named, any_object, is_exhaustive)
    kinds = torch.randint(4, (5, 16))
    unseen = made_up_patches(kinds, looks)

    def ranks_its_own_first(vectors, label):
        logits = unseen.logits(vectors)[..., label]
        return logits[kinds == label + 1].min() > logits[kinds != label + 1].max()

    assert all(ranks_its_own_first(vectors, label) for label in range(3))
    assert not all(ranks_its_own_first(named, label) for label in range(3))
    assert vectors[3].equal(named[3])


def test_fitting_a_taught_vector_again_does_not_inflate_it():
    kinds = torch.zeros(3, 16, dtype=torch.long)
    kinds[:, :4] = 1
    shown = made_up_patches(kinds, F.normalize(torch.randn(2, 32)))
    given, any_object = (shown, shown.boxes[:, :4], kinds[:, 4:8]), shown.vectors[0, :1]
    once = again = fit_vectors(*given, any_object, any_object, True)
    for _ in range(3):
        again = fit_vectors(*given, again, any_object, True)
    assert again.norm() < 1.15 * once.norm()


def test_a_name_that_a_crop_fits_only_weakly_is_kept():
    looks = F.normalize(torch.randn(3, 32))
    kinds = torch.zeros(1, 16, dtype=torch.long)
    kinds[0, 5] = 1
    shown = made_up_patches(kinds, looks)
    any_object = shown.vectors[0, 5:6]  # a logit of 6.5
    across = F.normalize(looks[2:] - (looks[2:] @ any_object.T) * any_object)
    named = 0.47 * any_object + (1 - 0.47**2) ** 0.5 * across  # a logit of -0.4
    given = shown, shown.boxes[:, 5:6], torch.tensor([[0]]), named, any_object, False
    of_picture, of_crop = (fit_vectors(*given, None, torch.tensor([own])) for own in (False, True))
    assert of_picture @ across.T < 0.35 and of_crop @ across.T > 0.65


@pytest.mark.parametrize("size", [(30, 90), (1, 1), (9000, 2)])
def test_a_crop_keeps_its_shape_in_a_square_of_its_own_colours(size):
    examples = ExamplePictures.of({"part": [(Image.new("RGB", size, "teal"), None)]})
    (key,) = examples.pictures
    square = examples.shown(key)
    left, top, width, height = examples.records[key]["objects"][0]["bbox"]
    assert examples.crops == {key} and square.getcolors() == [(768 * 768, (0, 128, 128))]
    assert [width, height] == pytest.approx([256 * side / max(size) for side in size], abs=1)
    assert [left + width / 2, top + height / 2] == pytest.approx([384, 384], abs=1)


def test_examples_stand_beside_names_and_are_fitted_once(data, tiny_owls, trunk_passes):
    detector = Detector.load(tiny_owls["owlvit"], "cpu", ["TEST.DETECTIONS_PER_IMAGE", 999])
    picture = Image.open(data["picture"])
    boxes = [(picture, (10, 10, 40, 40)), (data["picture"], [60, 60, 90, 100])]
    for _ in range(2):
        found = detector(picture, {"my part": boxes, "cat": None}, 0)
    assert trunk_passes == [1, 1, 1]
    plain = detector(picture, ["my part", "cat"], 0)
    ours, theirs = ([own.scores[own.class_ids == n] for n in (0, 1)] for own in (found, plain))
    assert ours[0][0] != theirs[0][0] and np.allclose(ours[1], theirs[1], atol=1e-6)
    for examples, message in (
        ([(picture, (200, 0, 300, 9))], "nothing of its 128x128 picture"),
        ([(picture, (1, 2, 3))], "must be a list of"),
        (picture, "must be a list of"),
    ):
        with pytest.raises(UserError, match=message):
            detector(picture, {"my part": examples})


def test_predict_takes_examples_as_boxes_or_as_crops(default_owl, data, tmp_path):
    (tmp_path / "crops/my part").mkdir(parents=True)
    Image.open(data["picture"]).crop((5, 5, 40, 50)).save("crops/my part/a.png")
    boxes = ["--examples", data["boxes"][1], "--example-images", data["boxes"][3]]
    for folder, examples, name in (
        ("a", ["--examples", "crops"], "my part"),
        ("b", boxes, "circle"),
    ):
        words = [data["picture"], "--classes", "cat", "--threshold", 0, "--output", folder]
        main(["predict", *map(str, words + examples), "--set", "TEST.DETECTIONS_PER_IMAGE", "999"])
        names = {row["category_name"] for row in read(tmp_path / folder / "predictions.json")}
        assert {"cat", name} <= names
    Image.open(data["picture"]).save("crops/stray.png")
    with pytest.raises(SystemExit, match=r"stray\.png has no class"):
        main(["predict", str(data["picture"]), "--examples", "crops"])
