"""Steps for the trainer. Each is loaded, and announced to all ranks, while the one before runs."""

import contextlib
import signal
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mmcdet.data.samples import SampleText
from mmcdet.data.steps import Share, Steps, loader
from mmcdet.utils import distributed
from mmcdet.utils.ahead import read_ahead

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class Announcement:
    """What ranks tell each other of a source's batch, by `Sample.position`."""

    texts: list[SampleText]
    files: list[str]
    unreadable: list[str]


@dataclass
class Step:
    shares: Sequence[Share]  # this rank's
    batches: list[Announcement]  # over all ranks, one for each share
    stop_signal: int = 0  # the highest that any rank has caught


def announce(shares: Sequence[Share], stop_signal: int = 0) -> Step:
    own = []
    for share in shares:
        samples = [] if share.is_stand_in else share.samples
        texts, files = [s.text for s in samples], [s.file for s in samples]
        own.append(Announcement(texts, files, share.unreadable))
    signals, by_rank = zip(*distributed.gather((stop_signal, own), ahead=True), strict=True)
    batches = [
        Announcement(
            [text for part in parts for text in part.texts],
            [file for part in parts for file in part.files],
            [message for part in parts for message in part.unreadable],
        )
        for parts in zip(*by_rank, strict=True)
    ]
    return Step(shares, batches, max(signals))


def feed(
    steps: Steps,
    numbers: Iterable[int],
    num_workers: int,
    device: torch.device,
    stop_signal: Callable[[], int],
) -> Generator[Step]:
    pin = device.type == "cuda"
    loaded: Any = iter(
        loader(steps, numbers, num_workers, pin_memory=pin, worker_init_fn=_ignore_stop_signals)
    )
    announced = (announce(shares, stop_signal()) for shares in loaded)
    with contextlib.ExitStack() as stack:
        if num_workers:
            stack.callback(loaded._shutdown_workers)  # now, since no signal ends them
        yield from read_ahead(announced) if num_workers else announced


def _ignore_stop_signals(worker: int) -> None:
    """A scheduler or a terminal signals every process, and a worker's death would abort the save.
    A worker still ends by itself when its parent does."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
