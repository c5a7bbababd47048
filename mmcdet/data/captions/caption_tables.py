"""Captions in rows that name their picture: CSV, TSV and JSON Lines."""

import ast
import contextlib
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmcdet.data.files.images import IMAGE_SUFFIXES
from mmcdet.data.files.listing import some_of, suffix_of
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import text_lines

# The first that a file has is used.
PICTURE_COLUMNS = (
    "filename", "filepath", "imagepath", "imagefile", "imagename", "image", "img", "file", "path",
    "picture", "photo",
)  # fmt: skip
CAPTION_COLUMNS = ("caption", "captions")
# Without one of those, a file has to have just one of these.
TEXT_COLUMNS = ("text", "description", "sentence", "sentences", "comment", "title")
DELIMITERS = "\t,;|"
HEADER_LINES = 10  # a title may stand above the header
JSON_LINES = (".jsonl", ".ndjson")

_QUOTED = r' *"((?:[^"]|"")*+)'
_TSV_FIELD = re.compile(rf'\t(?:{_QUOTED}"[ \r\n]*(?=\t|\Z)|([^\t]*))')  # quoted, or not
_OPEN_QUOTE = re.compile(rf"(?:^|\t){_QUOTED}\Z")
_CAPTION_NUMBER = re.compile(r"#\d+$")  # Flickr8k's a.jpg#0
_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_LIST = re.compile(rf"\[(?:\s*+(?:{_STRING.pattern})\s*+,?)*+\s*\]")  # NumPy's has no commas
_NOT_WESTERN = re.compile(r"[^\x00-\x7f]{3}")

Rows = Iterator[tuple[str, list[str]]]  # a picture, and its captions


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    picture: int
    captions: list[int]
    width: int
    skipped: int  # lines before the first row
    has_header: bool = True


def is_url_list(path: Path) -> bool:
    """A .tsv or .txt file may be Conceptual Captions' list, which has URLs for pictures."""
    with path.open("rb") as file:  # such a list is too long to read for this
        start = file.read(2**16)
    for line in start.decode(json.detect_encoding(start), "replace").splitlines()[:HEADER_LINES]:
        if "://" in line:
            first, *others = split_tsv_row(line)
            return not _is_picture(first) or any(re.match(r"\w+://", own) for own in others[:1])
        if any(_picture_column(_fields(line, own)) is not None for own in DELIMITERS):
            return False
    return False


def read_caption_table(path: Path, notes: list[str]) -> dict[str, list[str]]:
    """By picture, which may have several rows."""
    rows = _json_rows(path) if path.suffix.lower() in JSON_LINES else _csv_rows(path, notes)
    captions: dict[str, list[str]] = {}
    for picture, texts in rows:
        own = captions.setdefault(_CAPTION_NUMBER.sub("", picture.strip()), [])
        own += filter(None, (" ".join(text.split()) for text in texts))
    return captions


def _spreadsheet_lines(path: Path, notes: list[str]) -> list[str]:
    """Excel's plain CSV is in the computer's own encoding, which the file does not name."""
    import ftfy

    try:
        text, encoding = ftfy.guess_bytes(path.read_bytes())
    except UnicodeError:
        text, encoding = "", ""
    is_unicode = encoding.startswith("utf")
    if not encoding or (not is_unicode and _NOT_WESTERN.search(text)):
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8: in Excel, as CSV UTF-8.")
    if not is_unicode:
        word = re.findall(r"\w*[^\x00-\x7f]\w*", text)[0]
        notes.append(
            f"it is not UTF-8, and is read as {encoding.removeprefix('sloppy-')}. If {word!r} is "
            "misspelt, save it as CSV UTF-8."
        )
    # A stray CR inside a field is no line end, unless there are no others.
    is_mac = encoding == "macroman" or "\n" not in text
    text = text.replace("\r", "\n") if is_mac else text
    return list(io.StringIO(text.removeprefix("\ufeff"), newline="\n"))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _picture_column(header: Iterable[str]) -> int | None:
    names = list(map(_plain, header))
    return next((names.index(name) for name in PICTURE_COLUMNS if name in names), None)


def _caption_columns(header: Iterable[str], path: Path) -> list[int]:
    """Several if they are numbered: caption_0, caption_1."""
    names = [_plain(name).rstrip("0123456789") for name in header]
    chosen = set(names) & set(CAPTION_COLUMNS)
    if not chosen and len(chosen := set(names) & set(TEXT_COLUMNS)) > 1:
        raise UserError(
            f"{path} has the columns {' and '.join(sorted(chosen))}. Rename the one that holds the "
            "captions to caption."
        )
    return [index for index, name in enumerate(names) if name in chosen]


