"""Data sets as they are stored: one JSON record per image, in a memory-mapped file.

Every process on a machine shares that one copy, so loader workers add no memory.
"""

import itertools
import json
import mmap
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from mmcdet.data.files import index_cache
from mmcdet.utils.files import digest

INDEX_VERSION = 10  # raise it when records change meaning
RECORDS_PER_WRITE = 256


class Annotation(TypedDict):
    name: str
    bbox: list[float]  # x, y, width, height in pixels
    area: float
    crowd: bool  # Open Images: group-of
    mask: NotRequired[list[list[float]] | dict[str, Any]]  # COCO's polygons, or its RLE
    score: NotRequired[float]  # of a model's label
    certainty: NotRequired[float]  # of a model's label: how likely it is to be right


class Record(TypedDict):
    id: int | str  # the data's own
    file: str  # below the data set's image folder
    span: NotRequired[list[int]]  # offset and length of the picture's bytes, if `file` is a tar
    size: NotRequired[list[int]]  # height, width; of boxes, those that they were drawn on
    objects: NotRequired[list[Annotation]]
    verified: NotRequired[list[str]]  # LVIS, Open Images: looked for, besides those with boxes
    partial: NotRequired[list[str]]  # LVIS: classes of which some objects have no box
    # Only where a model made the boxes: the classes that it was asked for, or None for them all.
    asked: NotRequired[list[str] | None]
    named: NotRequired[list[str]]  # of a picture to be labelled: the classes in its captions
    captions: NotRequired[list[str]]
    mentions: NotRequired[list[list[Any]]]  # per caption, its `Mention`s


class Category(TypedDict):
    id: int | str
    name: str
    frequency: NotRequired[str]  # LVIS: r, c or f
    synonyms: NotRequired[list[str]]
    images: NotRequired[int]  # that have a box of it
    boxes: NotRequired[int]


class Labeller(TypedDict):
    """A model that made labels, and what it had seen."""

    weights: str
    trained_on: list[str]
    boxes_of: list[str] | None  # the classes that it had true boxes of; None: unknown
    pretrained_detector: str | None


class RecordFile:
    """Layout: the records, a header, the int64 offsets of those, and the number of records.

    The name of `path` is a digest of all that, so it changes when the data does, and only then.
    """

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path = path
        self._content = content  # if the cache could not take it

    @classmethod
    def cached(
        cls, key: Any, build: Callable[[], tuple[Iterable[Record], dict[str, Any]]]
    ) -> "RecordFile":
        """The file for `key`. `build` gives records and a header, which is read after them."""
        name = digest(INDEX_VERSION, key)
        return cls(*(index_cache.find(name) or index_cache.store(name, _laid_out(*build()))))

    @cached_property
    def header(self) -> dict[str, Any]:
        return self._decode(len(self))

    def __len__(self) -> int:
        return len(self._offsets) - 2

    def __getitem__(self, index: int) -> Record:
        return self._decode(range(len(self))[index])

    def __iter__(self) -> Iterator[Record]:
        return map(self._decode, range(len(self)))

    def evenly_spaced(self, count: int) -> list[int]:
        """The indices of up to `count` records."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).astype(int).tolist()

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "_content": self._content}  # a spawned worker maps it again

    @cached_property
    def _bytes(self) -> mmap.mmap | bytes:
        if self._content is not None:
            return self._content
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    @cached_property
    def _offsets(self) -> np.ndarray:
        count = array("q", self._bytes[-8:])[0] + 2
        return np.frombuffer(self._bytes, np.int64, count, len(self._bytes) - 8 * (count + 1))

    def _decode(self, index: int) -> Any:
        return json.loads(self._bytes[self._offsets[index] : self._offsets[index + 1]])


def _laid_out(records: Iterable[Record], header: dict[str, Any]) -> Iterator[bytes]:
    offsets = array("q", [0])
    for batch in itertools.batched(itertools.chain(records, [None]), RECORDS_PER_WRITE):
        encoded = [_encode(header if record is None else record) for record in batch]
        for own in encoded:
            offsets.append(offsets[-1] + len(own))
        yield b"".join(encoded)
    yield offsets.tobytes() + array("q", [len(offsets) - 2]).tobytes()


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Dataset:
    name: str
    images: Path
    records: RecordFile

    @property
    def novel(self) -> list[str]:
        """Classes whose boxes are never trained on, and are scored apart."""
        return self.records.header.get("novel", [])

    @property
    def categories(self) -> list[Category]:
        return self.records.header.get("categories", [])

    @property
    def class_names(self) -> list[str]:
        return [category["name"] for category in self.categories]

    @property
    def labellers(self) -> list[Labeller] | None:
        """The model that made its boxes, and those that taught that one. None for true boxes."""
        return self.records.header.get("labellers")

    @property
    def has_masks(self) -> bool:
        return self.records.header.get("has_masks", False)

    @property
    def digest(self) -> str:
        return self.records.path.stem

    def path_of(self, record: Record) -> Path:
        return self.images / record["file"]
