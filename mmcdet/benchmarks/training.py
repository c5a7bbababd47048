"""Training steps of the papers' models. Data loading is left out."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from mmcdet.benchmarks.made_up import made_up_share, made_up_trainer
from mmcdet.benchmarks.stock_c4 import stock_c4
from mmcdet.benchmarks.stock_centernet2 import stock_centernet2
from mmcdet.benchmarks.stock_layers import make_stock_atss
from mmcdet.benchmarks.stock_step import StockTrainer
from mmcdet.benchmarks.timing import arithmetic_percent, race
from mmcdet.config import load_config
from mmcdet.data.steps import Share
from mmcdet.engine.solver import Solver
from mmcdet.engine.trainer import Trainer

OVCOCO, OVLVIS = "mmcdet/ovcoco_r50_c4.yaml", "mmcdet/ovlvis_centernet2.yaml"
ALIGNDET = "aligndet/swin_t.yaml"
SMALL_BATCHES = ("SOLVER.IMS_PER_BATCH", 2, "SOLVER.CAPTIONS_PER_BATCH", 8)
# Crops that neither side pads, and no federated loss, which the baseline lacks.
FULL_CROPS = (
    *("INPUT.RESIZE_CROP.SCALES", [1.4, 1.4], "INPUT.RESIZE_CROP.CAPTION_SCALES", [1.4, 1.4]),
    *("MODEL.ROI_BOX_HEAD.USE_FED_LOSS", False),
)
# Images in each source: the papers' counts, which fix AlignDet's number of steps.
ALIGNDET_IMAGES = {"boxes": 660_000, "grounding": 770_000, "captions": 15_000_000}


@dataclass(frozen=True)
class Bench:
    folder: Path  # for scratch files
    overrides: Sequence[Any]
    repeats: int

    def trainer(self, config: str, stage: str, num_classes: int, *overrides: Any) -> Trainer:
        return made_up_trainer(
            config, stage, num_classes, self.folder, [*overrides, *self.overrides]
        )


def _race_steps(
    ours: Trainer, stock: Any, shares: Sequence[Share], repeats: int
) -> dict[str, float]:
    runners = {"ours": lambda: ours.take_step(shares), "stock": lambda: stock.take_step(shares)}
    return race(runners, ours.method.detector.device, repeats) | step_differences(
        ours, stock, shares
    )


def step_differences(ours: Trainer, stock: Any, shares: Sequence[Share]) -> dict[str, float]:
    """Relative, when both sample the same anchors and RoIs, and the teacher drops nothing out."""
    losses, gradients = [], []

    def unshuffled(length: int, device: Any = None, **_: Any) -> torch.Tensor:
        """The first are taken, so it does not matter if two proposals that nearly tie swap."""
        return torch.arange(length, device=device)

    ours.method.extras.eval()
    for trainer in (ours, stock):
        with mock.patch("torch.randperm", unshuffled):
            losses.append(trainer.compute_gradients(shares)["total_loss"])
        detector = trainer.method.detector if isinstance(trainer, Trainer) else trainer.detector
        weights = [weight for weight in detector.backbone.parameters() if weight.grad is not None]
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]).double())
        for module in (detector, trainer.method):
            module.zero_grad(set_to_none=False)
    ours.method.extras.train()
    gap = (gradients[0] - gradients[1]).norm() / gradients[1].norm()
    return {
        "loss difference": abs(losses[0] / losses[1] - 1),
        "backbone gradient difference": gap.item(),
    }


def _race_c4(bench: Bench, stage: str, sources: slice, *overrides: Any) -> dict[str, float]:
    unpadded = ("INPUT.PAD_MULTIPLE_TRAIN", 1)  # as the baseline's images are
    trainer: Any = bench.trainer(OVCOCO, stage, 48, *unpadded, *overrides)
    stock = StockTrainer(trainer, stock_c4(trainer.method.detector))
    shares = list(map(made_up_share, trainer.data.sources[sources]))
    return _race_steps(trainer, stock, shares, bench.repeats)


def c4_box_step(bench: Bench) -> dict[str, float]:
    """R50-C4, a training step on two 800x1067 images with boxes."""
    return _race_c4(bench, "boxes", slice(None), *SMALL_BATCHES)


def c4_caption_step(bench: Bench) -> dict[str, float]:
    """R50-C4 and its teacher, a stage 2 step on 8 images with captions."""
    return _race_c4(bench, "stage2", slice(1, None), *SMALL_BATCHES)


def ovcoco_step(bench: Bench) -> dict[str, float]:
    """MMC-Det's whole stage 2 step: 8 images with boxes, and 32 with captions."""
    return _race_c4(bench, "stage2", slice(None))


