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
ARITHMETIC = re.compile(r"convolution|aten::(mm|bmm|addmm|baddbmm)$|scaled_dot_product")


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
    warm_up: bool = True,
) -> dict[str, float]:
    """Median seconds and peak memory of each, taken in turn, and `stock` over `ours`."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    peaks = {}
    for _ in range(warm_up + repeats):
        for name, work in runners.items():
            _reset_peak(device)
            times[name].append(seconds_of(work, device))
            peaks[f"{name} GB"] = peak_gb(device)
    results = {f"{name} s": statistics.median(taken[warm_up:]) for name, taken in times.items()}
    if {"ours", "stock"} <= runners.keys():
        results["ratio"] = results["stock s"] / results["ours s"]
    return results | peaks


def arithmetic_percent(work: Callable[[], Any]) -> float:
    """How much of the wall time on a CPU goes to convolutions and matrix products."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        seconds = seconds_of(work, CPU)
    operators = [entry for entry in profile.key_averages() if ARITHMETIC.search(entry.key)]
    return 100 * sum(entry.self_cpu_time_total for entry in operators) / 1e6 / seconds
