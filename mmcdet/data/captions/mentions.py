"""Parsing a data set's captions: each distinct one once, and on every core if there are many."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tqdm import tqdm

from mmcdet.data.records import Record
from mmcdet.text.parser import parse_captions
from mmcdet.utils.compat import WORKERS

RECORDS_AT_ONCE = 100_000
CAPTIONS_PER_TASK = 500
CAPTIONS_PER_PROCESS = 5_000  # fewer do not repay loading spaCy
MAX_PROCESSES = 32
MAX_PARSED_CHARACTERS = 5_000  # concepts are sought in so much of a caption


def _parse(captions: Sequence[str]) -> list[Any]:
    return list(parse_captions(caption[:MAX_PARSED_CHARACTERS] for caption in captions))


def _use_one_thread() -> None:
    """There is a process for each core already."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)


def with_mentions(records: Iterable[Record]) -> Iterator[Record]:
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(
            tqdm(desc="Parsing captions", total=0, unit="caption", disable=None)
        )
        pool = None
        for window in itertools.batched(records, RECORDS_AT_ONCE):
            texts = list(dict.fromkeys(text for record in window for text in record["captions"]))
            bar.total = (bar.total or 0) + len(texts)
            wanted = min(len(texts) // CAPTIONS_PER_PROCESS, os.cpu_count() or 1, MAX_PROCESSES)
            if pool is None and wanted > 1:
                pool = stack.enter_context(ProcessPoolExecutor(wanted, WORKERS, _use_one_thread))
            parsed: list[Any] = []
            for part in (pool.map if pool else map)(
                _parse, itertools.batched(texts, CAPTIONS_PER_TASK)
            ):
                parsed += part
                bar.update(len(part))
            mentions = dict(zip(texts, parsed, strict=True))
            for record in window:
                yield record | {"mentions": [mentions[text] for text in record["captions"]]}
