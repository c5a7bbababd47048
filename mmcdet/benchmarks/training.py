"""Training steps of the papers' models. Data loading is left out."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from mmcdet.benchmarks.made_up import made_up_trainer
from mmcdet.benchmarks.stock.step import stock_trainer, tightly_padded
from mmcdet.benchmarks.timing import race
from mmcdet.config import load_config
from mmcdet.data.steps import Source
from mmcdet.engine.feed import Step, announce
from mmcdet.engine.trainer import Trainer

OVCOCO, OVLVIS = "mmcdet/ovcoco_r50_c4.yaml", "mmcdet/ovlvis_centernet2.yaml"
ALIGNDET = "aligndet/swin_t.yaml"
SMALL_BATCHES = ("SOLVER.IMS_PER_BATCH", 2, "SOLVER.CAPTIONS_PER_BATCH", 8)
UNFEDERATED = ("MODEL.ROI_BOX_HEAD.USE_FED_LOSS", False)  # the baseline lacks that loss
RANKS = 8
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


def loaded_steps(trainer: Trainer, sources: Sequence[Source], count: int) -> list[Step]:
    """As the loader hands them over."""
    steps = [[trainer.steps.share(source, batch) for source in sources] for batch in range(count)]
    is_pinned = trainer.method.detector.device.type == "cuda"
    return [announce([s.pin_memory() if is_pinned else s for s in shares]) for shares in steps]


def _race_steps(
    trainers: Mapping[str, Any], sources: Sequence[Source], repeats: int, is_warm: bool = False
) -> dict[str, float]:
    """Each repeat takes other pictures. A GPU first sees them all, to plan for their shapes."""
    ours = trainers["ours"]
    device, steps = ours.method.detector.device, loaded_steps(ours, sources, repeats)

    def runner(trainer: Any) -> Callable[[], Any]:
        coming = itertools.cycle(steps if trainer is ours else list(map(tightly_padded, steps)))
        return lambda: trainer.take_step(next(coming))

    runners = {name: runner(trainer) for name, trainer in trainers.items()}
    results = race(
        runners, device, repeats, 0 if is_warm else 1 if device.type == "cpu" else repeats
    )
    return results | {"images/s": sum(s.batch_size for s in sources) / results["ours s"]}


def step_differences(ours: Trainer, stock: Any, step: Step) -> dict[str, float]:
    """Relative, when both pad alike, sample the same anchors and RoIs, and nothing is dropped out.

    The first are sampled, so it does not matter if two proposals that nearly tie swap.
    """
    losses, gradients, step = [], [], tightly_padded(step)

    def unshuffled(length: int, device: Any = None, **_: Any) -> torch.Tensor:
        return torch.arange(length, device=device)

    def falling_keys(seeds: torch.Tensor, length: int, purpose: int = 0) -> torch.Tensor:
        return unshuffled(length, seeds.device).flip(0).expand(len(seeds), -1)

    ours.method.extras.eval()
    for trainer in (ours, stock):
        with (
            mock.patch("torch.randperm", unshuffled),
            mock.patch("mmcdet.modeling.ops.sampling.random_keys", falling_keys),
        ):
            losses.append(trainer.compute_gradients(step).read()["total_loss"])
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


def _labelled(label: str, figures: Mapping[str, float]) -> dict[str, float]:
    return {f"{label}: {name}": value for name, value in figures.items()}


def _each_source(ours: Trainer, repeats: int, first: int = 0) -> dict[str, float]:
    stock, results = stock_trainer(ours), dict[str, float]()
    for source in ours.data.sources[first:]:
        figures = _race_steps({"ours": ours, "stock": stock}, [source], repeats)
        figures |= step_differences(ours, stock, *loaded_steps(ours, [source], 1))
        results |= _labelled(source.name, figures)
    return results


def c4_box_step(bench: Bench) -> dict[str, float]:
    """R50-C4, a training step on two images with boxes."""
    return _each_source(bench.trainer(OVCOCO, "boxes", 48, *SMALL_BATCHES), bench.repeats)


def c4_caption_step(bench: Bench) -> dict[str, float]:
    """R50-C4 and its teacher, a stage 2 step on 8 images with captions."""
    return _each_source(bench.trainer(OVCOCO, "stage2", 48, *SMALL_BATCHES), bench.repeats, 1)


def centernet2_steps(bench: Bench) -> dict[str, float]:
    """CenterNet2: a step on 2 images with boxes and masks, and on 8 with captions."""
    trainer = bench.trainer(OVLVIS, "stage2", 866, *SMALL_BATCHES, *UNFEDERATED)
    return _each_source(trainer, bench.repeats)


def atss_steps(bench: Bench) -> dict[str, float]:
    """Swin-T ATSS: a step on 2 images with boxes, on 2 with phrases, and on 8 with captions."""
    return _each_source(bench.trainer(ALIGNDET, "train", 365, *SMALL_BATCHES), bench.repeats)


def teacher_share(bench: Bench) -> dict[str, float]:
    """An eighth of OV-COCO's stage 2 step, and its text encoder, teacher and caption losses."""
    sizes = ("SOLVER.IMS_PER_BATCH", 1, "SOLVER.CAPTIONS_PER_BATCH", 4)
    trainer = bench.trainer(OVCOCO, "stage2", 48, *sizes)
    method: Any = trainer.method
    (both,) = loaded_steps(trainer, trainer.data.sources, 1)

    @functools.cache
    @torch.no_grad()
    def regions(first: int) -> Any:
        (canvas,) = (own for own in both.shares[1].canvases if own.positions[0] == first)
        found = method.find_regions(canvas)
        return dataclasses.replace(found, vectors=found.vectors.clone().requires_grad_())

    whole = method.objectives["captions"]
    text_only = dataclasses.replace(whole, find_regions=lambda own: regions(own.positions[0]))

    def take(objective: Any, step: Step) -> None:
        method.objectives["captions"] = objective
        trainer.take_step(step)

    captions = announce(both.shares[1:])
    runners = {"step": lambda: take(whole, both), "text": lambda: take(text_only, captions)}
    results = race(runners, method.detector.device, bench.repeats)
    return results | {"added %": 100 * results["text s"] / (results["step s"] - results["text s"])}


