"""Turn one of Detic's published R50 checkpoints (C4 or CenterNet2) into one of ours."""

import argparse
from pathlib import Path

from mmcdet.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="IN.pth")
    parser.add_argument("--output", type=Path, required=True, metavar="OUT.pth")


def run(args: argparse.Namespace) -> None:
    if args.output.exists():
        raise UserError(f"{args.output} exists. Remove it, or choose another --output.")
    from mmcdet.checkpoints.detic import import_detic

    print(f"Wrote {args.output}: {import_detic(args.source, args.output)}.")
