"""Scores along the way, averaged weights, augmentations and experiment trackers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from detectron2.engine import HookBase
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import mmcdet
from mmcdet.data.views.augmentations import Augmentations
from mmcdet.engine.progress import read_metrics
from mmcdet.engine.trainer import Trainer
from mmcdet.workflows import scoring

AUGMENTATIONS = [
    {"detectron2.RandomCrop": {"crop_type": "relative_range", "crop_size": [0.7, 0.7]}},
    {"torchvision.ColorJitter": {"brightness": 0.4, "hue": 0.1}},
]
ALL_THREE = {"TEST.EVAL_PERIOD": 2, "SOLVER.EMA_DECAY": 0.9, "INPUT.AUGMENTATIONS": AUGMENTATIONS}


@pytest.fixture(scope="module")
def config(tiny_config_file):
    return tiny_config_file(STAGES=["boxes"], SOLVER__MAX_ITER=6, DATASETS__TEST_CAPTIONS=[])


def weights_of(path):
    return torch.load(path)["model"]


def test_the_best_model_is_kept_beside_the_last(config, tmp_path, monkeypatch):
    evaluate, scores, seen = scoring.evaluate_with_config, iter([5.0, 30.0, 10.0]), []

    def scripted(cfg, weights, *more):
        seen.append(weights_of(weights))
        evaluation = evaluate(cfg, weights, *more)
        evaluation.results["demo_val"]["bbox"]["AP"] = next(scores)
        return evaluation

    monkeypatch.setattr(scoring, "evaluate_with_config", scripted)
    run = mmcdet.train(config, output=tmp_path, overrides={"TEST.EVAL_PERIOD": 2})
    assert_close(weights_of(tmp_path / "model_best.pth"), seen[1], rtol=0, atol=0)
    assert_close(weights_of(run.weights), seen[2], rtol=0, atol=0)
    assert run.results["demo_val"]["bbox"]["AP"] == 10
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("demo_val/AP")
    assert [(event.step, event.value) for event in events] == [(1, 5), (3, 30), (5, 10)]


def test_the_average_is_what_is_saved_and_leaves_the_training_alone(config, tmp_path):
    class Averaging(HookBase):
        def before_train(self):
            self.mean = self.weight().clone()

        def after_step(self):
            steps = self.trainer.iter + 1
            self.mean.lerp_(self.weight(), 1 - min(0.3, steps / (steps + 10)))

        def weight(self):
            return self.trainer.model.state_dict()[key]

    key, hook = "roi_heads.stages.0.classifier.linear.weight", Averaging()
    plain = mmcdet.train(config, output=tmp_path / "a", hooks=[hook])
    averaged = mmcdet.train(config, output=tmp_path / "b", overrides={"SOLVER.EMA_DECAY": 0.3})
    assert_close(weights_of(averaged.weights)[key], hook.mean, rtol=0, atol=1e-8)
    assert not weights_of(plain.weights)[key].equal(hook.mean)
    losses = [[row["total_loss"] for row in read_metrics(run.folder)] for run in (plain, averaged)]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(("broken", "call"), [("take_step", 4), ("validate", 2), ("validate", 3)])
def test_resuming_is_exact_with_all_three(config, broken, call, tmp_path, monkeypatch):
    whole = mmcdet.train(config, output=tmp_path / "whole", overrides=ALL_THREE)
    owner = Trainer if broken == "take_step" else scoring.RunScores
    original, calls = getattr(owner, broken), []

    def failing(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise MemoryError
        return original(*arguments)

    monkeypatch.setattr(owner, broken, failing)
    with pytest.raises(MemoryError):
        mmcdet.train(config, output=tmp_path / "parts", overrides=ALL_THREE)
    more = ALL_THREE | {"DATALOADER.NUM_WORKERS": 1}
    parts = mmcdet.train(config, output=tmp_path / "parts", overrides=more, resume=True)
    for name in ("model_final.pth", "model_best.pth"):
        assert_close(*(weights_of(run.folder / name) for run in (whole, parts)), rtol=0, atol=0)
    first, second = (
        [
            (r["iteration"], r.get("total_loss"), r.get("demo_val/AP"))
            for r in read_metrics(run.folder)
        ]
        for run in (whole, parts)
    )
    assert first == second and len(first) == 9


def test_two_ranks_score_along_the_way_as_one_does(config, tmp_path):
    one = mmcdet.train(config, output=tmp_path / "one", overrides=ALL_THREE)
    words = [word for key, value in ALL_THREE.items() for word in (key, json.dumps(value))]
    command = ["train", "--config-file", config, "--output", tmp_path / "two", "--num-gpus", "2"]
    subprocess.run([sys.executable, "-m", "mmcdet", *command, *words], check=True)
    assert_close(weights_of(one.weights), weights_of(tmp_path / "two/model_final.pth"))
    assert sum("demo_val/AP" in row for row in read_metrics(tmp_path / "two")) == 3


SCRIPT = """
import json, sys, mmcdet, torch
from detectron2.utils import comm

