"""The caption index at the size of CC3M: its size, its start-up, and the loader's memory. Linux."""

import concurrent.futures
import itertools
import multiprocessing
import os
import re
import time
import warnings
from pathlib import Path

import torch
from PIL import Image

from mmcdet.benchmarks.training import Bench
from mmcdet.config import load_config
from mmcdet.data.builtin.scenes import SHAPES
from mmcdet.data.sources import load_training_data
from mmcdet.data.steps import Steps
from mmcdet.utils.files import write_json

SIZES = (300_000, 3_000_000)
WORKERS, STEPS = 4, 600


def caption_index(bench: Bench) -> dict[str, float]:
    """Captions of CC3M's length, which repeat so that parsing takes little of the first start."""
    Image.new("RGB", (16, 16)).save(bench.folder / "000000000.jpg")
    pairs = list(itertools.permutations(SHAPES, 2))
    results = {}
    for size in SIZES:
        images = [
            {
                "id": n,
                "file_name": "000000000.jpg",
                "captions": [f"a small {a} lies next to the {b} on a wooden table"],
            }
            for n, (a, b) in zip(range(size), itertools.cycle(pairs))
        ]
        write_json(bench.folder / "captions.json", {"images": images})
        del images
        for start in ("first", "second"):
            os.sync()  # until they are on disk, the index's pages count as a worker's own
            began = time.time()
            with concurrent.futures.ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn")
            ) as pool:
                ready, memory = pool.submit(_start, bench.folder, start == "second").result()
            results[f"{size:,}: {start} start s"] = ready - began
        results |= {f"{size:,}: {name} GB": value / 1e9 for name, value in memory.items()}
    return results


def _start(folder: Path, go_on: bool) -> tuple[float, dict[str, int]]:
    """When the first step's samples were there, and bytes."""
    captions = {"images": str(folder), "captions": str(folder / "captions.json")}
    settings = ["SOLVER.SOURCES", "[captions]", "INPUT.MIN_SIZE_CAPTIONS", 16]
    data = load_training_data(load_config(None, [*settings, "DATASETS.CAPTIONS", [captions]]))
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    fork = multiprocessing.get_context("fork")  # as in a training run
    loader = torch.utils.data.DataLoader(
        Steps(data.sources, 0),
        None,
        sampler=range(2 * STEPS),
        num_workers=WORKERS,
        collate_fn=list,
        multiprocessing_context=fork,
    )
    steps = iter(loader)
    next(steps)
    ready, memory = time.time(), {"index": data.sources[0].datasets[0].records.path.stat().st_size}
    for name, count in (("early", 20), ("late", STEPS)) if go_on else ():
        for _ in range(count):
            next(steps)
        memory[f"workers' own memory, {name}"] = sum(
            _private_bytes(worker.pid) for worker in multiprocessing.active_children()
        )
    return ready, memory


def _private_bytes(pid: int | None) -> int:
    match = re.search(r"Private_Dirty:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
    return 1024 * int(match[1]) if match else 0
