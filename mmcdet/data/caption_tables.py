"""Captions in rows that name their picture: CSV, TSV and JSON Lines."""

import contextlib
import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from mmcdet.data.images import IMAGE_SUFFIXES
from mmcdet.data.records import Record
from mmcdet.errors import UserError
from mmcdet.files import text_lines

# The first that a file has is used.
PICTURE_COLUMNS = (
    "filename", "filepath", "imagepath", "imagefile", "imagename", "image", "img", "file", "path",
    "picture", "photo",
)  # fmt: skip
CAPTION_COLUMNS = ("caption", "captions", "text", "description", "sentence", "comment", "title")
DELIMITERS = "\t,;|"
HEADER_LINES = 10  # a title may stand above the header
_TSV_FIELD = re.compile(r'\t(?: *"((?:[^"]|"")*+)"[ \r\n]*(?=\t|\Z)|([^\t]*))')  # quoted, or not

Rows = Iterator[tuple[str, Any]]  # a picture, and a caption or a list of them


def is_caption_table(path: Path) -> bool:
    """A .tsv or .txt file may also be Conceptual Captions' list, which has URLs for pictures."""
    suffix = path.suffix.lower()
    return suffix in (".csv", ".jsonl", ".ndjson") or (
        suffix in (".tsv", ".txt") and _layout(path) is not None
    )


def read_caption_table(path: Path, images: Path, tally: Counter[str]) -> Iterator[Record]:
    """A picture may have several rows. Those whose picture is gone are counted in `tally`."""
    rows = _json_rows(path) if path.suffix.lower() in (".jsonl", ".ndjson") else _csv_rows(path)
    captions: dict[str, list[str]] = {}
    for picture, texts in rows:
        own = captions.setdefault(picture.strip().replace("\\", "/"), [])
        own += filter(None, (" ".join(text.split()) for text in texts))
    for number, (picture, own) in enumerate(captions.items(), start=1):
        if not os.path.isfile(images / picture):  # noqa: PTH113 - Path's raises on a long name
            tally["missing"] += 1
        elif not own:
            tally["uncaptioned"] += 1
        else:
            yield Record(id=number, file=picture, captions=own)


def _column(names: Iterable[str], known: Sequence[str]) -> int | None:
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    return next((plain.index(name) for name in known if name in plain), None)


def _is_picture(field: str) -> bool:
    return "://" not in field and PurePosixPath(field.strip()).suffix.lower() in IMAGE_SUFFIXES


def _layout(path: Path) -> tuple[str, int, int, int] | None:
    """The delimiter, the picture's and the caption's column, and the lines before the first row."""
    with contextlib.closing(text_lines(path)) as lines:
        for number, line in zip(range(HEADER_LINES), lines, strict=False):
            if "://" in line and path.suffix.lower() != ".csv":
                return None
            for delimiter in DELIMITERS:
                fields = [field.strip(' "\r\n') for field in line.split(delimiter)]
                picture, caption = (_column(fields, k) for k in (PICTURE_COLUMNS, CAPTION_COLUMNS))
                if picture is not None and caption is not None:
                    return delimiter, picture, caption, number + 1
            for delimiter in DELIMITERS:  # no header: a picture, then its caption
                first, found, _ = line.partition(delimiter)
                if found and _is_picture(first.strip('"')) and not set(first) & set(DELIMITERS):
                    return delimiter, 0, 1, number
    return None


def _csv_rows(path: Path) -> Rows:
    layout = _layout(path)
    if layout is None:
        raise UserError(f"{path} needs a header with the columns file_name and caption.")
    delimiter, picture, caption, skipped = layout
    lines, width = text_lines(path), 2
    for _ in range(skipped):
        width = len(next(lines).split(delimiter))
    has_two_columns = width <= 2 and caption == 1
    # Tab-separated files quote nothing or come from a spreadsheet, and a row is always one line.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = (split_tsv_row(line) for line in lines) if delimiter == "\t" else reader
    try:
        for number, row in enumerate(rows, start=skipped + 1):
            if not "".join(row).strip():
                continue
            if has_two_columns and (row[1:] or _is_picture(row[0])):  # any comma is the caption's
                row = [row[0], f"{delimiter} ".join(filter(None, row[1:]))]
            if len(row) <= max(picture, caption) or "".join(row[max(width, 2) :]).strip():
                raise UserError(
                    f"{path}, row {number} has {len(row)} fields, and the header has {width}. "
                    "Keep each row on one line, and quote a caption that holds the separator."
                )
            yield row[picture], [row[caption]]
    except csv.Error as error:
        raise UserError(
            f"{path}, line {skipped + reader.line_num}: {error}. Close each quoted caption, and "
            "double the quotes inside it."
        ) from error


def split_tsv_row(line: str) -> list[str]:
    """A quote may open and never close, which would make `csv` eat the rows after it."""
    return [
        quoted.replace('""', '"') or plain.strip()
        for quoted, plain in _TSV_FIELD.findall(f"\t{line}")
    ]


def _json_rows(path: Path) -> Rows:
    for number, line in enumerate(text_lines(path), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            picture, texts = (
                list(row.values())[_column(row, known)]  # type: ignore[index]
                for known in (PICTURE_COLUMNS, CAPTION_COLUMNS)
            )
            texts = texts if isinstance(texts, list) else [texts or ""]
            if not all(isinstance(value, str) for value in [picture, *texts]):
                raise TypeError
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(
                f'{path}, line {number}: expected {{"file_name": "a.jpg", "caption": "..."}}.'
            ) from error
        yield picture, texts
