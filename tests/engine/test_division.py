"""Ranks and micro-batches only divide a step."""

import dataclasses
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from rank_gradients import first_gradients
from torch.testing import assert_close

from mmcdet.data.steps import Steps
from mmcdet.engine.feed import announce
from mmcdet.methods.base import Batch

C4 = "mmcdet/ovcoco_r50_c4.yaml"
UNCLIPPED = {"SOLVER__MIXING": "together", "SOLVER__CLIP_GRADIENTS__ENABLED": False}
ATSS = "aligndet/swin_t.yaml"
EXACT = {"MMCDET__TEACHER__DROPOUT": 0, "MMCDET__DISTILL__NOISE_REMOVAL": False}
CASES = {
    "c4": (C4, EXACT | {"MMCDET__IMAGE_LOSS__MAX_CONCEPTS": 9}),
    "c4 with noise removal": (
        C4,
        {"MMCDET__TEACHER__DROPOUT": 0, "SOLVER__CAPTIONS_PER_BATCH": 20},
    ),
    "centernet2": ("mmcdet/ovlvis_centernet2.yaml", EXACT | UNCLIPPED),
    "atss": (ATSS, UNCLIPPED),
    "atss with a spare rank": (
        ATSS,
        UNCLIPPED
        | {
            "SOLVER__IMS_PER_BATCH": 1,
            "ALIGNDET__PROPOSALS__SCORE": "similarity",
            "ALIGNDET__MATCHING": "one_to_one",
        },
    ),
    "c4 with a spare rank": (C4, EXACT | {"SOLVER__IMS_PER_BATCH": 1}),
    "c4 with group norms": (
        C4,
        EXACT
        | {
            "MODEL__BACKBONE__NAME": "build_fused_timm_backbone",
            "MODEL__TIMM__NAME": "test_resnet",
            "MODEL__TIMM__OUT_FEATURES": ["res3", "res4"],
            "MODEL__FUSION__CHANNELS": 32,
            "MODEL__RPN__IN_FEATURES": ["fused"],
            "MODEL__ROI_HEADS__IN_FEATURES": ["fused", "res4"],
            "MODEL__ROI_BOX_HEAD__NAME": "LightHead",
            "MODEL__ROI_BOX_HEAD__POOLER_RESOLUTION": 2,
        },
    ),
}


@pytest.fixture(scope="module")
def configs(tiny_config_file):
    # At a scale of 50 a random model's gradients reach 80, where float32's own steps are 1e-5 wide.
    # Bottlenecks of two channels also magnify rounding, to 3e-5; at eight it is 1e-6.
    return {
        case: tiny_config_file(
            name, MODEL__CLASSIFIER__SCALE=5, MODEL__RESNETS__WIDTH_PER_GROUP=8, **changes
        )
        for case, (name, changes) in CASES.items()
    }


@pytest.fixture(scope="module")
def two_ranks(configs):
    script = Path(__file__).parents[1] / "rank_gradients.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *loopback, script, *configs.values()], check=True, timeout=300)
    return {case: [torch.load(f"{path}.rank{n}") for n in (0, 1)] for case, path in configs.items()}


