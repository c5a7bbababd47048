"""Running a config's stages in order, from wherever its folder says that they stand."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import HookBase

from mmcdet.checkpoints.checkpoint import Checkpoint, write_checkpoint
from mmcdet.config import stage_config
from mmcdet.data.audit import check_test_pictures
from mmcdet.data.builtin.catalog import resolve_spec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.data.files.listing import some_of
from mmcdet.data.sources import TrainingData, leaked_classes, load_training_data
from mmcdet.data.unlabelled import label_files
from mmcdet.engine.loop import score_finished_stage, train_stage
from mmcdet.engine.trackers import check_trackers
from mmcdet.engine.trainer import Trainer, edited_datasets, plan_steps
from mmcdet.methods.base import method_class
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError

logger = logging.getLogger(__name__)


@dataclass
class Stage:
    name: str
    cfg: CfgNode
    data: TrainingData
    offset: int  # steps of the stages before it
    num_steps: int
    labeller: str | Path = ""  # of its unlabelled pictures

    @property
    def folder(self) -> Path:
        return Path(self.cfg.OUTPUT_DIR) / self.name

    @property
    def checkpoint(self) -> Path:
        return self.folder / "last.pth"

    @property
    def final_model(self) -> Path:
        return self.folder.parent / "model_final.pth"

    def is_finished(self) -> bool:
        if not self.checkpoint.exists():
            return False
        return Checkpoint.read(self.checkpoint).training["step"] >= self.num_steps


def plan_stages(cfg: CfgNode) -> list[Stage]:
    """Loads every stage's data, so that a fault in the last one's shows before the first step."""
    configs = {name: stage_config(cfg, name) for name in cfg.STAGES}
    stages: list[Stage] = []
    for name, config in configs.items():
        with distributed.one_rank_first():
            data = load_training_data(config)
            tests = [load_test_boxes(resolve_spec(entry)) for entry in config.DATASETS.TEST]
        method_class(config, data.concepts)
        check_trackers(config)
        for test in tests:
            if leaked := leaked_classes(data.boxed_names, test):
                raise UserError(
                    f"{test.name} scores {', '.join(leaked)} as novel, but the training data "
                    "has their boxes. List them under `novel` there too."
                )
            with distributed.one_rank_first():
                check_test_pictures(test)
        offset = sum(stage.num_steps for stage in stages)
        start = stages[-1].checkpoint if stages else config.MODEL.WEIGHTS
        if not (labeller := config.LABELLING.WEIGHTS or start) and label_files(config):
            raise UserError(f"{name} has no model to label its pictures. Set LABELLING.WEIGHTS.")
        stages.append(Stage(name, config, data, offset, plan_steps(config, data)[1], labeller))
        sizes = ", ".join(f"{len(source):,} images with {source.name}" for source in data.sources)
        logger.info("%s: %d steps on %s", name, stages[-1].num_steps, sizes)
    return stages


def has_steps_left(stages: list[Stage]) -> bool:
    for earlier, later in itertools.pairwise(stages):
        if later.checkpoint.exists() and not earlier.is_finished():
            raise UserError(
                f"{earlier.name} has steps left, but {later.folder} has already been trained. "
                "Restore the config, or remove the later stages' folders."
            )
    return distributed.gather(not stages[-1].is_finished())[0]


def run_stages(
    stages: list[Stage],
    hooks: Sequence[HookBase],
    validate: Callable[[Stage, int], dict[str, float]],
    label: Callable[[Stage], None],
) -> Iterator[Stage]:
    """Yields each stage once its last.pth is complete, and ends by writing model_final.pth."""
    for index, stage in enumerate(stages):
        # Rank 0 decides: it may be writing by the time that a slower rank looks.
        is_finished, has_begun = distributed.gather(
            (stage.is_finished(), stage.checkpoint.exists())
        )[0]
        if files := label_files(stage.cfg):
            has_labels = distributed.gather(has_begun and all(map(Path.exists, files)))[0]
            if not (has_labels or is_finished):
                label(stage)
            if has_labels or not is_finished:
                with distributed.one_rank_first():
                    stage.data = load_training_data(stage.cfg, files)
        score = functools.partial(validate, stage)
        if not is_finished:
            start = stage if has_begun else stages[index - 1] if index else None
            checkpoint = Checkpoint.read(start.checkpoint) if start else None
            trainer = Trainer(stage.cfg, stage.data, checkpoint)
            if checkpoint and has_begun:
                trainer.resume(checkpoint)
                logger.info("Resuming %s after step %d.", stage.name, trainer.step)
            else:
                trainer.begin()
            if distributed.is_main():  # these scores are of weights that now change
                (stage.folder / "results.json").unlink(missing_ok=True)
            title = f"{stage.name} ({index + 1}/{len(stages)})"
            train_stage(trainer, stage.checkpoint, stage.offset, title, hooks, score)
            if words := set(trainer.taught_vectors() or ()) - {*stage.data.class_names}:
                logger.info("The captions taught %d words: %s", len(words), some_of(sorted(words)))
            del trainer, checkpoint  # evaluation needs the memory
        elif edited := edited_datasets(Checkpoint.read(stage.checkpoint), stage.data):
            logger.warning(
                "The labels of %s have changed since %s ended, so it has not learned from them. "
                "Train again, with --overwrite or in another folder.",
                *(", ".join(edited), stage.name),
            )
        is_latest = not any(later.checkpoint.exists() for later in stages[index + 1 :])
        if is_finished and distributed.gather(is_latest)[0]:
            score_finished_stage(stage.cfg, stage.offset, stage.num_steps, score)
        # Now, as scoring may fail. A finished run's file stays, with the threshold fitted to it.
        is_current = is_finished and stage.final_model.exists()
        if stage is stages[-1] and distributed.is_main() and not is_current:
            write_final_model(stage.final_model, stage.checkpoint)
        yield stage


def write_final_model(path: Path, source: str | Path, threshold: float | None = None) -> None:
    student = Checkpoint.read(source).student
    write_checkpoint(path, student | {"threshold": threshold or student.get("threshold")})
