"""Train every stage of a config, score each, and write a report."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mmcdet.cli.process import add_launch_arguments, add_overrides, run_on_all_ranks

if TYPE_CHECKING:
    from detectron2.config import CfgNode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-file", required=True, metavar="F", help="a path, or a name like quick/demo.yaml"
    )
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
    from mmcdet.config import load_config

    output = ["OUTPUT_DIR", args.output] if args.output else []
    return load_config(args.config_file, [*output, *args.overrides])


def _train(args: argparse.Namespace) -> None:
    from mmcdet.config import stage_config
    from mmcdet.engine.distributed import is_main
    from mmcdet.engine.imagenet import read_imagenet_weights
    from mmcdet.evaluation.report import write_report
    from mmcdet.experiment import evaluate_with_config, run_experiment

    cfg = config_of(args)
    if not args.eval_only:
        run_experiment(cfg, args.resume, args.overwrite)
        return
    weights, folder = Path(cfg.OUTPUT_DIR) / "model_final.pth", Path(cfg.OUTPUT_DIR) / "eval"
    # As in Detectron2, --resume asks for the run's own. So do weights that are only a backbone's.
    given = "" if args.resume or cfg.MODEL.WEIGHTS.endswith(".pkl") else cfg.MODEL.WEIGHTS
    if given and read_imagenet_weights(given) is None:
        weights = Path(given)
    evaluation = evaluate_with_config(stage_config(cfg, cfg.STAGES[-1]), weights, folder)
    if is_main():
        write_report(folder, {weights.name: evaluation.results}, evaluation.galleries)
