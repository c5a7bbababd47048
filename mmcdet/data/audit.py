"""Looking a data set's pictures and boxes over before a run."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from mmcdet.data.files.images import UnreadableImage
from mmcdet.data.files.listing import stamp
from mmcdet.data.records import Dataset, Record, RecordFile
from mmcdet.data.samples import picture_bytes, picture_name, read_record_image
from mmcdet.utils.errors import UserError

MOST_DECODED = 20_000  # of a larger data set, so many pictures are decoded, evenly spaced
EDGE_TOLERANCE = 2  # pixels
FAULTS_SHOWN = 5


@dataclass
class Audit:
    counts: Counter[str] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)
    bad_boxes: list[str] = field(default_factory=list)


def audit_pictures(dataset: Dataset) -> Audit:
    audit = Audit()
    for record in dataset.records:
        objects, name = record.get("objects", []), picture_name(dataset, record)
        audit.counts.update(images=1, boxes=len(objects), captions=len(record.get("captions", [])))
        height, width = record.get("size", (np.inf, np.inf))
        for x, y, w, h in (box["bbox"] for box in objects):
            if min(w, h) <= 0 or max(-x, -y, x + w - width, y + h - height) > EDGE_TOLERANCE:
                audit.bad_boxes.append(f"{name}: {[x, y, w, h]}")
    indices = dataset.records.evenly_spaced(MOST_DECODED)
    audit.unreadable = _unreadable(dataset, indices)
    audit.counts.update({"classes": len(dataset.categories), "pictures decoded": len(indices)})
    return audit


def check_test_pictures(dataset: Dataset) -> None:
    """Scoring needs every picture, so a fault should show before training. A pass is cached."""

    def check() -> tuple[list[Record], dict[str, Any]]:
        if faults := _unreadable(dataset, range(len(dataset.records))):
            raise UserError(
                f"{dataset.name} could not be scored: {len(faults):,} of its pictures are "
                "unreadable.\n  " + "\n  ".join(faults[:FAULTS_SHOWN])
            )
        return [], {}

    files = stamp(dataset.images, (record["file"] for record in dataset.records))
    RecordFile.cached(["readable", dataset.records.path.name, files], check)


def _unreadable(dataset: Dataset, indices: Sequence[int]) -> list[str]:
    def fault_of(index: int) -> str:
        try:
            read_record_image(dataset, dataset.records[index])
        except UnreadableImage as error:
            return str(error)
        return ""

    with ThreadPoolExecutor() as pool:
        faults = tqdm(pool.map(fault_of, indices), dataset.name, len(indices), False, disable=None)
        return list(filter(None, faults))


def twins(test: Dataset, training: Dataset) -> Iterator[tuple[int, Record]]:
    """Each training picture's index with the test record that has its very bytes, if any does."""
    by_length: dict[int, list[Record]] = {}
    for record in test.records:
        by_length.setdefault(_length(test, record), []).append(record)
    by_length.pop(0, None)

    @functools.cache  # uncompressed pictures may all have one length
    def by_content(length: int) -> dict[bytes, list[Record]]:
        groups: dict[bytes, list[Record]] = {}
        for record in by_length[length]:
            groups.setdefault(_content(test, record), []).append(record)
        return groups

    for index, record in enumerate(training.records):
        if (length := _length(training, record)) in by_length:
            for twin in by_content(length).get(_content(training, record), ()):
                yield index, twin


def shared_pictures(test: Dataset, training: Dataset) -> list[str]:
    return sorted({picture_name(test, twin) for _, twin in twins(test, training)})


def _content(dataset: Dataset, record: Record) -> bytes:
    return hashlib.sha256(picture_bytes(dataset, record)).digest()


def _length(dataset: Dataset, record: Record) -> int:
    try:
        return record["span"][1] if "span" in record else dataset.path_of(record).stat().st_size
    except OSError:
        return 0
