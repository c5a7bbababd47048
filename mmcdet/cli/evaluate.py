"""Score a checkpoint, or a predictions file, on a built-in data set or on your own files."""

import argparse
import dataclasses
from pathlib import Path

from mmcdet.cli.process import (
    add_launch_arguments,
    add_overrides,
    add_weights,
    class_list,
    name_or_mapping,
    run_on_all_ranks,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scored = parser.add_mutually_exclusive_group()
    add_weights(scored)
    scored.add_argument("--predictions", type=Path, metavar="P", help="a COCO results file")
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument(
        "--dataset",
        action="append",
        type=name_or_mapping,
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


def run(args: argparse.Namespace) -> None:
    run_on_all_ranks(_evaluate, args)


def _evaluate(args: argparse.Namespace) -> None:
    from mmcdet.workflows.evaluation import EvaluationOptions, run_evaluation

    names = (field.name for field in dataclasses.fields(EvaluationOptions))
    run_evaluation(EvaluationOptions(**{name: getattr(args, name) for name in names}))
