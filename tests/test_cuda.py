"""Each detector on a GPU. These tests need no spaCy, no pretrained weights and no network."""

import json
import statistics
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from conftest import EVERY_DETECTOR
from rank_gradients import first_gradients
from torch.testing import assert_close

import mmcdet
from mmcdet.cli import main
from mmcdet.config import load_config
from mmcdet.data.builtin.scenes import SHAPES
from mmcdet.engine.feed import announce
from mmcdet.engine.progress import read_metrics
from mmcdet.text.concepts import Concept, Mention
from mmcdet.text.names import find_name

CUDA = "cuda"
ON_RANKS = """
import sys, mmcdet, torch
config, output, backend = sys.argv[1:]
if backend:
    torch.distributed.init_process_group(backend)
mmcdet.train(config, output=output, overrides={"SOLVER.AMP.ENABLED": False})
"""


@pytest.fixture(autouse=True)
def without_spacy(monkeypatch, tmp_path):
    def parse(captions):
        for caption in captions:
            found = sorted((span, name) for name in SHAPES for span in find_name(caption, name))
            yield [Mention(*span, (Concept(name, *span),)) for span, name in found]

    monkeypatch.setattr("mmcdet.data.captions.mentions.parse_captions", parse)
    monkeypatch.setenv("MMCDET_CACHE", str(tmp_path / "cache"))  # which other tests must not read