def assert_same_step(divided, whole):
    assert divided[0] == pytest.approx(whole[0], rel=1e-5)
    assert all(value > 0 for name, value in whole[0].items() if name.startswith("loss_"))
    assert_close(divided[1], whole[1], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_one_ranks_gradients(case, configs, two_ranks):
    assert_same_step(two_ranks[case][0], first_gradients(configs[case]))
    assert_close(two_ranks[case][0][1], two_ranks[case][1][1], atol=0, rtol=0)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("size", [1, 2])
def test_micro_batches_give_the_whole_batchs_gradients(case, size, configs):
    limits = ["SOLVER.IMS_PER_MICRO_BATCH", size, "SOLVER.CAPTIONS_PER_MICRO_BATCH", size]
    assert_same_step(first_gradients(configs[case], *limits), first_gradients(configs[case]))


@pytest.mark.parametrize("case", ["c4", "atss"])
def test_the_engines_gradient_is_autograds(tiny_trainer, case, monkeypatch):
    monkeypatch.setattr("mmcdet.engine.names.NAMES_IN_MEMORY", 3)
    trainer = tiny_trainer(CASES[case][0], **CASES[case][1])
    shares, total = trainer.steps[0], 0
    for share in shares:
        objective = trainer.method.objectives[share.source]
        texts = [sample.text for sample in share.samples]
        context = objective.prepare(
            Batch(share.seed, texts, trainer.method.text_encoder.encode_names)
        )
        partial = objective.encode(*share.canvases, context)
        terms = objective.losses(partial.sums | partial.rows, context).terms
        total += sum(terms.values()) / len(shares)
    weights = [weight for weight in trainer.method.parameters() if weight.requires_grad]
    plain = torch.autograd.grad(total, weights, materialize_grads=True)
    assert trainer.compute_gradients(announce(shares)).read()["total_loss"] == pytest.approx(
        total.item()
    )
    assert_close([weight.grad for weight in weights], list(plain))


@pytest.mark.parametrize("case", ["c4", "atss"])
def test_finished_gradients_are_sent_during_the_last_backward_pass(tiny_trainer, case, monkeypatch):
    sent, sent_before_the_end = [], []

    def start_adding(values):
        sent.append((values, values.clone()))
        return mock.Mock()

    two_ranks = mock.Mock(world_size=lambda: 2, start_adding=start_adding)
    monkeypatch.setattr("mmcdet.engine.gradients.distributed", two_ranks)
    monkeypatch.setattr("mmcdet.engine.gradients.BUCKET_SIZE", 500)
    trainer = tiny_trainer(CASES[case][0], SOLVER__CAPTIONS_PER_MICRO_BATCH=3, **CASES[case][1])
    weights = [weight for weight in trainer.method.parameters() if weight.requires_grad]
    backbone = trainer.method.detector.backbone
    earliest = next(
        w for w in getattr(backbone, "bottom_up", backbone).parameters() if w.requires_grad
    )
    earliest.register_hook(lambda _: sent_before_the_end.append(len(sent)))
    trainer.compute_gradients(announce(trainer.steps[0]))
    assert not any(sent_before_the_end[:-1]) and sent_before_the_end[-1] > len(sent) / 3
    assert sum(len(values) for values, _ in sent) == sum(weight.numel() for weight in weights)
    assert all(torch.equal(final, as_sent) for final, as_sent in sent)


def test_a_replayed_micro_batch_gets_the_same_dropout(tiny_trainer):
    trainer = tiny_trainer(SOLVER__CAPTIONS_PER_MICRO_BATCH=3, MMCDET__TEACHER__DROPOUT=0.5)
    outputs = []
    teacher = trainer.method.extras["teacher"]
    teacher.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    trainer.compute_gradients(announce(trainer.steps[0])).read()
    assert len(outputs) == 4
    assert_close(outputs[:2], outputs[2:])


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_ranks_share_out_the_same_samples(tiny_trainer, world_size):
    whole = tiny_trainer().steps
    parts = [Steps(whole.sources, whole.seed, rank, world_size)[11] for rank in range(world_size)]
    for share, *divided in zip(whole[11], *parts, strict=True):
        samples = [sample for part in divided if not part.is_stand_in for sample in part.samples]
        assert [sample.text for sample in samples] == [sample.text for sample in share.samples]
        assert_close([s.image for s in samples], [s.image for s in share.samples])


def test_an_epoch_shows_every_image_once(tiny_trainer):
    steps = tiny_trainer().steps
    files = [sample.file for step in range(4) for sample in steps[step][1].samples]
    assert len(set(files)) == len(files) == 20


def test_alternating_sources_finish_an_epoch_together(tiny_trainer):
    boxes, captions = tiny_trainer().steps.sources
    sources = [
        dataclasses.replace(boxes, batch_size=2),
        dataclasses.replace(captions, batch_size=10),
    ]
    steps = Steps(sources, 0, alternate=True)
    shares = [share for step in range(2 * steps.per_epoch) for share in steps[step]]
    assert "".join(share.source[0] for share in shares) == "bbcbbbcbb" * 2
    files = [sample.file for share in shares[9:] for sample in share.samples]
    assert len(set(files)) == len(files) == 14 + 20
