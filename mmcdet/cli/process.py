"""What every command's process needs: its ranks, logging, and errors without a traceback."""

import argparse
import contextlib
import ctypes
import functools
import io
import logging
import os
import platform
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from mmcdet.utils.errors import UserError
from mmcdet.utils.files import NO_ROOM
from mmcdet.utils.hub import DEFAULT_WEIGHTS, is_pretrained

if TYPE_CHECKING:
    from mmcdet.inference.detector import Classes, Detector

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@contextlib.contextmanager
def reporting_user_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # whoever read the output has stopped, as `head` does
        sys.exit(1)
    except OSError as error:
        if error.strerror is None:
            raise
        if error.errno in NO_ROOM:
            sys.exit(
                f"error: cannot write {error.filename or 'a file'}: {error.strerror}. "
                "Make room on its disk, or write to another."
            )
        sys.exit(
            f"error: {error.filename or 'a file'}: {error.strerror}. Check the path and its disk."
        )
    except KeyboardInterrupt:
        sys.exit(130)


class StoreOnce(argparse.Action):
    """In place of argparse's default action, which lets a second value replace the first."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if option_string and vars(self).setdefault("first", values) != values:
            raise UserError(
                f"{self.option_strings[0]} is given twice, but takes one value. Leave one out."
            )
        setattr(namespace, self.dest, values)


def class_list(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def name_or_mapping(text: str) -> Any:
    try:
        return yaml.safe_load(text) if text.startswith("{") else text
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"not a YAML mapping: {error}") from error


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config keys to replace")


def add_weights(parser: Any) -> None:
    parser.add_argument(
        "--weights",
        type=Path,
        default=Path(DEFAULT_WEIGHTS),
        metavar="W",
        help="a checkpoint, or an OWL's Hugging Face name or folder; default: %(default)s",
    )


def add_detector_arguments(parser: argparse.ArgumentParser, device: str | None = None) -> None:
    """With a `device`, the user has no choice of it."""
    add_weights(parser)
    parser.add_argument(
        "--classes", type=class_list, metavar="A,B", help="any names; default: those trained on"
    )
    parser.add_argument(
        "--examples",
        type=Path,
        metavar="X",
        help="more classes, shown by a few boxes or by a subfolder of crops for each",
    )
    parser.add_argument(
        "--example-images", type=Path, metavar="DIR", help="default: beside those boxes"
    )
    parser.add_argument(
        "--threshold", type=float, metavar="T", help="default: the one fitted on validation data"
    )
    parser.add_argument(
        "--set", nargs=2, action="extend", default=[], metavar=("KEY", "VALUE"), help="a config key"
    )
    if device is None:
        parser.add_argument("--device", help="such as cpu or cuda:1; default: the best one present")
    parser.set_defaults(device=device or "auto")


def load_detector(args: argparse.Namespace) -> tuple["Detector", "Classes | None"]:
    """With the classes to ask it for."""
    from mmcdet.inference.detector import Detector
    from mmcdet.inference.examples import read_examples

    prepare_process(quiet=False)
    classes = args.classes
    if args.examples:
        classes = dict.fromkeys(classes or ()) | read_examples(args.examples, args.example_images)
    elif args.example_images:
        raise UserError("--example-images needs --examples.")
    elif not classes and is_pretrained(args.weights):  # before any download
        raise UserError('Say what to find, as in --classes "person,red umbrella".')
    return Detector.load(args.weights, args.device, args.set), classes


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several GPUs (or start the command with torchrun)")
    group.add_argument("--num-gpus", type=int, default=1, metavar="N", help="on each machine")
    group.add_argument("--num-machines", type=int, default=1, metavar="N")
    group.add_argument("--machine-rank", type=int, default=0, metavar="I")
    group.add_argument("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT")


def run_on_all_ranks(main: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    from mmcdet.utils.distributed import launch

    if min(args.num_gpus, args.num_machines) < 1 or not 0 <= args.machine_rank < args.num_machines:
        raise UserError("--num-gpus and --num-machines count from 1, and --machine-rank from 0.")
    rank_main = functools.partial(_run_rank, main, args)
    launch(rank_main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


def _run_rank(main: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    from mmcdet.utils.distributed import is_main

    prepare_process(quiet=not is_main())
    with reporting_user_errors():
        main(args)


class _Console(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            return super().handleError(record)
        # The reader has stopped, as `head` does, or its disk is full. The work goes on.
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return None


def prepare_process(quiet: bool) -> None:
    from detectron2.utils.file_io import PathManager

    if isinstance(sys.stdout, io.TextIOWrapper):  # class names may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    PathManager.set_logging(False)  # iopath's telemetry, which prints a traceback when it fails
    logger = logging.getLogger("mmcdet")
    logger.handlers = [logging.NullHandler() if quiet else _Console(sys.stdout)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, which then zeroes them again for each layer."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # larger blocks would fragment the heap
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
