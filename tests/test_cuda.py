"""Each detector on a GPU: the CPU's gradients, and learning under autocast."""

import json
import statistics

import pytest
import torch
from conftest import TINY_MODELS
from rank_gradients import first_gradients
from torch.testing import assert_close

from mmcdet.cli import main
from mmcdet.config import load_config
from mmcdet.engine.progress import read_metrics


def skip_without_cuda():
    """Called once the config is made, so that a fault in that shows on any machine."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.mark.parametrize("name", TINY_MODELS)
@pytest.mark.parametrize("micro_batch", [0, 2])
def test_cuda_gives_the_cpus_losses_and_gradients(name, micro_batch, tiny_config_file, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # Each device has its own random generator, so nothing may be dropped out.
    no_dropout = {"MMCDET.TEACHER.DROPOUT": 0, "MODEL.ROI_BOX_HEAD.DROPOUT": 0}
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
        first_gradients(config, "MODEL.DEVICE", "cuda", *limits),
        first_gradients(config),
    )
    assert scalars == pytest.approx(cpu_scalars, rel=1e-3)
    ours, theirs = (
        torch.cat([g.flatten() for g in own.values()]) for own in (gradients, cpu_gradients)
    )
    assert_close(ours, theirs, atol=1e-3 * theirs.abs().max().item(), rtol=0)


@pytest.mark.parametrize("name", TINY_MODELS)
@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_the_loss_falls_under_autocast(name, dtype, tiny_config_file, tmp_path):
    config = tiny_config_file(
        name,
        MODEL__DEVICE="cuda",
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
