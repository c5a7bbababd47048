"""Each detector's first losses on seeded input. A refactoring must not move them.

Weights are drawn here, by their names, so that no library's way of initialising counts.
"""

import copy
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import EVERY_DETECTOR, FPN

from mmcdet.engine import trainer as trainer_module
from mmcdet.engine.feed import announce

PINNED = Path(__file__).with_name("first_losses.json")
PLAIN = {"MMCDET.TEACHER.DROPOUT": 0, "MODEL.ROI_BOX_HEAD.DROPOUT": 0, "SOLVER.MIXING": "together"}


@torch.no_grad()
def redrawn(module):
    for name, weight in module.named_parameters():
        values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=weight.shape)
        if weight.ndim > 1:
            weight.copy_(torch.tensor(values) * 0.7 * weight[0].numel() ** -0.5)
        elif weight.numel() > 1 and weight.std() > 0:  # constants, such as a norm's, stay
            weight.copy_(torch.tensor(values) * 0.02)
    return module


@pytest.mark.parametrize("name", [*EVERY_DETECTOR, FPN])
def test_the_first_losses_are_as_pinned(name, tiny_trainer, monkeypatch, algorithms):
    build = trainer_module.build_text_encoder
    monkeypatch.setattr(
        trainer_module, "build_text_encoder", lambda *given: redrawn(copy.deepcopy(build(*given)))
    )
    trainer = tiny_trainer(name, **PLAIN, MODEL__BACKBONE__CACHE_GB=0)
    for part in trainer.method.children():
        if part is not trainer.method.text_encoder:
            redrawn(part)
    scalars = trainer.compute_gradients(announce(trainer.steps[0])).read()
    losses = {key: value for key, value in scalars.items() if key.startswith(("loss_", "gradient"))}
    assert losses == pytest.approx(json.loads(PINNED.read_text())[name], rel=5e-3, abs=1e-5), losses
