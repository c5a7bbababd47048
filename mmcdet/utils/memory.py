"""Peak memory, of a GPU or of the process."""

import contextlib
import re
import resource
import sys
from pathlib import Path

import torch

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


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):
            CLEAR_PEAK.write_text("5")
