#!/usr/bin/env python3
"""The same as `mmcdet train`."""

import sys

from mmcdet.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
