"""Look a config's data over for faults and leaks, and time a few steps. It changes nothing."""

import argparse

from mmcdet.cli import train
from mmcdet.cli.process import run_on_all_ranks

add_arguments = train.add_arguments


def run(args: argparse.Namespace) -> None:
    run_on_all_ranks(_check, args)


def _check(args: argparse.Namespace) -> None:
    from mmcdet.workflows.check import check_experiment

    check_experiment(train.config_of(args))