def _recipe(config: str, num_classes: int, bench: Bench, *overrides: Any) -> dict[str, float]:
    """The last stage races stock, as one rank's share and as a whole. The others are only timed."""
    results: dict[str, float] = {}
    hours, stages = 0.0, load_config(config).STAGES
    for stage in stages:
        ours = bench.trainer(config, stage, num_classes, *overrides)
        trainers = {"ours": ours} | ({"stock": stock_trainer(ours)} if stage == stages[-1] else {})
        sources, solver = ours.data.sources, ours.cfg.SOLVER
        for group in [[source] for source in sources] if ours.steps.alternate else [sources]:
            name, steps = stage, solver.MAX_ITER
            if ours.steps.alternate:
                name = group[0].name
                steps = solver.EPOCHS * ALIGNDET_IMAGES[name] / group[0].batch_size
            if "stock" in trainers:
                share = [
                    dataclasses.replace(source, batch_size=max(source.batch_size // RANKS, 1))
                    for source in group
                ]
                results |= _labelled(f"{name}, a rank", _race_steps(trainers, share, bench.repeats))
            is_long = group[0].micro_batch_size > 0  # its many micro-batches are its repeats
            whole = _race_steps(trainers, group, 1 if is_long else bench.repeats, is_long)
            results |= _labelled(name, whole)
            hours += steps * whole["ours s"] / 3600
        del ours, trainers
    return results | {"projected hours": hours}


def recipe_ovcoco(bench: Bench) -> dict[str, float]:
    """The steps of mmcdet/ovcoco_r50_c4.yaml on one device: whole, and one rank's of eight."""
    return _recipe(OVCOCO, 48, bench)


def recipe_ovlvis(bench: Bench) -> dict[str, float]:
    """The steps of mmcdet/ovlvis_centernet2.yaml on one device: whole, and one rank's of eight."""
    return _recipe(OVLVIS, 866, bench, *UNFEDERATED)


def recipe_aligndet(bench: Bench) -> dict[str, float]:
    """The steps of aligndet/swin_t.yaml at its middle size: whole, and one rank's of eight."""
    return _recipe(ALIGNDET, 365, bench, "INPUT.MIN_SIZE_TRAIN", [640])
