"""A run's folder: claiming it without harming another run, and its log."""

import contextlib
import fcntl
import logging
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from detectron2.config import CfgNode

from mmcdet.config import describe_changes, load_config, with_overrides
from mmcdet.engine import distributed
from mmcdet.errors import UserError
from mmcdet.files import replacing

logger = logging.getLogger(__name__)

RUN_FILES = ("config.yaml", "metrics.json", "model_final.pth", "results.json", "report.html")
STAGE_FILES = ("last.pth", "results.json", "predictions*.json")


@contextlib.contextmanager
def claim_run_folder(cfg: CfgNode, resume: bool, overwrite: bool) -> Iterator[CfgNode]:
    """Hold OUTPUT_DIR for this run. Yields the config with its seed settled."""
    with contextlib.ExitStack() as stack:
        if distributed.is_main():
            folder = Path(cfg.OUTPUT_DIR)
            stack.enter_context(_locked_log(folder))
            cfg = _settle(cfg, folder, resume, overwrite)
        yield with_overrides(cfg, ["SEED", distributed.gather(cfg.SEED)[0]])


@contextlib.contextmanager
def _locked_log(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(folder / "log.txt", encoding="utf-8")
    except OSError as error:
        raise UserError(f"OUTPUT_DIR {folder}: {error.strerror}. Choose another.") from error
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


def _settle(cfg: CfgNode, folder: Path, resume: bool, overwrite: bool) -> CfgNode:
    has_weights = any(folder.glob("*/last.pth")) or (folder / "model_final.pth").exists()
    has_config = (folder / "config.yaml").exists()
    is_ours = has_config and _is_run_config(folder / "config.yaml")
    foreign = [] if is_ours else [name for name in RUN_FILES if (folder / name).exists()]
    if overwrite:
        _remove_run(folder)
    elif foreign:
        raise UserError(
            f"{folder} has a {foreign[0]} that no training run wrote. Choose another OUTPUT_DIR, "
            "or add --overwrite."
        )
    elif has_weights and not resume:
        raise UserError(
            f"{folder} already holds a run. Go on with it with --resume, replace it with "
            "--overwrite, or choose another OUTPUT_DIR."
        )
    elif has_weights and is_ours:
        before = load_config(folder / "config.yaml")
        cfg = with_overrides(cfg, ["SEED", before.SEED if cfg.SEED < 0 else cfg.SEED])
        if changes := describe_changes(before, cfg):
            logger.warning("Resuming with a changed config:\n  %s", "\n  ".join(changes))
    if cfg.SEED < 0:
        cfg = with_overrides(cfg, ["SEED", secrets.randbelow(2**31)])
    for pattern in (".*.partial", "*/.last.pth.*.partial"):  # from a run killed in a save
        for scratch in folder.glob(pattern):
            scratch.unlink()
    return cfg


HEADER = "# The resolved config of the run in this folder.\n"


def _is_run_config(path: Path) -> bool:
    return path.read_bytes().startswith(HEADER.strip().encode())


def record_config(cfg: CfgNode) -> None:
    if distributed.is_main():
        with replacing(Path(cfg.OUTPUT_DIR) / "config.yaml") as scratch:
            scratch.write_text(HEADER + cfg.dump(sort_keys=False), encoding="utf-8")


def _remove_run(folder: Path) -> None:
    """Only what a run writes: anything else in the folder is the user's."""
    stages = [checkpoint.parent for checkpoint in folder.glob("*/last.pth")]
    paths = [path for stage in stages for pattern in STAGE_FILES for path in stage.glob(pattern)]
    for path in [*paths, *folder.glob("events.out.tfevents.*"), *(folder / f for f in RUN_FILES)]:
        path.unlink(missing_ok=True)
    for stage in stages:
        if not any(stage.iterdir()):
            shutil.rmtree(stage)