def skip_without_cuda():
    """Called once the config is made, so that a fault in that shows on any machine."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.mark.parametrize("name", EVERY_DETECTOR)
@pytest.mark.parametrize("micro_batch", [0, 2])
def test_cuda_gives_the_cpus_losses_and_gradients(name, micro_batch, tiny_config_file, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # Each device has its own random generator, so nothing may be dropped out.
    no_dropout = {"MMCDET.TEACHER.DROPOUT": 0, "MODEL.ROI_BOX_HEAD.DROPOUT": 0}
    no_dropout["MODEL.BACKBONE.CACHE_GB"] = 0  # a CPU's cache rounds the features
    config = tiny_config_file(
        name, SOLVER__AMP__ENABLED=False, SOLVER__MIXING="together", **no_dropout
    )
    skip_without_cuda()
    limits = [
        "SOLVER.IMS_PER_MICRO_BATCH",
        micro_batch,
        "SOLVER.CAPTIONS_PER_MICRO_BATCH",
        micro_batch,
    ]
    (scalars, gradients), (cpu_scalars, cpu_gradients) = (
        first_gradients(config, "MODEL.DEVICE", CUDA, *limits),
        first_gradients(config),
    )
    assert scalars == pytest.approx(cpu_scalars, rel=1e-3)
    ours, theirs = (
        torch.cat([g.flatten() for g in own.values()]) for own in (gradients, cpu_gradients)
    )
    assert_close(ours, theirs, atol=1e-3 * theirs.abs().max().item(), rtol=0)


@pytest.mark.parametrize("name", EVERY_DETECTOR)
@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_the_loss_falls_under_autocast(name, dtype, tiny_config_file, tmp_path):
    config = tiny_config_file(
        name,
        MODEL__DEVICE=CUDA,
        TEST__DTYPE=dtype,
        DATALOADER__NUM_WORKERS=2,
        SOLVER__AMP__DTYPE=dtype,
        SOLVER__OPTIMIZER="AdamW",
        SOLVER__MIXING="together",
        SOLVER__MAX_ITER=60,
        SOLVER__CHECKPOINT_PERIOD=50,
        STAGES=load_config(name).STAGES[-1:],
    )
    skip_without_cuda()
    main(["train", "--config-file", config, "--output", str(tmp_path)])
    losses = [row["total_loss"] for row in read_metrics(tmp_path)]
    assert statistics.mean(losses[-10:]) < 0.85 * statistics.mean(losses[:3])
    assert "demo_val" in json.loads((tmp_path / "results.json").read_text())
    assert not any(
        value.is_cuda for value in torch.load(tmp_path / "model_final.pth")["model"].values()
    )
    assert not list(tmp_path.rglob("*.features"))


@pytest.mark.parametrize("name", EVERY_DETECTOR)
def test_a_step_rarely_waits_for_the_device(name, tiny_trainer, tiny_config_file):
    settings = {"MODEL.DEVICE": CUDA, "SOLVER.MIXING": "together"}
    tiny_config_file(name, **settings)
    skip_without_cuda()
    trainer = tiny_trainer(name, **settings)
    step = announce([share.pin_memory() for share in trainer.steps[0]])
    trainer.take_step(step).read()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.take_step(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]
    assert len(waits) <= 12, waits


@pytest.mark.parametrize("name", EVERY_DETECTOR)
def test_cuda_predicts_what_the_cpu_does(name, tiny_trainer, scene_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = {"MODEL.BACKBONE.CACHE_GB": 0, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0}
    tiny_trainer(name, **settings).save(tmp_path / "model.pth")
    skip_without_cuda()

    def best_scores(device, dtype):
        detector = mmcdet.Detector.load(tmp_path / "model.pth", device, ["TEST.DTYPE", dtype])
        return [found.scores[0] for found in detector(scene_folder / "val", threshold=0)]

    wanted = best_scores("cpu", "float32")
    np.testing.assert_allclose(best_scores(CUDA, "float32"), wanted, rtol=1e-3)
    np.testing.assert_allclose(best_scores(CUDA, "auto"), wanted, rtol=0.15)


def test_a_compiled_step_gives_the_eager_ones_losses(tiny_config_file, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    config = tiny_config_file(SOLVER__AMP__ENABLED=False, SOLVER__SOURCES=["boxes"])
    skip_without_cuda()
    eager, compiled = (
        first_gradients(config, "MODEL.DEVICE", CUDA, "SOLVER.COMPILE", on) for on in (False, True)
    )
    assert compiled[0] == pytest.approx(eager[0], rel=1e-3)


def test_owl_is_taught_on_own_files_and_by_examples(tiny_owls, scene_specs, tmp_path):
    skip_without_cuda()
    boxes, captions, val = (scene_specs[f"demo_{name}"] for name in ("boxes", "captions", "val"))
    settings = {"MODEL.DEVICE": CUDA, "STAGES": ["captions", "vectors", "heads", "blocks"]}
    settings |= {"SOLVER.MAX_ITER": 4, "SOLVER.EMA_DECAY": 0.9, "TEST.EVAL_PERIOD": 3}
    run = mmcdet.train(
        weights=tiny_owls["owlv2"],
        boxes=boxes.boxes,
        images=boxes.images,
        captions=captions.captions,
        caption_images=captions.images,
        val_boxes=val.boxes,
        val_images=val.images,
        output=tmp_path / "run",
        overrides=settings,
    )
    assert run.results["val"]["protocol"]["images"] == 5
    picture = f"{val.images}/0001.png"
    classes = {"my part": [(picture, (10, 10, 50, 50))], "circle": None, "cat": None}
    ours, wanted = (
        mmcdet.Detector.load(tmp_path / "run/heads/last.pth", device, ["TEST.DTYPE", "float32"])(
            picture, classes, 0
        )
        for device in (CUDA, "cpu")
    )
    np.testing.assert_allclose(ours.scores[:10], wanted.scores[:10], atol=0.01)


@pytest.mark.parametrize(("ranks", "backend"), [(1, ""), (2, "gloo")])
def test_ranks_train_and_score(ranks, backend, tiny_config_file, tmp_path):
    """NCCL refuses two ranks on one card, so those talk over gloo."""
    config = tiny_config_file(
        STAGES=["boxes"], DATASETS__TEST_CAPTIONS=[], MODEL__DEVICE=f"{CUDA}:0"
    )
    skip_without_cuda()
    (tmp_path / "script.py").write_text(ON_RANKS)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)]
    arguments = [tmp_path / "script.py", config, tmp_path / "ranks", backend]
    subprocess.run([sys.executable, *torchrun, *arguments], check=True)
    mmcdet.train(config, output=tmp_path / "alone", overrides={"SOLVER.AMP.ENABLED": False})
    divided, alone = (read_metrics(tmp_path / name)[0] for name in ("ranks", "alone"))
    for key in ("total_loss", "gradient_norm"):
        assert divided[key] == pytest.approx(alone[key], rel=0.02)
