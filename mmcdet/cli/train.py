"""Train on your own files or from a config, score the model, and write a report."""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from mmcdet.cli.process import add_launch_arguments, add_overrides, class_list, run_on_all_ranks
from mmcdet.utils.hub import DEFAULT_WEIGHTS

if TYPE_CHECKING:
    from detectron2.config import CfgNode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    own = parser.add_argument_group("your own data (no config is needed)")
    own.add_argument("--boxes", metavar="X", help="a COCO file, or a folder of YOLO or VOC labels")
    own.add_argument("--images", metavar="DIR", help="the pictures of --boxes, or those to label")
    own.add_argument(
        "--captions",
        metavar="X",
        help="COCO JSON, CSV, TSV or JSON Lines; or a folder or tar with a .txt for each picture",
    )
    own.add_argument(
        "--caption-images", metavar="DIR", help="the pictures of a captions file; default: --images"
    )
    own.add_argument(
        "--novel", type=class_list, metavar="A,B", help="classes to learn without their boxes"
    )
    own.add_argument("--val-boxes", metavar="X", help="default: some pictures are held out")
    own.add_argument("--val-images", metavar="DIR", help="default: --images")
    own.add_argument(
        "--weights",
        metavar="W",
        help=f"a checkpoint or an OWL to start from; default: {DEFAULT_WEIGHTS}",
    )
    own.add_argument(
        "--classes",
        type=class_list,
        metavar="A,B",
        help="classes that a model labels --images with",
    )
    own.add_argument("--labeller", metavar="W", help=f"that model; default: {DEFAULT_WEIGHTS}")
    parser.add_argument("--config-file", metavar="F", help="a path, or a name like quick/demo.yaml")
    parser.add_argument("--output", metavar="DIR", help="the same as OUTPUT_DIR DIR")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="go on from the folder's checkpoints")
    mode.add_argument("--overwrite", action="store_true", help="replace the run in the folder")
    parser.add_argument(
        "--eval-only",
        action="store_true",
        help="score MODEL.WEIGHTS, or with --resume the run's final model, into OUTPUT_DIR/eval",
    )
    add_launch_arguments(parser)
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    run_on_all_ranks(_train, args)


def config_of(args: argparse.Namespace) -> "CfgNode":
    from mmcdet.workflows.own_data import OwnFiles, training_config

    overrides = ["OUTPUT_DIR", args.output] * bool(args.output) + args.overrides
    files = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(OwnFiles)}
    return training_config(OwnFiles(**files), args.config_file, overrides)


def _train(args: argparse.Namespace) -> None:
    from mmcdet.checkpoints.imagenet import read_imagenet_weights
    from mmcdet.workflows.experiment import evaluate_only, run_experiment

    cfg = config_of(args)
    if not args.eval_only:
        run_experiment(cfg, args.resume, args.overwrite)
        return
    weights = Path(cfg.OUTPUT_DIR) / "model_final.pth"
    # As in Detectron2, --resume asks for the run's own. So do weights that are only a backbone's.
    given = "" if args.resume or cfg.MODEL.WEIGHTS.endswith(".pkl") else cfg.MODEL.WEIGHTS
    if given and read_imagenet_weights(given) is None:
        weights = Path(given)
    evaluate_only(cfg, weights)
