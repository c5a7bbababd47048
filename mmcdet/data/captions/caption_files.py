"""Telling which format a data set's captions are in."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.captions import caption_tables, web
from mmcdet.data.files.listing import stamp
from mmcdet.data.files.picture_names import PictureFinder
from mmcdet.data.formats import coco
from mmcdet.data.formats.registered import registered_captions, registered_records
from mmcdet.data.records import Record
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import file_digest

TSV_SUFFIXES = (".tsv", ".txt", ".token")
TABLE_SUFFIXES = (".csv", *TSV_SUFFIXES, *caption_tables.JSON_LINES)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
HUGGING_FACE_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")

# It counts the pairs that it leaves out, and adds to the list what the user should know.
Reader = Callable[[Counter[str], list[str]], Iterable[Record]]


def open_captions(spec: DataSpec) -> tuple[Any, Reader]:
    """A cache key that changes with the files, and a function that reads them."""
    if name := spec.registered:
        return registered_records(name).path.name, lambda *_: registered_captions(name)
    path, images = Path(spec.captions), Path(spec.images)
    path = next((path / name for name in HUGGING_FACE_TABLES if (path / name).is_file()), path)
    suffix = path.suffix.lower()
    if path.is_dir() or suffix == ".tar":
        state = [web.shards_state(path), str(images.absolute())]
        return state, lambda tally, _: web.read_shards(path, images, tally)
    if suffix in WORKBOOK_SUFFIXES:
        raise UserError(
            f"{path}: {suffix} files are not read. Save the table as CSV UTF-8, with the columns "
            "file_name and caption."
        )
    if suffix not in TABLE_SUFFIXES and (spec.exact_names or not spec.images):
        return file_digest(path), lambda *_: coco.read_captions(path)
    finder = PictureFinder(images)
    state = [file_digest(path), stamp(images, finder.names)]
    if suffix not in TABLE_SUFFIXES:
        return state, lambda tally, _: _read_coco(path, finder, tally)
    if suffix in TSV_SUFFIXES and caption_tables.is_url_list(path):
        return state, lambda tally, _: web.read_tsv(path, images, finder.names, tally)
    return state, lambda tally, notes: _read_table(path, finder, tally, notes)


def _read_coco(path: Path, finder: PictureFinder, tally: Counter[str]) -> Iterator[Record]:
    @functools.lru_cache(maxsize=1)  # one picture may have a run of entries
    def present(written: str) -> str | None:
        found = finder.find(written, path)
        with contextlib.suppress(OSError):
            return found if found and (finder.images / found).stat().st_size else None
        return None

    for record in coco.read_captions(path):
        if picture := present(record["file"]):
            yield record | {"file": picture}
        else:
            tally["missing"] += 1


def _read_table(
    path: Path, finder: PictureFinder, tally: Counter[str], notes: list[str]
) -> Iterator[Record]:
    by_picture: dict[str, list[str]] = {}
    for written, captions in caption_tables.read_caption_table(path, notes).items():
        if picture := finder.find(written, path):
            by_picture.setdefault(picture, []).extend(captions)
        else:
            tally["missing"] += 1
    for number, (picture, captions) in enumerate(by_picture.items(), start=1):
        yield from web.pair(number, finder.images, picture, captions, tally)


def no_pairs(spec: DataSpec) -> UserError:
    path = Path(spec.captions)
    tables = [table for name in HUGGING_FACE_TABLES for table in sorted(path.glob(f"*/{name}"))]
    advice = f"Give one split's folder: {tables[0].parent}" if tables else "See datasets/README.md"
    return UserError(f"{path} has no caption with a picture in {spec.images}. {advice}.")
