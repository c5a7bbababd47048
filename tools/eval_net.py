#!/usr/bin/env python3
"""The same as `mmcdet eval`."""

from _launch import launch

if __name__ == "__main__":
    launch("eval")
