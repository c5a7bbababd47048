"""Clocks and memory gauges."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch


def peak_gb(device: torch.device) -> float:
    """On the CPU, of the whole process since it began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def seconds_of(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def race(
    runners: Mapping[str, Callable[[], Any]], device: torch.device, repeats: int
) -> dict[str, float]:
    """Median seconds of each, taken in turn after a warm-up, and `stock` over `ours`."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    peaks = {}
    for _ in range(1 + repeats):
        for name, work in runners.items():
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(device)
            times[name].append(seconds_of(work, device))
            if device.type == "cuda":
                peaks[f"{name} GB"] = peak_gb(device)
    results = {f"{name} s": statistics.median(taken[1:]) for name, taken in times.items()}
    if "stock" in runners:
        results["ratio"] = results["stock s"] / results["ours s"]
    return results | peaks
