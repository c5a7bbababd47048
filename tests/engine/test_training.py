"""Whole runs through the command line, on a toy model."""

import copy
import dataclasses
import json
import math
import pickle
import shutil

import pytest
import torch
from conftest import TINY_MODELS
from helpers import with_samples
from torch.testing import assert_close

from mmcdet.checkpoints.imagenet import load_imagenet_weights, read_imagenet_weights
from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.cli import main
from mmcdet.config import load_config
from mmcdet.engine.feed import announce
from mmcdet.engine.gradients import Gradients
from mmcdet.engine.progress import read_metrics
from mmcdet.engine.scalars import Diverged
from mmcdet.engine.trainer import Trainer
from mmcdet.modeling.detector import build_detector
from mmcdet.utils.errors import UserError


def train(config, folder, *arguments):
    main(["train", "--config-file", config, "OUTPUT_DIR", str(folder), *map(str, arguments)])


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def config(tiny_config_file):
    return tiny_config_file()


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(config, folder)
    return folder


def test_a_run_writes_its_folder(run):
    names = {path.name for path in run.iterdir()}
    assert {"config.yaml", "log.txt", "model_final.pth", "report.html"} <= names
    assert any(name.startswith("events.out.tfevents") for name in names)
    metrics = read_metrics(run)
    assert [row["iteration"] for row in metrics] == list(range(12))
    assert ["loss_mlm" in row for row in metrics] == [False] * 4 + [True] * 8
    assert ["loss_distill" in row for row in metrics] == [False] * 8 + [True] * 4
    results = read(run / "results.json")
    assert {"AP", "AP50", "AP50-novel", "AP50-base"} <= results["demo_val"]["bbox"].keys()
    assert results["demo_val"]["protocol"]["novel_classes_with_training_boxes"] == []
    assert results["demo_val_captions"]["protocol"]["concepts"] > 0


def test_the_final_model_is_the_student_alone(run):
    final = torch.load(run / "model_final.pth", weights_only=True)
    assert "training" not in final
    assert {key.split(".")[0] for key in final["model"]} == {
        "backbone",
        "proposal_generator",
        "roi_heads",
    }
    last = torch.load(run / "stage2/last.pth", weights_only=True)
    assert_close(final["model"], last["model"])
    assert last["training"]["extras"]["teacher"]


def test_stage_2_starts_from_stage_1s_teacher(config, run, tmp_path):
    start = run / "stage1/last.pth"
    train(config, tmp_path, "STAGES", "[stage2]", "SOLVER.MAX_ITER", 0, "MODEL.WEIGHTS", start)
    before, after = torch.load(start), torch.load(tmp_path / "stage2/last.pth")
    assert_close(after["training"]["extras"], before["training"]["extras"])


def test_a_random_teacher_is_never_distilled(config, run, tmp_path):
    for name, start, distils in (("a", "model_final.pth", False), ("b", "stage2/last.pth", True)):
        onward = ["STAGES", "[boxes, stage2]", "MODEL.WEIGHTS", run / start, "SOLVER.MAX_ITER", 1]
        train(config, tmp_path / name, *onward)
        train(config, tmp_path / name, "--resume", *onward, "STAGE.stage2.SOLVER.MAX_ITER", 2)
        rows = read_metrics(tmp_path / name)[1:]
        assert [("loss_mlm" in row, "loss_distill" in row) for row in rows] == [(True, distils)] * 2


def test_a_checkpoint_alone_gives_the_runs_scores(run, scene_specs, tmp_path, monkeypatch):
    shutil.copy(run / "model_final.pth", tmp_path)
    monkeypatch.chdir(tmp_path)
    spec = scene_specs["demo_val"]
    data = ["--boxes", spec.boxes, "--images", spec.images, "--novel", ", ".join(spec.novel)]
    main(["eval", "--weights", "model_final.pth", *data, "MODEL.DEVICE", "cpu"])
    first = tmp_path / "output/eval-1"
    assert read(first / "predictions.json") == read(run / "stage2/predictions.json")
    main(["eval", "--predictions", str(first / "predictions.json"), *data])
    for folder in (first, tmp_path / "output/eval-2"):
        scores = read(folder / "results.json")["instances_val"]["bbox"]
        assert scores == read(run / "results.json")["demo_val"]["bbox"]


