"""From a table's cell to the commands that measure it.

Each stage is a run of its own, in a folder named by all the settings that can affect it, so rows
and tables that agree so far share it. The weights are those that one command for all stages gives.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from mmcdet.checkpoints.checkpoint import Checkpoint
from mmcdet.config import Settings, as_overrides, flatten, load_config, stage_config, with_overrides
from mmcdet.data.builtin import odinw
from mmcdet.data.builtin.catalog import DataSpec, resolve_spec
from mmcdet.data.sources import DATASETS_KEY, all_specs, load_training_data
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import digest
from mmcdet.workflows.reproduce.tables import Column, Row, Table

OF_NO_EFFECT = ("OUTPUT_DIR", "MODEL.DEVICE", "DATALOADER.NUM_WORKERS", "SOLVER.LOG_PERIOD")
OF_NO_EFFECT_ENDINGS = ("_PER_MICRO_BATCH", "CHECKPOINT_PERIOD")
# The small scales have no LVIS, so its classes' kinds stand for COCO's.
SMALL_SCALE_SCORES = {"APr": "AP50-novel", "APc": "AP50-base", "APf": "AP50-base", "AP": "AP50"}


@dataclass(frozen=True)
class Job:
    folder: Path
    arguments: tuple[str, ...]  # of `mmcdet`
    inputs: tuple[DataSpec, ...]
    cfg: CfgNode | None = None  # of a training job

    @property
    def results(self) -> Path:
        return self.folder / "results.json"

    @property
    def stage_folder(self) -> Path:
        return self.folder / self.cfg.STAGES[0] if self.cfg else self.folder

    def check_reusable(self) -> None:
        """A folder's name covers the settings, but not what the data sets' names then stood for."""
        checkpoint = self.stage_folder / "last.pth"
        if self.cfg and checkpoint.exists():
            before, now = (
                Checkpoint.read(checkpoint).training["data"],
                load_training_data(self.cfg).sizes,
            )
            if before != now:
                raise UserError(
                    f"{self.folder} was trained on {before}, not {now}. Use another --output."
                )


@dataclass(frozen=True)
class Cell:
    jobs: list[Job]  # in order; the last one's results hold the score
    keys: tuple[str, ...]  # the path to it there
    config: str


def plan_cell(
    table: Table, row: Row, column: Column, scale: str, runs: Path, overrides: Sequence[str]
) -> Cell | None:
    """None for a quoted row, and where this scale has no such data."""
    benchmark = table.benchmarks[column.benchmark or row.benchmark or table.benchmark]
    if row.quoted or scale not in benchmark:
        return None
    given = dict(zip(overrides[::2], overrides[1::2], strict=True))
    if varied := given.keys() & row.set.keys():
        raise UserError(f"{table.name} varies {min(varied)}, so it cannot be set for all rows.")
    settings = table.set | row.set | (row.small if scale != "full" else {}) | given
    jobs: list[Job] = []
    if "after" in benchmark:
        jobs = _training_jobs(table.benchmarks[benchmark["after"]][scale], settings, "", runs, [])
    if column.score == "odinw":
        return _odinw_cell(jobs, benchmark[scale], runs, overrides)
    if "after" in benchmark and scale != "full":
        settings |= {"SOLVER.SOURCES": ["boxes"]}
    jobs = _training_jobs(benchmark[scale], settings, column.stage or row.stage, runs, jobs)
    cfg = jobs[-1].cfg if jobs else None
    if cfg is None:
        return None

    kind, metric = column.score.split("/")
    own_sets = cfg.DATASETS.TEST_CAPTIONS if kind == "masked_concepts" else cfg.DATASETS.TEST
    named = column.dataset or row.dataset
    spec = resolve_spec(named if named and scale == "full" else own_sets[0])
    if spec not in map(resolve_spec, own_sets):
        folder, weights = runs / f"{jobs[-1].folder.name}-on-{spec.name}", _weights_of(jobs[-1])
        command = ("eval", "--weights", weights, "--dataset", spec.name, "--output", str(folder))
        jobs.append(Job(folder, (*command, "--overwrite", *overrides), (spec,)))
    if scale != "full":
        kind = "bbox" if kind == "segm" and not cfg.MODEL.MASK_ON else kind
        metric = SMALL_SCALE_SCORES.get(metric, metric)
    return Cell(jobs, (spec.name, kind, metric), benchmark[scale])


def _weights_of(job: Job) -> str:
    return str(job.stage_folder / "last.pth")


def _odinw_cell(jobs: list[Job], recipe: str, runs: Path, overrides: Sequence[str]) -> Cell:
    folder = runs / f"{jobs[-1].folder.name}-on-odinw"
    command = ("odinw", "--weights", _weights_of(jobs[-1]), "--fine-tune", "--config-file", recipe)
    names = [f"odinw_{name}_{split}" for name in odinw.FOLDERS for split in odinw.SPLITS]
    job = Job(
        folder,
        (*command, "--output", str(folder), "--resume", *overrides),
        tuple(map(resolve_spec, names)),
    )
    return Cell([*jobs, job], ("fine-tuned", "ODinW-13", "AP"), recipe)


def _training_jobs(
    config: str, settings: Settings, last_stage: str, runs: Path, before: list[Job]
) -> list[Job]:
    """`before`, and then the config's stages up to `last_stage`. Empty if a source has no data."""
    jobs, plain = list(before), load_config(config)
    whole = with_overrides(plain, as_overrides(settings))
    for stage in whole.STAGES[: whole.STAGES.index(last_stage) + 1 if last_stage else None]:
        cfg = stage_config(whole, stage)
        if not all(cfg.DATASETS[DATASETS_KEY[source]] for source in cfg.SOLVER.SOURCES):
            return []
        own = {key: value for key, value in settings.items() if _is_used(key, cfg)}
        if jobs:
            own["MODEL.WEIGHTS"] = _weights_of(jobs[-1])
        effective = {
            key: value
            for key, value in flatten(cfg).items()
            if _is_used(key, cfg)
            and key not in OF_NO_EFFECT
            and not key.endswith(OF_NO_EFFECT_ENDINGS)
        }
        effective["MODEL.WEIGHTS"] = jobs[-1].folder.name if jobs else cfg.MODEL.WEIGHTS
        folder = runs / f"{stage}-{digest(effective)[:10]}"
        words = [
            v if isinstance(v, str) else json.dumps(v)
            for v in as_overrides(own | {"STAGES": [stage]})
        ]
        command = ("train", "--config-file", config, "--output", str(folder), "--resume", *words)
        jobs.append(Job(folder, command, tuple(all_specs(cfg)), cfg))
    return jobs


def _is_used(key: str, cfg: CfgNode) -> bool:
    """Whether a stage reads this key at all."""
    if key.startswith(("MMCDET.DISTILL.", "MMCDET.WEIGHTS.DISTILL")):
        return cfg.MMCDET.DISTILL.ENABLED and "captions" in cfg.SOLVER.SOURCES
    if key.startswith(("MMCDET.", "CONCEPTS.")) and key != "MMCDET.WEIGHTS.DETECTION":
        return "captions" in cfg.SOLVER.SOURCES
    return True
