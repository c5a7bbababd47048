"""`mmcdet eval`: a model or a predictions file on some data sets, into a folder of its own."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.config import load_config
from mmcdet.data.builtin.catalog import DataSpec, check_present, resolve_spec
from mmcdet.evaluation.evaluate import evaluate_model, evaluate_predictions
from mmcdet.evaluation.folder import EvaluationFolder
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import new_folder


@dataclass(frozen=True)
class EvaluationOptions:
    """docs/evaluation.md describes them."""

    weights: str | Path
    dataset: Sequence[Any] | None
    overrides: Sequence[Any]
    predictions: str | Path | None = None
    boxes: str | None = None
    images: str | None = None
    novel: Sequence[str] | None = None
    protocol: str | None = None
    output: str | Path | None = None
    overwrite: bool = False


def run_evaluation(options: EvaluationOptions, evaluators: Sequence[Any] = ()) -> dict[str, Any]:
    specs, runs_model = _specs(options), not options.predictions
    scored = Path(options.predictions or options.weights)
    if options.output:
        if (Path(options.output) / "config.yaml").exists():
            raise UserError(
                f"{options.output} holds a training run, whose report would be lost. Use another."
            )
        folder = EvaluationFolder(Path(options.output), scored, specs, runs_model)
        if not options.overwrite:
            folder.output.check_unused()
    if runs_model:
        model = _model(scored, options.overrides, specs)
        evaluate = functools.partial(evaluate_model, model, specs, evaluators=evaluators)
    elif len(specs) > 1 or distributed.world_size() > 1:
        raise UserError("--predictions takes one data set and one process.")
    else:
        cfg = load_config(None, options.overrides)
        evaluate = functools.partial(
            evaluate_predictions, cfg, scored, specs[0], evaluators=evaluators
        )
    if not options.output:
        path = distributed.gather(new_folder("eval") if distributed.is_main() else Path())[0]
        folder = EvaluationFolder(path, scored, specs, runs_model)
    return folder.fill(scored.name, evaluate).results


def _specs(options: EvaluationOptions) -> list[DataSpec]:
    if bool(options.boxes) == bool(options.dataset):
        raise UserError("Give either --dataset or --boxes.")
    if options.boxes and not options.predictions and not options.images:
        raise UserError("--boxes needs --images, the folder of its pictures.")
    if options.dataset and (options.images or options.novel):
        raise UserError("--images and --novel go with --boxes. A built-in data set has its own.")
    own = {"boxes": options.boxes, "images": options.images or "", "novel": options.novel or []}
    specs = [
        dataclasses.replace(spec, protocol=options.protocol or spec.protocol)
        for spec in map(resolve_spec, options.dataset or [own])
    ]
    check_present(
        dataclasses.replace(spec, images="") if options.predictions else spec for spec in specs
    )
    return specs


def _model(weights: Path, overrides: Sequence[Any], specs: Sequence[DataSpec]) -> TrainedModel:
    with distributed.one_rank_first():  # for downloads
        model = TrainedModel(weights, overrides)
    if any(spec.captions for spec in specs) and not (
        model.method and "captions" in model.cfg.SOLVER.SOURCES
    ):
        raise UserError(
            f"{weights} has nothing to score on captions. "
            "Give the last.pth of a stage that trained on them, such as stage2/last.pth."
        )
    return model
