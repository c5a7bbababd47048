"""The `mmcdet` command. Each subcommand imports PyTorch only when it runs, so --help is instant."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mmcdet.cli import (
    benchmark,
    check,
    compare,
    convert,
    demo,
    evaluate,
    export,
    import_detic,
    odinw,
    predict,
    reproduce,
    train,
)
from mmcdet.cli.process import StoreOnce, reporting_user_errors
from mmcdet.utils.errors import require_detectron2

COMMANDS = {
    "demo": demo,
    "train": train,
    "predict": predict,
    "check": check,
    "convert": convert,
    "eval": evaluate,
    "compare": compare,
    "export": export,
    "odinw": odinw,
    "reproduce": reproduce,
    "import-detic": import_detic,
    "benchmark": benchmark,
}


def run_as_program() -> None:
    """The imports make millions of lasting objects, which the collector would keep walking."""
    gc.set_threshold(200_000)
    main()
    if sys.argv[1] == "predict":  # taking PyTorch's modules apart takes as long as a picture does
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch's large tensors on huge pages
    parser = argparse.ArgumentParser(
        "mmcdet", description="Train open-vocabulary object detectors from boxes and captions."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.register("action", None, StoreOnce)
        command.add_arguments(subparser)
    # Inputs and KEY VALUE pairs may stand on both sides of an option.
    with reporting_user_errors():
        args, rest = parser.parse_known_args(argv)
    if any(word.startswith("--") for word in rest) or (
        rest and not {"overrides", "inputs"} & {*vars(args)}
    ):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if "inputs" in args:
        args.inputs += map(Path, rest)
    elif rest:
        args.overrides += rest
    with reporting_user_errors():
        require_detectron2()
        COMMANDS[args.command].run(args)
