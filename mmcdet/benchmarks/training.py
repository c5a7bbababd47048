"""Training steps of the papers' models. Data loading is left out."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.utils.events import EventStorage

from mmcdet.benchmarks.made_up import made_up_share, made_up_trainer
from mmcdet.benchmarks.stock_c4 import stock_c4, stock_inputs, stock_regions
from mmcdet.benchmarks.timing import arithmetic_percent, race
from mmcdet.config import load_config
from mmcdet.data.steps import Share
from mmcdet.engine.trainer import Trainer
from mmcdet.modeling.method import Batch

OVCOCO, OVLVIS = "mmcdet/ovcoco_r50_c4.yaml", "mmcdet/ovlvis_centernet2.yaml"
ALIGNDET = "aligndet/swin_t.yaml"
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


def _stock_step(trainer: Trainer, shares: Sequence[Share]) -> Any:
    """The stock detector, under the same teacher, caption losses and autocast as ours."""
    method: Any = trainer.method
    stock = stock_c4(method.detector).train()
    weights = [w for w in [*stock.parameters(), *method.extras.parameters()] if w.requires_grad]
    optimizer = torch.optim.SGD(weights, lr=0, momentum=0.9, weight_decay=1e-4)
    label_of = {name: label for label, name in enumerate(method.detector.class_names)}
    box_inputs = stock_inputs(shares[0].samples, label_of)

    def step() -> None:
        with EventStorage(), trainer.solver.precision.autocast():
            terms = stock(box_inputs)
        torch.stack(list(terms.values())).sum().backward()
        for share in shares[1:]:
            find = functools.partial(stock_regions, stock, count=method.num_regions)
            objective = dataclasses.replace(method.objectives["captions"], find_regions=find)
            context = objective.prepare(Batch(0, [s.text for s in share.samples], trainer.embedder))
            with EventStorage(), trainer.solver.precision.autocast():
                partial = objective.encode(share.samples, context)
            objective.losses(partial.sums | partial.rows, context).total(2).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return step


def _race_steps(trainer: Trainer, repeats: int) -> dict[str, float]:
    shares = list(map(made_up_share, trainer.data.sources))
    runners = {"ours": lambda: trainer.take_step(shares), "stock": _stock_step(trainer, shares)}
    return race(runners, trainer.method.detector.device, repeats)


def c4_box_step(bench: Bench) -> dict[str, float]:
    """R50-C4, a training step on two 800x1067 images with boxes."""
    return _race_steps(bench.trainer(OVCOCO, "boxes", 48, "SOLVER.IMS_PER_BATCH", 2), bench.repeats)


def ovcoco_step(bench: Bench) -> dict[str, float]:
    """MMC-Det's whole stage 2 step: 8 images with boxes, and 32 with captions."""
    return _race_steps(bench.trainer(OVCOCO, "stage2", 48), bench.repeats)


def _small_steps(bench: Bench, config: str, stage: str, num_classes: int) -> dict[str, float]:
    sizes = ("SOLVER.IMS_PER_BATCH", 2, "SOLVER.CAPTIONS_PER_BATCH", 8)
    trainer = bench.trainer(config, stage, num_classes, *sizes)
    results: dict[str, float] = {}
    device = trainer.method.detector.device
    for share in map(made_up_share, trainer.data.sources):
        step = functools.partial(trainer.take_step, [share])
        results |= race({share.source: step}, device, bench.repeats)
        if device.type == "cpu":
            results[f"{share.source} arithmetic %"] = arithmetic_percent(step)
    return results


def centernet2_steps(bench: Bench) -> dict[str, float]:
    """CenterNet2: a step on 2 images with boxes, and one on 8 with captions."""
    return _small_steps(bench, OVLVIS, "stage2", 866)


def atss_steps(bench: Bench) -> dict[str, float]:
    """Swin-T ATSS: a step on 2 images with boxes, on 2 with phrases, and on 8 with captions."""
    return _small_steps(bench, ALIGNDET, "train", 365)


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