def _is_picture(field: str) -> bool:
    name = _CAPTION_NUMBER.sub("", field.strip())
    return "://" not in name and suffix_of(name) in IMAGE_SUFFIXES


def _fields(line: str, delimiter: str) -> list[str]:
    """Of one line, taken by itself."""
    line = line.replace("\r", " ").strip(" \n")
    with contextlib.suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) or [""]
    return [line]


def _layout(path: Path, lines: Sequence[str]) -> _Layout:
    for number, line in enumerate(lines[:HEADER_LINES]):
        splits = {delimiter: _fields(line, delimiter) for delimiter in DELIMITERS}
        for delimiter, fields in splits.items():
            picture = _picture_column(fields)
            if picture is not None and (captions := _caption_columns(fields, path)):
                return _Layout(delimiter, picture, captions, len(fields), number + 1)
        for delimiter, (first, *others) in splits.items():  # no header: a picture, then its caption
            if others and _is_picture(first) and not set(first) & set(DELIMITERS):
                for above in lines[:number]:
                    if len(header := list(filter(None, _fields(above, delimiter)))) > 1:
                        raise UserError(
                            f"{path} has the columns {', '.join(header)}. Rename those of the "
                            "pictures and the captions to file_name and caption."
                        )
                return _Layout(delimiter, 0, [1], 2, number, has_header=False)
    raise UserError(f"{path} needs a header with the columns file_name and caption.")


def _csv_rows(path: Path, notes: list[str]) -> Rows:
    lines = _spreadsheet_lines(path, notes)
    layout = _layout(path, lines)
    rows = [(number, row) for number, row in _split(path, lines, layout) if "".join(row).strip()]
    if not layout.has_header and all(any(row[2:]) for _, row in rows):
        raise UserError(
            f"{path} has more than two columns, and needs a header that calls two of them "
            "file_name and caption."
        )
    has_two_columns, short = layout.width == 2 and layout.captions == [1], []
    for number, row in rows:
        if has_two_columns and (row[1:] or _is_picture(row[0])):  # any comma is the caption's
            row = [row[0], f"{layout.delimiter} ".join(filter(None, row[1:]))]
        is_short = len(row) <= max(layout.picture, layout.captions[0])
        short += [str(number)] * is_short
        if "".join(row[layout.width :]).strip() or 2 * len(short) > len(rows):
            raise UserError(
                f"{path}, row {number} has {len(row)} fields, and the header has {layout.width}. "
                "Keep each row on one line, and quote a caption that holds the separator."
            )
        if not is_short:
            cells = (row[column] for column in layout.captions if column < len(row))
            yield row[layout.picture], [text for cell in cells for text in _captions_in(cell)]
    if short:
        notes.append(f"rows with too few fields are left out: {some_of(short)}.")


def _split(path: Path, lines: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Rows with their numbers."""
    lines = lines[layout.skipped :]
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    rows = _tsv_rows(lines, layout.width) if layout.delimiter == "\t" else reader
    try:
        yield from enumerate(rows, start=layout.skipped + 1)
    except csv.Error as error:
        raise UserError(
            f"{path}, line {layout.skipped + reader.line_num}: {error}. Close each quoted caption, "
            "and double the quotes inside it."
        ) from error


def _tsv_rows(lines: Iterable[str], width: int) -> Iterator[list[str]]:
    """A quote that stays open holds a line break, unless the next line is a row of its own."""
    row = ""
    for line in lines:
        if row and not (_OPEN_QUOTE.search(row) and (row + line).count("\t") < width):
            yield split_tsv_row(row)
            row = ""
        row += line
    yield split_tsv_row(row)


def split_tsv_row(line: str) -> list[str]:
    """A quote may open and never close, which would make `csv` eat the rows after it."""
    return [
        quoted.replace('""', '"') or plain.strip()
        for quoted, plain in _TSV_FIELD.findall(f"\t{line}")
    ]


def _captions_in(cell: str) -> list[str]:
    """pandas writes a list as Python would."""
    if not _LIST.fullmatch(cell.strip()):
        return [cell]
    with contextlib.suppress(ValueError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, SyntaxError):
        return list(map(ast.literal_eval, _STRING.findall(cell)))
    return [cell]


def _json_rows(path: Path) -> Rows:
    for number, line in enumerate(text_lines(path), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            values, columns = list(row.values()), _caption_columns(row, path)
            picture = values[_picture_column(row)]  # type: ignore[index]
            cells = (values[column] or "" for column in columns)
            texts = [
                text for cell in cells for text in (cell if isinstance(cell, list) else [cell])
            ]
            if not columns or not all(isinstance(value, str) for value in [picture, *texts]):
                raise TypeError
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(
                f'{path}, line {number}: expected {{"file_name": "a.jpg", "caption": "..."}}.'
            ) from error
        yield picture, texts
