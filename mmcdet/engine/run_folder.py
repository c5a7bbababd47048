"""A run's folder: claiming it without harming another run, and its log."""

import contextlib
import fcntl
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path

from detectron2.config import CfgNode

from mmcdet.config import describe_changes, load_config, with_overrides
from mmcdet.engine import distributed
from mmcdet.errors import UserError
from mmcdet.files import replacing

logger = logging.getLogger(__name__)

CONFIG_HEADER = "# The resolved config of the run in this folder."
RUN_FILES = ("config.yaml", "metrics.json", "model_final.pth", "results.json", "report.html")
STAGE_FILES = ("last.pth", "results.json", "predictions*.json")


@contextlib.contextmanager
def claim_run_folder(cfg: CfgNode, resume: bool, overwrite: bool) -> Iterator[CfgNode]:
    """Hold OUTPUT_DIR for this run, and remove nothing yet. Yields the config with a fixed seed."""
    with contextlib.ExitStack() as stack:
        seed = cfg.SEED
        if distributed.is_main():
            folder = Path(cfg.OUTPUT_DIR)
            stack.enter_context(_locked_log(folder))
            seed = _check_folder(cfg, folder, resume, overwrite)
            seed = secrets.randbelow(2**31) if seed < 0 else seed
        yield with_overrides(cfg, ["SEED", distributed.gather(seed)[0]])


@contextlib.contextmanager
def _locked_log(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(folder / "log.txt", encoding="utf-8")
    with contextlib.closing(handler):
        try:
            # Unlike flock, this lock is not inherited by loader workers, which can outlive a kill.
            fcntl.lockf(handler.stream or 0, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise UserError(f"Another run is training in {folder}. Choose another.") from error
        except OSError:
            pass  # some cluster file systems have no locks
        handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s"))
        logging.getLogger("mmcdet").addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger("mmcdet").removeHandler(handler)


def _check_folder(cfg: CfgNode, folder: Path, resume: bool, overwrite: bool) -> int:
    """Gives the seed to use, which is the old run's if this one has none of its own."""
    files, config = _run_files(folder), folder / "config.yaml"
    if overwrite:
        if cfg.MODEL.WEIGHTS and Path(cfg.MODEL.WEIGHTS).resolve() in map(Path.resolve, files):
            raise UserError(
                f"--overwrite would remove {cfg.MODEL.WEIGHTS}, which this run starts from. "
                "Choose another OUTPUT_DIR."
            )
        return cfg.SEED
    if files and not (config.exists() and config.read_bytes().startswith(CONFIG_HEADER.encode())):
        raise UserError(
            f"{folder} has a {files[0].name} that no training run wrote. Choose another "
            "OUTPUT_DIR, or add --overwrite."
        )
    if not any(file.suffix == ".pth" for file in files):
        return cfg.SEED
    if not resume:
        raise UserError(
            f"{folder} already holds a run. Go on with it with --resume, replace it with "
            "--overwrite, or choose another OUTPUT_DIR."
        )
    before = load_config(config)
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


def _run_files(folder: Path) -> list[Path]:
    """Only what a run writes: anything else in the folder is the user's."""
    stages = [checkpoint.parent for checkpoint in folder.glob("*/last.pth")]
    return [
        *(folder / name for name in RUN_FILES if (folder / name).exists()),
        *(path for stage in stages for pattern in STAGE_FILES for path in stage.glob(pattern)),
    ]


def clear_run_folder(folder: Path, overwrite: bool) -> None:
    """Remove what a killed save left and, if asked, the run that is there."""
    if distributed.is_main():
        doomed = [*folder.glob(".*.partial"), *folder.glob("*/.last.pth.*.partial")]
        if overwrite:
            doomed += [*_run_files(folder), *folder.glob("events.out.tfevents.*")]
        for path in doomed:
            path.unlink()
    distributed.wait_for_all()


def record_config(cfg: CfgNode) -> None:
    if distributed.is_main():
        with replacing(Path(cfg.OUTPUT_DIR) / "config.yaml") as scratch:
            scratch.write_text(f"{CONFIG_HEADER}\n{cfg.dump(sort_keys=False)}", encoding="utf-8")