def test_eval_only_leaves_the_run_as_it_is(config, run):
    report = (run / "report.html").read_bytes()
    train(config, run, "--eval-only")
    again, first = (read(folder / "results.json")["demo_val"] for folder in (run / "eval", run))
    assert again["bbox"] == first["bbox"]
    train(config, run, "--eval-only", "MODEL.WEIGHTS", run / "boxes/last.pth")
    assert read(run / "eval/results.json") == read(run / "boxes/results.json")
    assert (run / "report.html").read_bytes() == report


@pytest.mark.parametrize("fatal_call", [4, 5, 8])
def test_a_resumed_run_ends_with_the_same_weights(config, run, tmp_path, monkeypatch, fatal_call):
    calls, take_step = [], Trainer.take_step

    def failing_step(self, shares):
        calls.append(None)
        if len(calls) == fatal_call:
            raise MemoryError
        return take_step(self, shares)

    monkeypatch.setattr(Trainer, "take_step", failing_step)
    with pytest.raises(MemoryError):
        train(config, tmp_path)
    train(config, tmp_path, "--resume")
    resumed, unbroken = (torch.load(folder / "model_final.pth") for folder in (tmp_path, run))
    assert_close(resumed["model"], unbroken["model"], atol=0, rtol=0)
    losses = [[row["total_loss"] for row in read_metrics(folder)] for folder in (tmp_path, run)]
    assert losses[0] == losses[1]


def test_a_finished_run_keeps_its_model_if_scoring_it_again_fails(
    config, run, tmp_path, monkeypatch
):
    def fail(*_):
        raise MemoryError

    folder = shutil.copytree(run, tmp_path / "run")
    final = folder / "model_final.pth"
    torch.save(torch.load(final) | {"threshold": 0.25}, final)
    monkeypatch.setattr("mmcdet.workflows.scoring.evaluate_with_config", fail)
    with pytest.raises(MemoryError):
        train(config, folder, "--resume")
    assert torch.load(final)["threshold"] == 0.25


