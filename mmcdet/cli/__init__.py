"""The `mmcdet` command. Each subcommand imports PyTorch only when it runs, so --help is instant."""

import argparse
import importlib.util
from collections.abc import Sequence

from mmcdet.cli import benchmark, check, demo, evaluate, import_detic, odinw, reproduce, train
from mmcdet.cli.process import reporting_user_errors
from mmcdet.errors import UserError

COMMANDS = {
    "demo": demo,
    "train": train,
    "check": check,
    "eval": evaluate,
    "odinw": odinw,
    "reproduce": reproduce,
    "import-detic": import_detic,
    "benchmark": benchmark,
}

NO_DETECTRON2 = """Detectron2 is not installed, and it is not on PyPI. Install it with either of:
  conda install -c conda-forge detectron2
  pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git"""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "mmcdet", description="Train open-vocabulary object detectors from boxes and captions."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
    # KEY VALUE pairs may stand on both sides of an option.
    args, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in args or any(word.startswith("--") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.overrides += rest
    with reporting_user_errors():
        if importlib.util.find_spec("detectron2") is None:
            raise UserError(NO_DETECTRON2)
        COMMANDS[args.command].run(args)
