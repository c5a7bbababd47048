"""A run's folder: claiming it without harming other files or another run, and its log."""

import contextlib
import fcntl
import fnmatch
import io
import logging
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import yaml
from detectron2.config import CfgNode

from mmcdet.config import describe_changes, load_config, stage_config, with_overrides
from mmcdet.data.builtin.catalog import resolve_spec
from mmcdet.data.sources import all_specs, starting_files
from mmcdet.data.unlabelled import label_files
from mmcdet.engine.trackers import RUN_IDS
from mmcdet.evaluation.file_names import REPORT, RESULTS, recognise_scores, scoring_files
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import append_whole, replacing
from mmcdet.utils.output_folder import OutputFolder, starts_with

logger = logging.getLogger(__name__)

CONFIG_HEADER = "# The resolved config of the run in this folder."
CONFIG, LOG, REPLACED = "config.yaml", "log.txt", ".replaced-run"
START = "start-model"  # the folder with its scores; no stage can have this name
BEST = "model_best.pth"
RUN_FILES = (CONFIG, "metrics.json", "model_final.pth", RESULTS, REPORT)


def run_folder(path: str | Path) -> OutputFolder:
    return OutputFolder(Path(path), "train", _recognise_run)


def has_checkpoints(folder: OutputFolder) -> bool:
    return any(name.endswith(".pth") for name in folder.files())


def _recognise_run(folder: Path) -> Iterator[str]:
    """By its config, which names the stages."""
    if not starts_with(folder / CONFIG, CONFIG_HEADER):
        return
    yield from (name for name in RUN_FILES if name != RESULTS or recognise_scores(folder))
    with contextlib.suppress(yaml.YAMLError, KeyError, TypeError):
        for stage in yaml.safe_load((folder / CONFIG).read_bytes())["STAGES"]:
            scores = set(recognise_scores(folder / stage)) - {REPORT}
            yield from (f"{stage}/{name}" for name in {"last.pth", "predictions.json", *scores})
    for events in folder.glob("events.out.tfevents.*"):
        with events.open("rb") as file:
            start = file.read(2**16)
        if all(tag in start for tag in (b"total_loss", b"gradient_norm", b"data_time")):
            yield events.name


def _files_of_run(cfg: CfgNode) -> list[str]:
    """All that it may write, but for the log, which is only added to, and TensorBoard's events."""
    names = list(RUN_FILES)
    if cfg.TEST.KEEP_BEST:
        tests = map(resolve_spec, stage_config(cfg, cfg.STAGES[0]).DATASETS.TEST)
        names += [f"{START}/{name}" for name in scoring_files(list(tests))]
    for stage in cfg.STAGES:
        own = stage_config(cfg, stage)
        names += [BEST] * bool(own.TEST.EVAL_PERIOD) + [RUN_IDS] * bool(own.SOLVER.WRITERS)
        datasets = own.DATASETS
        scores = scoring_files(list(map(resolve_spec, datasets.TEST + datasets.TEST_CAPTIONS)))
        names += [f"{stage}/{name}" for name in ("last.pth", *scores)]
    return names


def _in_run(labels: Path) -> str:
    return "/".join(labels.parts[-2:])


@contextlib.contextmanager
def writing_labels(path: Path) -> Iterator[None]:
    """A model's labels become the user's own once they are edited."""
    folder, name = run_folder(path.parents[1]), _in_run(path)
    folder.check([name])
    folder.record(name)
    yield
    folder.seal(name)


@contextlib.contextmanager
def claim_run_folder(cfg: CfgNode, resume: bool, overwrite: bool) -> Iterator[CfgNode]:
    """Hold OUTPUT_DIR for this run, and remove nothing yet. Yields the config with a fixed seed."""
    with contextlib.ExitStack() as stack:
        seed = cfg.SEED
        if distributed.is_main():
            folder = run_folder(cfg.OUTPUT_DIR)
            folder.check(_files_of_run(cfg))
            if not resume:  # labels that have been corrected are the user's
                stages = (stage_config(cfg, name) for name in cfg.STAGES)
                folder.check(_in_run(path) for own in stages for path in label_files(own))
            if (config := folder.path / CONFIG).exists() and not starts_with(config, CONFIG_HEADER):
                raise UserError(f"No run wrote {config}. Move it, or choose another --output.")
            folder.record()
            stack.enter_context(_locked_log(folder.path))
            if not resume:  # a run that was to replace another may have been killed
                _bring_back_replaced_run(folder)
            seed = _check_run(cfg, folder, resume, overwrite)
            seed = secrets.randbelow(2**31) if seed < 0 else seed
        yield with_overrides(cfg, ["SEED", distributed.gather(seed)[0]])


