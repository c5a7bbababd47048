"""Which samples a step holds: a function of (seed, step) alone. Ranks only divide it."""

import bisect
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mmcdet.data.canvas import Canvas, on_canvases
from mmcdet.data.files.images import UnreadableImage
from mmcdet.data.records import Dataset, Record
from mmcdet.data.samples import Sample, SampleMaker
from mmcdet.data.views.shapes import ShapeGroups, StepShapes
from mmcdet.utils.compat import WORKERS
from mmcdet.utils.seeds import derive_seed

MAX_REPLACEMENT_TRIES = 20


@dataclass(frozen=True, eq=False)
class Source:
    """One kind of supervision."""

    name: str
    datasets: Sequence[Dataset]
    make_sample: SampleMaker
    batch_size: int  # over all ranks
    micro_batch_size: int = 0  # 0: a rank's whole share at once
    repeats: np.ndarray | None = None  # how often an epoch shows each image, on average
    shapes: ShapeGroups | None = None  # without them, a step takes pictures of any shapes

    def __len__(self) -> int:
        return sum(len(dataset.records) for dataset in self.datasets)

    @functools.cached_property
    def epoch_size(self) -> int:
        return len(self) if self.repeats is None else round(self.repeats.sum())

    @property
    def batches_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.batch_size)

    def __getitem__(self, index: int) -> tuple[Dataset, Record]:
        starts = [0, *itertools.accumulate(len(dataset.records) for dataset in self.datasets)]
        which = bisect.bisect_right(starts, index) - 1
        return self.datasets[which], self.datasets[which].records[index - starts[which]]


@dataclass
class Share:
    """One rank's part of one source's batch."""

    source: str
    seed: int  # the same on every rank
    batch_size: int
    micro_batch_size: int
    canvases: list[Canvas]  # none holds more than a micro-batch
    unreadable: list[str]  # one message for each image that was replaced
    # With more ranks than samples, a spare rank runs one sample only to learn the outputs' shapes.
    is_stand_in: bool = False

    @property
    def samples(self) -> list[Sample]:
        return sorted(itertools.chain(*self.canvases), key=lambda sample: sample.position)

    def pin_memory(self) -> "Share":
        """PyTorch's loader calls this."""
        return dataclasses.replace(self, canvases=[canvas.pinned() for canvas in self.canvases])


def loader(
    batches: torch.utils.data.Dataset, order: Iterable[Any], num_workers: int, **options: Any
) -> torch.utils.data.DataLoader:
    """Of `batches[key]`, a list, for each key in `order`. At most one worker for each core."""
    num_workers = min(num_workers, os.cpu_count() or 1)
    return torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        sampler=order,
        num_workers=num_workers,
        multiprocessing_context=WORKERS if num_workers else None,
        collate_fn=list,
        **options,
    )


def share_of(total: int, rank: int, world_size: int) -> range:
    return range(total * rank // world_size, total * (rank + 1) // world_size)


@functools.lru_cache(maxsize=6)
def _epoch_order(seed: int, source: Source, epoch: int) -> np.ndarray:
    rng = np.random.default_rng(derive_seed(seed, source.name, "epoch", epoch))
    indices = np.arange(source.epoch_size, dtype=np.int32)
    if source.repeats is not None:  # evenly spaced draws round each image's count up or down
        ends = source.repeats.cumsum()
        indices = ends.searchsorted((indices + rng.random()) * ends[-1] / len(indices))
    order = rng.permutation(indices)
    if source.shapes is not None:
        first = -epoch * source.epoch_size % source.batch_size  # these end the last epoch's batch
        order[first:] = source.shapes.arranged(order[first:], source.batch_size, rng)
    return order


class Steps(torch.utils.data.Dataset):
    """`steps[i]` is this rank's share of each source in step i."""

    def __init__(
        self,
        sources: Sequence[Source],
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        alternate: bool = False,
    ) -> None:
        self.sources = sources
        self.seed = seed
        self.rank = rank
        self.world_size = world_size
        self.alternate = alternate
        # When sources alternate, each one's batches lie evenly spread over the epoch.
        counts = [source.batches_per_epoch for source in sources]
        turns = np.concatenate([(np.arange(n) + 0.5) / n for n in counts]).argsort(kind="stable")
        self._source_by_turn = np.repeat(np.arange(len(counts)), counts)[turns]
        self._batch_by_turn = np.concatenate([np.arange(n) for n in counts])[turns]
        self.per_epoch = sum(counts) if alternate else max(counts)

    def __getitem__(self, step: int) -> list[Share]:
        if not self.alternate:
            return [self.share(source, step) for source in self.sources]
        epoch, turn = divmod(step, self.per_epoch)
        source = self.sources[int(self._source_by_turn[turn])]
        batch = epoch * source.batches_per_epoch + int(self._batch_by_turn[turn])
        return [self.share(source, batch)]

    def share(self, source: Source, batch: int) -> Share:
        positions = share_of(source.batch_size, self.rank, self.world_size)
        seed, indices = derive_seed(self.seed, source.name, batch), self._indices(source, batch)
        step = source.shapes.of_step(indices, seed) if source.shapes else StepShapes(seed)
        unreadable: list[str] = []
        samples = []
        for position in positions or [0]:
            own_seed = derive_seed(seed, position)
            if sample := _readable_sample(source, indices[position], own_seed, step, unreadable):
                sample.position = position
                samples.append(sample)
        canvases = [canvas for _, canvas in on_canvases(samples, most=source.micro_batch_size)]
        sizes = source.batch_size, source.micro_batch_size
        return Share(source.name, seed, *sizes, canvases, unreadable, not positions)

    def _indices(self, source: Source, batch: int) -> list[int]:
        """Of the whole batch's images."""
        draws = range(batch * source.batch_size, (batch + 1) * source.batch_size)
        places = (divmod(draw, source.epoch_size) for draw in draws)
        return [int(_epoch_order(self.seed, source, epoch)[offset]) for epoch, offset in places]


def _readable_sample(
    source: Source, index: int, seed: int, step: StepShapes, unreadable: list[str]
) -> Sample | None:
    """The engine counts the replacements, and stops the run if there are too many."""
    for attempt in range(MAX_REPLACEMENT_TRIES):
        try:
            return source.make_sample(*source[index], seed, step)
        except UnreadableImage as error:
            unreadable.append(str(error))
            index = derive_seed(seed, "replacement", attempt) % len(source)
    return None