def _race_each_source(ours: Trainer, stock: Any, repeats: int) -> dict[str, float]:
    results: dict[str, float] = {}
    for share in map(made_up_share, ours.data.sources):
        figures = _race_steps(ours, stock, [share], repeats)
        if ours.method.detector.device.type == "cpu":
            figures["arithmetic %"] = arithmetic_percent(functools.partial(ours.take_step, [share]))
        results |= {f"{share.source}: {name}": value for name, value in figures.items()}
    return results


def centernet2_steps(bench: Bench) -> dict[str, float]:
    """CenterNet2: a step on two 640x640 images with boxes, and on eight 320x320 with captions."""
    trainer: Any = bench.trainer(OVLVIS, "stage2", 866, *SMALL_BATCHES, *FULL_CROPS)
    stock = StockTrainer(trainer, stock_centernet2(trainer.method.detector))
    return _race_each_source(trainer, stock, bench.repeats)


def atss_steps(bench: Bench) -> dict[str, float]:
    """Swin-T ATSS: a step on 2 images with boxes, on 2 with phrases, and on 8 with captions."""
    ours, stock = (bench.trainer(ALIGNDET, "train", 365, *SMALL_BATCHES) for _ in range(2))
    make_stock_atss(stock.method.detector)
    stock.solver = Solver(stock.cfg.SOLVER, stock.method, stock.num_steps)  # for the new layout
    return _race_each_source(ours, stock, bench.repeats)


def teacher_share(bench: Bench) -> dict[str, float]:
    """An eighth of OV-COCO's stage 2 step, and its text encoder, teacher and caption losses."""
    sizes = ("SOLVER.IMS_PER_BATCH", 1, "SOLVER.CAPTIONS_PER_BATCH", 4)
    trainer = bench.trainer(OVCOCO, "stage2", 48, *sizes)
    method: Any = trainer.method
    shares = list(map(made_up_share, trainer.data.sources))
    with torch.no_grad():
        regions = method.find_regions(shares[1].samples)
    regions.vectors.requires_grad_()
    whole = method.objectives["captions"]
    text_only = dataclasses.replace(whole, find_regions=lambda _: regions)

    def step(objective: Any, own: Sequence[Share]) -> None:
        method.objectives["captions"] = objective
        trainer.take_step(own)

    runners = {"step": lambda: step(whole, shares), "text": lambda: step(text_only, shares[1:])}
    results = race(runners, method.detector.device, bench.repeats)
    return results | {"added %": 100 * results["text s"] / (results["step s"] - results["text s"])}


def _recipe(config: str, num_classes: int, bench: Bench) -> dict[str, float]:
    results: dict[str, float] = {}
    hours = 0.0
    for stage in load_config(config).STAGES:
        trainer = bench.trainer(config, stage, num_classes)
        shares, solver = list(map(made_up_share, trainer.data.sources)), trainer.cfg.SOLVER
        for group in [[share] for share in shares] if trainer.steps.alternate else [shares]:
            name, steps = stage, solver.MAX_ITER
            if trainer.steps.alternate:
                name = group[0].source
                steps = solver.EPOCHS * ALIGNDET_IMAGES[name] / group[0].batch_size
            step = functools.partial(trainer.take_step, group)
            results |= race({name: step}, trainer.method.detector.device, bench.repeats)
            results[f"{name} images/s"] = sum(s.batch_size for s in group) / results[f"{name} s"]
            hours += steps * results[f"{name} s"] / 3600
        del trainer, step
    return results | {"projected hours": hours}


def recipe_ovcoco(bench: Bench) -> dict[str, float]:
    """The steps of mmcdet/ovcoco_r50_c4.yaml, on one device."""
    return _recipe(OVCOCO, 48, bench)


def recipe_ovlvis(bench: Bench) -> dict[str, float]:
    """The steps of mmcdet/ovlvis_centernet2.yaml, on one device."""
    return _recipe(OVLVIS, 866, bench)


def recipe_aligndet(bench: Bench) -> dict[str, float]:
    """The steps of aligndet/swin_t.yaml, on one device."""
    return _recipe(ALIGNDET, 365, bench)
