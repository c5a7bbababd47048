"""Timing one side against another."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from mmcdet.utils.memory import peak_gb, reset_peak

CPU = torch.device("cpu")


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
            reset_peak(device)
            times[name].append(seconds_of(work, device))
            peaks[f"{name} GB"] = peak_gb(device)
    results = {f"{name} s": statistics.fmean(taken[warm_up:]) for name, taken in times.items()}
    if {"ours", "stock"} <= runners.keys():
        results["ratio"] = results["stock s"] / results["ours s"]
    return results | peaks
