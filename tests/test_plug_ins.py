"""The plug-in that docs/extending.md shows, installed and trained as it says."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mmcdet
from mmcdet.engine.progress import read_metrics

PAGE = Path(__file__).parents[1] / "docs/extending.md"


@pytest.fixture(scope="module")
def train(tmp_path_factory, tiny_config_file):
    folder = tmp_path_factory.mktemp("plug-in")
    for name, text in re.findall(r"```\w+\n# ([\w/]+\.\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        toy = tiny_config_file(STAGES=["stage1"], SOLVER__MAX_ITER=2)
        (folder / "source" / name).write_text(text.replace("quick/demo.yaml", toy))
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, "./source"], cwd=folder, check=True)
    path = os.pathsep.join([str(folder / "site"), os.environ.get("PYTHONPATH", "")])

    def run(output, *words):
        config = ["--config-file", folder / "source/with_my_loss.yaml", "--output", output]
        command = [sys.executable, "-m", "mmcdet", "train", *config, *words]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
        return read_metrics(output)

    return run


def test_its_loss_hook_and_evaluator_take_part(train, tmp_path):
    first, last = train(tmp_path, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0")
    terms = [value for name, value in first.items() if name.startswith("loss_")]
    assert 0 < first["loss_best_region"] < 0.2 and first["total_loss"] == pytest.approx(
        sum(terms) / 2
    )
    assert first["weight_norm"] != last["weight_norm"]
    found = json.loads((tmp_path / "stage1/predictions.json").read_text())
    results = json.loads((tmp_path / "results.json").read_text())["demo_val"]
    assert results["evaluators"]["boxes_found"] == len(found) > 0
    assert mmcdet.Detector.load(tmp_path / "model_final.pth").classes  # without the plug-in


def test_its_method_trains(train, tmp_path):
    first, _ = train(tmp_path, "MODEL.METHOD", "Mine", "CAPTION_LOSSES.best_region", "0")
    assert first["loss_whole"] > 0 and "loss_caption" not in first
    assert mmcdet.Detector.load(tmp_path / "model_final.pth").classes


def test_a_loss_that_nobody_registered_is_named(tiny_trainer):
    with pytest.raises(mmcdet.UserError, match="CAPTION_LOSSES is 'best_region'"):
        tiny_trainer(CAPTION_LOSSES__best_region=0.1)
