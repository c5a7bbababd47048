"""Measure speed and memory, against stock Detectron2 where it can do the same work."""

import argparse
import concurrent.futures
import importlib
import multiprocessing
import os
import platform
import tempfile
from pathlib import Path
from typing import Any

from mmcdet.cli.process import add_overrides, prepare_process
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import write_json

# Each with its module in mmcdet.benchmarks, and whether it would take hours without a GPU.
BENCHMARKS = {
    "start_up": ("plumbing", False),
    "caption_parsing": ("plumbing", False),
    "loading": ("plumbing", False),
    "checkpoints": ("plumbing", False),
    "c4_box_step": ("training", False),
    "c4_caption_step": ("training", False),
    "teacher_share": ("training", False),
    "centernet2_steps": ("training", False),
    "atss_steps": ("training", False),
    "c4_inference": ("inference", False),
    "centernet2_inference": ("inference", False),
    "atss_inference": ("inference", False),
    "default_inference": ("inference", False),
    "owl_inference": ("owl", False),
    "coco_scoring": ("scoring", False),
    "lvis_scoring": ("scoring", False),
    "pair_loss": ("scale", False),
    "fixed_ap": ("scale", False),
    "caption_index": ("index", False),
    "recipe_ovcoco": ("training", True),
    "recipe_ovlvis": ("training", True),
    "recipe_aligndet": ("training", True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", action="append", choices=BENCHMARKS, help="default: all that suit the device"
    )
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="after one warm-up")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    import torch

    from mmcdet.config import load_config

    if args.repeats < 1:
        raise UserError("--repeats must be 1 or more.")
    on_gpu = torch.cuda.is_available() and load_config(None, args.overrides).MODEL.DEVICE != "cpu"
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    report: dict[str, Any] = {"device": torch.cuda.get_device_name() if on_gpu else cpu}
    print(f"{report['device']}, PyTorch {torch.__version__}")
    names = args.only or [
        name for name, (_, is_large) in BENCHMARKS.items() if on_gpu or not is_large
    ]
    # A fresh process for each, so that peak memory is its own.
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        for name in names:
            try:
                about, report[name] = pool.submit(_measure, name, Path(folder), args).result()
            except ModuleNotFoundError as error:
                print(f"\n{name}: left out, since {error.name} is not installed.")
                continue
            figures = "\n  ".join(f"{key}: {value:.4g}" for key, value in report[name].items())
            print(f"\n{name}: {about}\n  {figures}", flush=True)
            if args.json:
                write_json(args.json, report, indent=1)


def _measure(name: str, folder: Path, args: argparse.Namespace) -> tuple[str, dict[str, float]]:
    from mmcdet.benchmarks.training import Bench

    os.environ["MMCDET_CACHE"] = str(folder)
    prepare_process(quiet=True)
    measure = getattr(importlib.import_module(f"mmcdet.benchmarks.{BENCHMARKS[name][0]}"), name)
    return measure.__doc__, measure(Bench(folder, args.overrides, args.repeats))
