"""Score a checkpoint, or a predictions file, on a built-in data set or on your own files."""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

import yaml

from mmcdet.cli.process import (
    add_launch_arguments,
    add_overrides,
    add_weights,
    class_list,
    run_on_all_ranks,
)
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import new_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scored = parser.add_mutually_exclusive_group()
    add_weights(scored)
    scored.add_argument("--predictions", type=Path, metavar="P", help="a COCO results file")
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument(
        "--dataset",
        action="append",
        type=_name_or_mapping,
        metavar="NAME",
        help="such as ovcoco_val, or a YAML mapping of files; one with captions scores a teacher",
    )
    data.add_argument("--boxes", metavar="X", help="a COCO file, or a folder of YOLO or VOC labels")
    parser.add_argument("--images", metavar="DIR", help="the pictures of --boxes")
    parser.add_argument(
        "--novel", type=class_list, metavar="A,B", help="classes of --boxes to score apart"
    )
    parser.add_argument(
        "--protocol", choices=["coco", "lvis", "lvis_fixed"], help="default: the data set's own"
    )
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: a new output/eval-N")
    parser.add_argument("--overwrite", action="store_true", help="replace the scores in the folder")
    add_launch_arguments(parser)
    add_overrides(parser)


def _name_or_mapping(text: str) -> Any:
    try:
        return yaml.safe_load(text) if text.startswith("{") else text
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"not a YAML mapping: {error}") from error


def run(args: argparse.Namespace) -> None:
    if args.boxes and not args.predictions and not args.images:
        raise UserError("--boxes needs --images, the folder of its pictures.")
    if args.dataset and (args.images or args.novel):
        raise UserError("--images and --novel go with --boxes. A built-in data set has its own.")
    if args.output and (args.output / "config.yaml").exists():
        raise UserError(
            f"{args.output} holds a training run, whose report would be lost. Use another."
        )
    run_on_all_ranks(_evaluate, args)


def _evaluate(args: argparse.Namespace) -> None:
    from mmcdet.checkpoints.trained import TrainedModel
    from mmcdet.config import load_config
    from mmcdet.data.builtin.catalog import check_present, resolve_spec
    from mmcdet.evaluation.evaluate import evaluate_model, evaluate_predictions
    from mmcdet.evaluation.folder import EvaluationFolder
    from mmcdet.utils import distributed

    own = {"boxes": args.boxes, "images": args.images or "", "novel": args.novel or []}
    specs = list(map(resolve_spec, args.dataset or [own]))
    specs = [dataclasses.replace(spec, protocol=args.protocol or spec.protocol) for spec in specs]
    check_present(
        dataclasses.replace(spec, images="") if args.predictions else spec for spec in specs
    )
    scored, runs_model = args.predictions or args.weights, not args.predictions
    if args.output:
        folder = EvaluationFolder(args.output, scored, specs, runs_model)
        if not args.overwrite:
            folder.output.check_unused()
    if args.predictions:
        if len(specs) > 1 or distributed.world_size() > 1:
            raise UserError("--predictions takes one data set and one process.")
        cfg = load_config(None, args.overrides)
        evaluate = functools.partial(evaluate_predictions, cfg, args.predictions, specs[0])
    else:
        with distributed.one_rank_first():  # for downloads
            model = TrainedModel(args.weights, args.overrides)
        if any(spec.captions for spec in specs) and not (
            model.method and "captions" in model.cfg.SOLVER.SOURCES
        ):
            raise UserError(
                f"{args.weights} has nothing to score on captions. "
                "Give the last.pth of a stage that trained on them, such as stage2/last.pth."
            )
        evaluate = functools.partial(evaluate_model, model, specs)
    if not args.output:
        path = distributed.gather(new_folder("eval") if distributed.is_main() else Path())[0]
        folder = EvaluationFolder(path, scored, specs, runs_model)
    folder.fill(scored.name, evaluate)