class Ranks:
    reset = process = lambda *_: None
    def evaluate(self):
        return {"ranks": comm.all_gather(comm.get_rank())}

if sys.argv[3] == "the script":
    torch.distributed.init_process_group("gloo")
run = mmcdet.train(sys.argv[1], output=sys.argv[2], overrides={"SOLVER.MAX_ITER": 1})
data = mmcdet.load_config(sys.argv[1]).DATASETS.TEST
again = mmcdet.evaluate(run.weights, data, output=run.folder / "again", evaluators=[Ranks()])
assert again["demo_val"]["bbox"] == run.results["demo_val"]["bbox"]
assert again["demo_val"]["evaluators"] == {"ranks": [0, 1]}
"""


@pytest.mark.parametrize("grouped_by", ["mmcdet", "the script"])
def test_a_script_trains_and_evaluates_on_two_ranks(config, grouped_by, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    arguments = [tmp_path / "script.py", config, tmp_path / "run", grouped_by]
    subprocess.run([sys.executable, *torchrun, *arguments], check=True)


@pytest.mark.parametrize(
    "entry",
    [
        "detectron2.RandomFlip",
        {"detectron2.RandomCrop": {"crop_type": "relative", "crop_size": [0.8, 0.8]}},
        "torchvision.RandomVerticalFlip",
        "torchvision.RandomZoomOut",
        {"torchvision.RandomAffine": {"degrees": 0, "translate": [0.1, 0.1], "scale": [0.7, 1]}},
    ],
)
@settings(max_examples=8)
@given(seed=st.integers(0, 2**62))
def test_boxes_and_outlines_move_with_their_objects(entry, seed):
    picture = Image.new("RGB", (120, 70))
    picture.paste("white", (40, 20, 70, 40))
    box = {"bbox": [40, 20, 30, 20], "mask": [[40, 20, 70, 20, 70, 40, 40, 40]]}
    augment = Augmentations.of("", [entry])
    (changed, (moved,)), again = (augment(picture, [box], seed) for _ in range(2))
    assert again == (changed, [moved]) and box["bbox"] == [40, 20, 30, 20]
    left, top, width, height = moved["bbox"]
    points = np.reshape(moved["mask"], (4, 2))
    for corners in ([left, top, left + width, top + height], [*points.min(0), *points.max(0)]):
        assert corners == pytest.approx(changed.getbbox(), abs=1.5)


def test_samples_differ_by_their_augmentations(tiny_trainer):
    plain, changed = (
        tiny_trainer(INPUT__AUGMENTATIONS=listed).steps[0] for listed in ([], AUGMENTATIONS[1:])
    )
    is_same = [
        a.canvases[0].pixels.equal(b.canvases[0].pixels)
        for a, b in zip(plain, changed, strict=True)
    ]
    assert is_same == [False, True]  # boxes, captions


@pytest.mark.parametrize(
    "entry",
    [
        "os.system",
        "torchvision.functional",
        {"torchvision.ColorJitter": {"hew": 1}},
        {"torchvision.Normalize": {"mean": [0.5], "std": [0.5]}},
    ],
)
def test_a_mistaken_augmentation_is_refused_before_training(entry, tiny_trainer):
    with pytest.raises(mmcdet.UserError, match=r"INPUT\.AUGMENTATIONS"):
        tiny_trainer(INPUT__AUGMENTATIONS=[entry])


def test_mlflow_gets_one_entry_for_all_stages(tiny_config_file, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    monkeypatch.chdir(tmp_path)
    config = tiny_config_file(STAGES=["boxes", "stage1"], SOLVER__MAX_ITER=2, TEST__EVAL_PERIOD=2)
    run = mmcdet.train(config, output="run", overrides={"SOLVER.WRITERS": ["mlflow"]})
    from mlflow import MlflowClient

    client = MlflowClient()
    (entry,) = client.search_runs([client.get_experiment_by_name("mmcdet").experiment_id])
    assert entry.info.status == "FINISHED" and entry.data.params["SOLVER.MAX_ITER"] == "2"
    for key in ("total_loss", "demo_val/AP"):
        logged = [(m.step, m.value) for m in client.get_metric_history(entry.info.run_id, key)]
        rows = [(row["iteration"], row[key]) for row in read_metrics(run.folder) if key in row]
        assert sorted(logged) == rows != []


def test_wandb_gets_the_rows_offline(config, tmp_path, monkeypatch):
    for key, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{key}", value)
    for key in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{key}", str(tmp_path / key))
    run = mmcdet.train(config, output=tmp_path / "run", overrides={"SOLVER.WRITERS": ["wandb"]})
    import wandb

    wandb.teardown()
    (file,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    assert json.loads((run.folder / "trackers.json").read_text())["wandb"] in file.name
    for row in read_metrics(run.folder):
        assert repr(row["total_loss"])[:10].encode() in file.read_bytes()
