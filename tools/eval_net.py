#!/usr/bin/env python3
"""The same as `mmcdet eval`."""

import sys

from mmcdet.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
