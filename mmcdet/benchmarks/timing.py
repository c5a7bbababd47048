"""Clocks and memory gauges."""

import contextlib
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

CPU = torch.device("cpu")
# Linux can say and reset a process's peak memory. Elsewhere it is the peak since the process began.
STATUS, CLEAR_PEAK = Path("/proc/self/status"), Path("/proc/self/clear_refs")


def peak_gb(device: torch.device) -> float:
    """On the CPU, of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if STATUS.exists() and (match := re.search(r"VmHWM:\s*(\d+)", STATUS.read_text())):
        return 1024 * int(match[1]) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def _reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):
            CLEAR_PEAK.write_text("5")


def seconds_of(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def race(
    runners: Mapping[str, Callable[[], Any]],
    device: torch.device,
    repeats: int,
    warm_up: int = 1,
) -> dict[str, float]:
    """Mean seconds and peak memory of each, taken in turn, and `stock` over `ours`."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    peaks = {}
    for _ in range(warm_up + repeats):
        for name, work in runners.items():
            _reset_peak(device)
            times[name].append(seconds_of(work, device))
            peaks[f"{name} GB"] = peak_gb(device)
    results = {f"{name} s": statistics.fmean(taken[warm_up:]) for name, taken in times.items()}
    if {"ours", "stock"} <= runners.keys():
        results["ratio"] = results["stock s"] / results["ours s"]
    return results | peaks
