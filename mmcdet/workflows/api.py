"""`mmcdet.train`, `mmcdet.evaluate` and `mmcdet.load_config`: the commands, from Python."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from mmcdet.config import as_overrides, with_overrides
from mmcdet.data.formats.registered import forget_registered
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json
from mmcdet.utils.hub import DEFAULT_WEIGHTS
from mmcdet.workflows.evaluation import EvaluationOptions, run_evaluation
from mmcdet.workflows.experiment import run_experiment
from mmcdet.workflows.own_data import OwnFiles, load_recipe, training_config

Overrides = Mapping[str, Any] | Sequence[Any]  # config keys and values


@dataclass(frozen=True)
class Run:
    folder: Path
    results: dict[str, Any]  # as in results.json

    @property
    def weights(self) -> Path:
        return self.folder / "model_final.pth"


def load_config(config: str | Path, overrides: Overrides = ()) -> CfgNode:
    """With a real device for `auto`, so that Detectron2's `build_model` can take it."""
    cfg = load_recipe(str(config), _pairs(overrides))
    device = distributed.choose_device(cfg.MODEL.DEVICE)
    return with_overrides(cfg, ["MODEL.DEVICE", device.type] * (cfg.MODEL.DEVICE == "auto"))


def train(
    config: str | Path | CfgNode | None = None,
    *,
    output: str | Path | None = None,
    overrides: Overrides = (),
    resume: bool = False,
    overwrite: bool = False,
    hooks: Sequence[Any] = (),
    evaluators: Sequence[Any] = (),
    **files: Any,
) -> Run:
    """`files` are the options of `mmcdet train`, such as `boxes`, `val_images` and `weights`."""
    pairs = ["OUTPUT_DIR", str(output)] * bool(output) + _pairs(overrides)
    own = OwnFiles(**{key: _as_option(key, value) for key, value in files.items()})
    if resume and overwrite:
        raise UserError("Give resume or overwrite, not both.")
    if isinstance(config, CfgNode) and files:
        raise UserError(f"With a config object, set its keys in place of `{min(files)}`.")
    runs = []

    def on_each_rank() -> None:
        with _as_a_command():
            if isinstance(config, CfgNode):
                cfg = with_overrides(config, pairs)
            else:
                cfg = training_config(own, str(config) if config else None, pairs)
            run_experiment(cfg, resume, overwrite, hooks, evaluators)
            distributed.wait_for_all()
        folder = Path(cfg.OUTPUT_DIR)
        runs.append(Run(folder, read_json(folder / "results.json")))

    distributed.launch(on_each_rank, is_last_call=False)
    return runs[0]


def evaluate(
    weights: str | Path = DEFAULT_WEIGHTS,
    dataset: str | Mapping[str, Any] | Sequence[Any] = (),
    *,
    overrides: Overrides = (),
    evaluators: Sequence[Any] = (),
    **options: Any,
) -> dict[str, Any]:
    """Gives results.json. `options` are those of `mmcdet eval`, such as `boxes` and `output`."""
    datasets = [dataset] if isinstance(dataset, str | Mapping) else list(dataset)
    given = {key: _as_option(key, value) for key, value in options.items()}
    chosen = EvaluationOptions(str(weights), datasets, _pairs(overrides), **given)
    results: dict[str, Any] = {}

    def on_each_rank() -> None:
        with _as_a_command():
            results.update(distributed.gather(run_evaluation(chosen, evaluators))[0])

    distributed.launch(on_each_rank, is_last_call=False)
    return results


def _pairs(overrides: Overrides) -> list[Any]:
    pairs = as_overrides(dict(overrides)) if isinstance(overrides, Mapping) else overrides
    return list(map(functools.partial(_as_option, ""), pairs))


def _as_option(key: str, value: Any) -> Any:
    if key in ("novel", "classes") and isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return str(value) if isinstance(value, Path) else value


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    """Progress goes to the console, unless the program has set up logging itself."""
    forget_registered()
    PathManager.set_logging(False)  # iopath's telemetry, which prints a traceback when it fails
    logger = logging.getLogger("mmcdet")
    level, handlers = logger.level, list(logger.handlers)
    logger.setLevel(level or logging.INFO)
    if not logger.hasHandlers():
        is_heard = distributed.is_main()
        logger.addHandler(logging.StreamHandler(sys.stdout) if is_heard else logging.NullHandler())
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.handlers = handlers
