"""Score a checkpoint on ODinW's data sets, zero-shot and fine-tuned on each."""

import argparse
from pathlib import Path

from mmcdet.cli.process import add_launch_arguments, add_overrides, run_on_all_ranks
from mmcdet.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, required=True, metavar="W")
    parser.add_argument(
        "--folder",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="a set with train/, valid/ and test/; default: all in $DETECTRON2_DATASETS/odinw",
    )
    parser.add_argument("--fine-tune", action="store_true", help="also fine-tune on each set")
    parser.add_argument(
        "--config-file", default="finetune/odinw.yaml", metavar="F", help="the fine-tuning recipe"
    )
    parser.add_argument("--output", type=Path, default=Path("output/odinw"), metavar="DIR")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="go on from the folder's checkpoints")
    mode.add_argument("--overwrite", action="store_true", help="replace the results in the folder")
    add_launch_arguments(parser)
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    if (args.output / "config.yaml").exists():
        raise UserError(f"{args.output} holds a training run. Choose another --output.")
    run_on_all_ranks(_score, args)


def _score(args: argparse.Namespace) -> None:
    from mmcdet.workflows.odinw import find_sets, run_odinw

    sets, recipe = find_sets(args.folder), args.config_file if args.fine_tune else None
    run_odinw(args.weights, sets, args.output, recipe, args.overrides, args.resume, args.overwrite)
