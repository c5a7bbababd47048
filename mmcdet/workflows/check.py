"""`mmcdet check`: what a run would meet in its data and on this machine. It writes no run."""

import datetime
import logging
import statistics
import time
from collections.abc import Sequence

from detectron2.config import CfgNode

from mmcdet.config import stage_config
from mmcdet.data.audit import audit_pictures, shared_pictures
from mmcdet.data.builtin.catalog import resolve_spec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.data.records import Dataset
from mmcdet.data.sources import TrainingData, check_inputs, leaked_classes, load_training_data
from mmcdet.engine.feed import announce
from mmcdet.engine.trainer import Trainer
from mmcdet.modeling.backbones.feature_cache import cache_features_on_disk
from mmcdet.text.concepts import concept_of
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError
from mmcdet.utils.memory import peak_gb

logger = logging.getLogger(__name__)

EXAMPLES_SHOWN = 5
TIMED_STEPS = 3


def check_experiment(cfg: CfgNode) -> None:
    """Raises if anything would stop the run or spoil its scores."""
    configs = [stage_config(cfg, name) for name in cfg.STAGES]
    check_inputs(configs)
    with distributed.one_rank_first():
        data = list(map(load_training_data, configs))
        entries = [entry for config in configs for entry in config.DATASETS.TEST]
        tests = {d.records.path: d for d in map(load_test_boxes, map(resolve_spec, entries))}
    faults = []
    if distributed.is_main():
        faults = _check_data(data, list(tests.values()), cfg.DATALOADER.MAX_UNREADABLE_SHARE)
    if faults := distributed.gather(faults)[0]:
        raise UserError(
            "This run would fail, or its scores would mislead:\n  " + "\n  ".join(faults)
        )
    logger.info("\nSpeed, from a few real steps")
    seconds = sum(map(_time_stage, configs, data))
    logger.info("  Training should take %s, without scoring.", _duration(seconds))


def _check_data(data: Sequence[TrainingData], tests: Sequence[Dataset], limit: float) -> list[str]:
    training = {
        dataset.records.path: (source.name, dataset)
        for stage in data
        for source in stage.sources
        for dataset in source.datasets
    }
    faults = []
    for role, dataset in [*training.values(), *(("testing", test) for test in tests)]:
        audit = audit_pictures(dataset)
        counts = ", ".join(f"{count:,} {name}" for name, count in audit.counts.items() if count)
        logger.info("\n%s (%s): %s", dataset.name, role, counts)
        _list("missing or unreadable", audit.unreadable)
        _list("boxes of no size, or outside their picture", audit.bad_boxes)
        allowed = 0 if role == "testing" else limit * audit.counts["pictures decoded"]
        if len(audit.unreadable) > allowed + (role != "testing"):
            faults.append(f"{dataset.name} has {len(audit.unreadable):,} unreadable pictures.")

    for test in tests:
        _list_mentions(data[-1], test)
        if leaked := {name for stage in data for name in leaked_classes(stage.boxed_names, test)}:
            faults.append(
                f"Novel in {test.name}, but with training boxes: {', '.join(sorted(leaked))}."
            )
        for _, dataset in training.values():
            if shared := shared_pictures(test, dataset):
                _list(f"pictures of {test.name} that are also in {dataset.name}", shared)
                faults.append(
                    f"{len(shared):,} pictures of {test.name} are also in {dataset.name}."
                )
    return faults


def _list(title: str, items: Sequence[str]) -> None:
    if items:
        more = ["..."] * (len(items) > EXAMPLES_SHOWN)
        logger.info(
            "  %d %s:\n    %s", len(items), title, "\n    ".join([*items[:EXAMPLES_SHOWN], *more])
        )


def _list_mentions(data: TrainingData, test: Dataset) -> None:
    logger.info(
        "\n%-30s %18s %17s", f"Classes of {test.name}", "images with boxes", "caption mentions"
    )
    for name in test.class_names:
        counts = data.image_counts.get(name, 0), data.concepts.counts.get(concept_of(name), 0)
        logger.info("  %-28s %18d %17d", name + " (novel)" * (name in test.novel), *counts)


def _time_stage(cfg: CfgNode, data: TrainingData) -> float:
    trainer = Trainer(cfg, data)
    cache_features_on_disk(trainer.method, write=False)
    sources, times = trainer.steps.sources, {}
    # When sources alternate, each is timed by itself.
    for group in [[source] for source in sources] if trainer.steps.alternate else [sources]:
        taken = []
        for batch in range(1 + TIMED_STEPS):  # the first warms up
            taking = announce([trainer.steps.share(source, batch) for source in group])
            start = time.perf_counter()
            trainer.take_step(taking).read()
            taken.append(time.perf_counter() - start)
        times[statistics.median(taken[1:])] = group[0].batches_per_epoch
    step = statistics.fmean(times, list(times.values()))
    device = trainer.method.detector.device
    logger.info(
        "  %s: %.2f s a step, %s for %d steps; peak memory %.1f GB on %s",
        *(
            cfg.STAGES[0],
            step,
            _duration(step * trainer.num_steps),
            trainer.num_steps,
            peak_gb(device),
            device,
        ),
    )
    if cfg.MODEL.BACKBONE.CACHE_GB:
        logger.info("    (with the feature cache as it is now; an empty one is the slowest)")
    return step * trainer.num_steps


def _duration(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=round(seconds))
