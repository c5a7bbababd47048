"""Runs a command of mmcdet, in the environment that `make env` built if this one lacks it."""

import importlib.util
import os
import sys
from pathlib import Path

OWN_PYTHON = Path(__file__).resolve().parents[1] / ".conda/bin/python"


def launch(command: str) -> None:
    if importlib.util.find_spec("mmcdet") is None:
        if not OWN_PYTHON.exists():
            sys.exit("error: mmcdet is not installed. Run `make env` first.")
        os.execv(OWN_PYTHON, [str(OWN_PYTHON), "-m", "mmcdet", command, *sys.argv[1:]])
    from mmcdet.cli import main

    main([command, *sys.argv[1:]])