class _Log(logging.Handler):
    def __init__(self, file: io.FileIO) -> None:
        super().__init__()
        self.file = file
        self.setFormatter(logging.Formatter("%(asctime)s  %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        # A line that does not fit is left out. The next file to be written reports the full disk.
        with contextlib.suppress(OSError):
            append_whole(self.file, f"{self.format(record)}\n".encode(errors="backslashreplace"))


@contextlib.contextmanager
def _locked_log(folder: Path) -> Iterator[None]:
    with (folder / LOG).open("ab", buffering=0) as file:
        try:
            # Unlike flock, this lock is not inherited by loader workers, which can outlive a kill.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise UserError(f"Another run is training in {folder}. Choose another.") from error
        except OSError:
            pass  # some cluster file systems have no locks
        logging.getLogger("mmcdet").addHandler(handler := _Log(file))
        try:
            yield
        finally:
            logging.getLogger("mmcdet").removeHandler(handler)


def _check_run(cfg: CfgNode, output: OutputFolder, resume: bool, overwrite: bool) -> int:
    """Gives the seed to use, which is the old run's if this one has none of its own."""
    folder = output.path
    if overwrite:
        output.check_removable(output.files())
        files = {(folder / name).resolve() for name in output.files()}
        stages = [stage_config(cfg, name) for name in cfg.STAGES]
        boxes = [spec.boxes for own in stages for spec in all_specs(own)]
        for needed in [*boxes, *(file for own in stages for file in starting_files(own))]:
            if Path(needed).resolve() in files:
                raise UserError(
                    f"--overwrite would remove {needed}, which this run starts from. "
                    "Choose another OUTPUT_DIR."
                )
        return cfg.SEED
    if not has_checkpoints(output):
        return cfg.SEED
    if not resume:
        raise UserError(
            f"{folder} already holds a run. Go on with it with --resume, replace it with "
            "--overwrite, or choose another OUTPUT_DIR."
        )
    before = load_config(folder / CONFIG)
    trained = [stage for stage in before.STAGES if (folder / stage / "last.pth").exists()]
    if not trained or cfg.STAGES[: len(trained)] != trained:
        raise UserError(
            f"{folder} has checkpoints of the stages {trained}, so a run of {cfg.STAGES} cannot go "
            "on from them. Use its own config.yaml, or choose another OUTPUT_DIR."
        )
    cfg = with_overrides(cfg, ["SEED", before.SEED if cfg.SEED < 0 else cfg.SEED])
    if changes := describe_changes(before, cfg):
        logger.warning("Resuming with a changed config:\n  %s", "\n  ".join(changes))
    return cfg.SEED


@contextlib.contextmanager
def writing_run(cfg: CfgNode, overwrite: bool) -> Iterator[None]:
    """A run that is overwritten is only set aside, until this one has ended well."""
    if not distributed.is_main():
        distributed.wait_for_all()
        yield
        return
    folder, names = run_folder(cfg.OUTPUT_DIR), _files_of_run(cfg)
    replaced = folder.path / REPLACED
    for path in (folder.path / name for name in names):
        for scratch in path.parent.glob(f".{path.name}.*.partial"):  # of a killed save
            scratch.unlink()
    if overwrite and has_checkpoints(folder):
        if replaced.exists():  # the one before, which the user has given up twice now
            shutil.rmtree(replaced)
        _move(folder.files(), folder.path, replaced)
    elif overwrite:
        folder.remove(folder.files())
    try:
        folder.record(*names)
        distributed.wait_for_all()
        yield
    except BaseException:
        _bring_back_replaced_run(folder)
        if replaced.exists():
            logger.info("The run that this one replaces is in %s until this one ends.", replaced)
        raise
    else:
        if replaced.exists():
            shutil.rmtree(replaced)
    finally:
        folder.forget_missing()


def _bring_back_replaced_run(folder: OutputFolder) -> None:
    """Unless the new run has a checkpoint to go on from."""
    replaced = folder.path / REPLACED
    if replaced.is_dir() and not has_checkpoints(folder):
        names = [str(path.relative_to(replaced)) for path in replaced.rglob("*") if path.is_file()]
        folder.check(names)
        folder.remove(folder.files())
        _move(names, replaced, folder.path)
        shutil.rmtree(replaced)
        folder.record(*names)
        for name in fnmatch.filter(names, "*/labels-*.json"):
            folder.seal(name)


def _move(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.move(source / name, target / name)


def record_config(cfg: CfgNode) -> None:
    if distributed.is_main():
        with replacing(Path(cfg.OUTPUT_DIR) / CONFIG) as scratch:
            scratch.write_text(f"{CONFIG_HEADER}\n{cfg.dump(sort_keys=False)}", encoding="utf-8")