def test_a_run_is_replaced_only_when_asked(config, run, tmp_path, capsys):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "stage1/notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="already holds a run"):
        train(config, folder)
    with pytest.raises(SystemExit, match="boxes has steps left"):
        train(config, folder, "--resume", "SOLVER.MAX_ITER", 5)
    assert "SOLVER.MAX_ITER: 4 -> 5" in capsys.readouterr().out
    assert (folder / "config.yaml").read_text() == (run / "config.yaml").read_text()
    for arguments, message in [
        (["--resume", "STAGES", "[stage2]"], "cannot go on from them"),
        (["--overwrite", "MODEL.WEIGHTS", folder / "model_final.pth"], "starts from"),
        (["--overwrite", "CONCEPTS.MIN_COUNT", 999], "No noun occurs"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(config, folder, *arguments)
        assert (folder / "model_final.pth").exists()
    train(config, folder, "--overwrite", "STAGES", "[boxes]")
    assert len(read_metrics(folder)) == 4
    assert [path.name for path in folder.glob("stage*/*")] == ["notes.txt"]


def test_a_users_own_config_in_the_folder_is_safe(config, tmp_path):
    own = shutil.copy(config, tmp_path / "config.yaml")
    with pytest.raises(SystemExit, match=r"config\.yaml is not as `mmcdet train` wrote it"):
        train(str(own), tmp_path, "--resume")


def test_a_batch_with_no_boxes_and_no_concepts_trains(tiny_trainer):
    trainer = tiny_trainer()
    shares = [
        with_samples(
            share,
            boxes=torch.zeros(0, 4),
            polygons=(),
            text=lambda sample: dataclasses.replace(sample.text, box_names=(), mentions=()),
        )
        for share in trainer.steps[0]
    ]
    scalars = trainer.take_step(announce(shares)).read()
    assert all(map(math.isfinite, scalars.values()))
    assert scalars["loss_mlm"] == scalars["loss_distill"] == scalars["loss_box_reg"] == 0
    assert scalars["loss_cls"] > 0
    assert all(weight.isfinite().all() for weight in trainer.method.parameters())


def test_a_first_step_that_float16_skips_leaves_no_momentum(tiny_trainer):
    trainer = tiny_trainer(SOLVER__WEIGHT_DECAY=0)
    solver, before = trainer.solver, copy.deepcopy(trainer.method.detector.state_dict())
    solver.scaler = torch.GradScaler("cpu")
    for step, gradient in enumerate([math.inf, 0.0]):
        solver.scaler.scale(torch.ones(()))
        solver.gradients.values.fill_(gradient)
        solver.finish_gradients(torch.ones(()))
        solver.update(step)
    assert_close(trainer.method.detector.state_dict(), before, atol=0, rtol=0)


def test_a_canvas_leaves_a_worker_as_one_tensor(tiny_trainer):
    share = tiny_trainer().steps[0][0]
    assert pickle.dumps(share).count(b"protocol_version") == 1  # which each storage writes
    for sent, received in zip(
        share.samples, pickle.loads(pickle.dumps(share)).samples, strict=True
    ):
        assert_close((received.image, received.boxes), (sent.image, sent.boxes))
        assert received.text == sent.text


def test_a_non_finite_loss_is_named(tiny_trainer):
    trainer = tiny_trainer()
    trainer.method.extras["teacher"].head[0].bias.data[0] = math.nan
    shares = trainer.steps[0]
    with pytest.raises(Diverged, match="Step 1 of stage2: loss_mlm is nan") as caught:
        trainer.take_step(announce(shares)).read()
    assert shares[1].samples[0].file in str(caught.value)


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_a_non_finite_step_harms_no_weight_before_it_is_read(tiny_trainer, optimizer):
    trainer = tiny_trainer(SOLVER__OPTIMIZER=optimizer, SOLVER__WARMUP_ITERS=0)
    first = copy.deepcopy(trainer.method.state_dict())
    trainer.take_step(announce(trainer.steps[0]))
    before = copy.deepcopy((trainer.method.state_dict(), trainer.solver.state_dict()["moments"]))
    assert not all(map(torch.equal, first.values(), before[0].values()))
    head = trainer.method.extras["teacher"].head
    with head.register_forward_hook(lambda *call: call[2] * math.nan):
        spoilt = trainer.take_step(announce(trainer.steps[1]))
    trainer.take_step(announce(trainer.steps[2]))
    after = trainer.method.state_dict(), trainer.solver.state_dict()["moments"]
    assert_close(after, before, atol=0, rtol=0)
    with pytest.raises(Diverged, match="Step 2 of stage2"):
        spoilt.read()


def test_a_run_that_diverges_between_logs_keeps_its_last_checkpoint(config, tmp_path, monkeypatch):
    take_step = Trainer.take_step

    def spoilt_step(self, step):
        self.method.detector.class_vectors *= math.nan if self.step == 2 else 1
        return take_step(self, step)

    monkeypatch.setattr(Trainer, "take_step", spoilt_step)
    with pytest.raises(SystemExit, match=r"(?s)Step 3 of boxes: loss_cls is nan.*\.png"):
        train(config, tmp_path, "SOLVER.LOG_PERIOD", 100)
    assert torch.load(tmp_path / "boxes/last.pth")["training"]["step"] == 2


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_bad_checkpoints_are_refused(config, run, tiny_clip, tmp_path):
    whole = (run / "model_final.pth").read_bytes()
    for length in (0, 10, len(whole) // 2, len(whole) - 5):
        (tmp_path / "cut.pth").write_bytes(whole[:length])
        with pytest.raises(UserError, match="cut off"):
            TrainedModel(tmp_path / "cut.pth")
    torch.save({"model": RunsCode(tmp_path / "ran")}, tmp_path / "code.pth")
    (tmp_path / "code.pkl").write_bytes(pickle.dumps({"model": RunsCode(tmp_path / "ran")}))
    start = ["MODEL.WEIGHTS", run / "model_final.pth"]
    for arguments, message in [
        (["MODEL.WEIGHTS", tmp_path / "code.pth"], "holds code"),
        (["MODEL.WEIGHTS", tmp_path / "code.pkl"], "would run"),
        ([*start, "MODEL.RESNETS.DEPTH", 50], "another architecture"),
        ([*start, "TEXT.STATES", "static"], "another text encoder"),
        ([*start, "TEXT.ENCODER", "clip", "TEXT.MODEL", tiny_clip], "another text encoder"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(config, tmp_path / "run", *arguments)
    assert not (tmp_path / "ran").exists()


def test_imagenet_weights_with_caffe2_names_load(config, tmp_path):
    """The layout of the MSRA R-50.pkl that the paper starts from."""
    detector = build_detector(load_config(config), 24)
    branches = {"shortcut": "1", "conv1": "2a", "conv2": "2b", "conv3": "2c"}
    blobs, expected = {"fc1000_w": torch.zeros(3).numpy()}, {}
    for key, value in detector.state_dict().items():
        parts = key.removeprefix("backbone.").removeprefix("roi_heads.stages.0.head.").split(".")
        if parts[0] in ("proposal_generator", "roi_heads") or "running" in key:
            continue
        suffix = "w" if "norm" not in parts else "bn_s" if parts[-1] == "weight" else "bn_b"
        if parts[0] == "stem":
            name = "conv1_w" if suffix == "w" else f"res_conv1_{suffix}"
        else:
            name = f"{parts[0]}_{parts[1]}_branch{branches[parts[2]]}_{suffix}"
        expected[key] = torch.randn_like(value)
        blobs[name] = expected[key].numpy()
    (tmp_path / "R.pkl").write_bytes(pickle.dumps(blobs, protocol=2))
    load_imagenet_weights(detector, *read_imagenet_weights(str(tmp_path / "R.pkl")))
    assert_close({key: detector.state_dict()[key] for key in expected}, expected)

    del blobs["res5_1_branch2b_w"]
    (tmp_path / "R.pkl").write_bytes(pickle.dumps(blobs, protocol=2))
    with pytest.raises(UserError, match=r"has no .*res5.1.conv2"):
        load_imagenet_weights(detector, *read_imagenet_weights(str(tmp_path / "R.pkl")))


@pytest.mark.parametrize("name", TINY_MODELS)
def test_a_step_under_autocast_gives_nearly_the_same_loss(
    name, algorithms, tiny_trainer, monkeypatch
):
    """Runs never use autocast on a CPU. Here it shows dtype faults where there is no GPU."""

    def first_step():
        trainer = tiny_trainer(name, SOLVER__MIXING="together", MMCDET__TEACHER__DROPOUT=0)
        return trainer.take_step(announce(trainer.steps[0])).read()

    exact = first_step()
    monkeypatch.setattr("mmcdet.engine.solver._autocast_dtype", lambda *_: torch.bfloat16)
    rough = first_step()
    assert rough["total_loss"] != exact["total_loss"]
    assert rough["total_loss"] == pytest.approx(exact["total_loss"], rel=0.1)


def test_the_norm_of_a_large_gradient_is_exact(tiny_trainer):
    solver = tiny_trainer().solver
    solver.gradients = Gradients([torch.nn.Parameter(torch.empty(30_000_000))], "cpu")
    wanted = solver.gradients.values.normal_().double().norm().item()
    assert solver.finish_gradients(torch.ones(())).item() == pytest.approx(wanted, rel=1e-4)


def test_resuming_notices_edited_labels(tiny_config_file, scene_specs, tmp_path):
    entries = {}
    for key, name in (("TRAIN", "demo_boxes"), ("TEST", "demo_val")):
        boxes = shutil.copy(scene_specs[name].boxes, tmp_path / f"{key}.json")
        spec = dataclasses.replace(scene_specs[name], boxes=str(boxes))
        entries[f"DATASETS__{key}"] = [json.loads(json.dumps(dataclasses.asdict(spec)))]
    config, folder = tiny_config_file(**entries), tmp_path / "run"
    stages = ["STAGES", "[boxes, stage1]", "SOLVER.MAX_ITER", 1]
    train(config, folder, *stages)
    train(config, folder, "--resume", *stages)
    assert "have changed" not in (folder / "log.txt").read_text()
    before = read(folder / "boxes/results.json")["demo_val"]["protocol"]["labels_digest"]

    for key in ("TRAIN", "TEST"):
        labels = read(tmp_path / f"{key}.json")
        for annotation in labels["annotations"]:
            annotation["bbox"][2] -= 1
        (tmp_path / f"{key}.json").write_text(json.dumps(labels))
    train(config, folder, "--resume", *stages, "STAGE.stage1.SOLVER.MAX_ITER", 2)
    log = (folder / "log.txt").read_text()
    assert "demo_boxes (boxes) have changed since boxes ended" in log
    assert "demo_boxes (boxes) have changed since step 1" in log
    assert read(folder / "boxes/results.json")["demo_val"]["protocol"]["labels_digest"] != before
