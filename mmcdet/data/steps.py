"""Which samples a step holds: a function of (seed, step) alone. Ranks only divide it."""

import bisect
import functools
import itertools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mmcdet.compat import WORKERS
from mmcdet.data.images import UnreadableImage
from mmcdet.data.records import Dataset, Record
from mmcdet.data.samples import Sample, SampleMaker
from mmcdet.seeds import derive_seed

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
    samples: list[Sample]
    unreadable: list[str]  # one message for each image that was replaced
    # With more ranks than samples, a spare rank runs one sample only to learn the outputs' shapes.
    is_stand_in: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """From a loader worker, each tensor travels as an open file, of which few are allowed."""
        images = [sample.image.permute(1, 2, 0) for sample in self.samples]
        samples = [
            vars(s) | {"image": s.image.shape[1:], "boxes": s.boxes.numpy()} for s in self.samples
        ]
        pixels = torch.cat(
            [torch.zeros(0, dtype=torch.uint8), *(image.flatten() for image in images)]
        )
        return vars(self) | {"samples": samples, "pixels": pixels}

    def __setstate__(self, state: dict[str, Any]) -> None:
        images = state.pop("pixels").split(
            [3 * fields["image"].numel() for fields in state["samples"]]
        )
        for fields, image in zip(state["samples"], images, strict=False):
            fields["image"] = image.view(*fields["image"], 3).permute(2, 0, 1)
            fields["boxes"] = torch.from_numpy(fields["boxes"])
        vars(self).update(state, samples=[Sample(**fields) for fields in state["samples"]])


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
def _epoch_order(seed: int, source: Source) -> np.ndarray:
    rng, indices = np.random.default_rng(seed), np.arange(source.epoch_size, dtype=np.int32)
    if source.repeats is not None:  # evenly spaced draws round each image's count up or down
        ends = source.repeats.cumsum()
        indices = ends.searchsorted((indices + rng.random()) * ends[-1] / len(indices))
    return rng.permutation(indices)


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
        source = self.sources[self._source_by_turn[turn]]
        batch = epoch * source.batches_per_epoch + int(self._batch_by_turn[turn])
        return [self.share(source, batch)]

    def share(self, source: Source, batch: int) -> Share:
        positions = share_of(source.batch_size, self.rank, self.world_size)
        seed = derive_seed(self.seed, source.name, batch)
        share = Share(
            source.name, seed, source.batch_size, source.micro_batch_size, [], [], not positions
        )
        for position in positions or [0]:
            epoch, offset = divmod(batch * source.batch_size + position, source.epoch_size)
            order = _epoch_order(derive_seed(self.seed, source.name, "epoch", epoch), source)
            self._add_sample(share, source, int(order[offset]), position)
        return share

    def _add_sample(self, share: Share, source: Source, index: int, position: int) -> None:
        """The engine counts the replacements, and stops the run if there are too many."""
        seed = derive_seed(share.seed, position)
        for attempt in range(MAX_REPLACEMENT_TRIES):
            try:
                sample = source.make_sample(*source[index], seed)
            except UnreadableImage as error:
                share.unreadable.append(str(error))
                index = derive_seed(seed, "replacement", attempt) % len(source)
            else:
                sample.position = position
                share.samples.append(sample)
                return
