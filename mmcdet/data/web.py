"""Web captions: Conceptual Captions' TSV files, and img2dataset's folders and tar shards.

Pictures stay where they are. Many will have gone from the web, and `tally` counts those.
"""

import itertools
import json
import os
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from mmcdet.data.caption_tables import split_tsv_row
from mmcdet.data.images import IMAGE_SUFFIXES
from mmcdet.data.records import Record
from mmcdet.errors import UserError
from mmcdet.files import file_states, read_json, text_lines

MAX_CAPTION_BYTES = 2**20
_URL = re.compile(r"https?://.+|url", re.IGNORECASE)


def read_tsv(path: Path, images: Path, tally: Counter[str]) -> Iterator[Record]:
    """Row n, counted from 1 without any header, describes the picture `images`/n.jpg."""
    files = {
        Path(entry.name).stem.lstrip("0"): entry.name
        for entry in sorted(os.scandir(images), key=lambda entry: entry.name)
        if Path(entry.name).suffix.lower() in IMAGE_SUFFIXES
    }
    if "" in files:
        raise UserError(
            f"{images} has the picture {files['']}, but the rows of {path} count from 1. Renumber "
            "the pictures, or give img2dataset's own folder as `captions`."
        )
    rows = (_split_row(line) for line in text_lines(path))
    first = list(itertools.islice(rows, 1))
    has_header = bool(first) and first[0][1].lower() == "url"
    blank = None
    for number, (caption, url) in enumerate(itertools.chain(first[has_header:], rows), start=1):
        if not (caption or url):
            blank = blank or number
        elif blank:  # whether it was counted when the pictures were numbered, nobody can tell
            raise UserError(f"{path}, row {blank} is blank. Remove it, or give it a URL.")
        elif not url:
            raise UserError(
                f"{path}, row {number}: expected a caption and a URL, with a tab between."
            )
        else:
            yield from _record(number, files.get(str(number)), caption, tally)


def _split_row(line: str) -> tuple[str, str]:
    """Caption and URL. CC3M has the caption first, and CC12M the URL."""
    fields = split_tsv_row(line)
    urls = [index for index, field in enumerate(fields) if _URL.fullmatch(field)]
    if not urls:
        return " ".join(fields).strip(), ""
    caption = fields[: urls[-1]] or fields[1:2]  # any further columns are not the caption's
    return " ".join(caption), fields[urls[-1]]


def shards_below(path: Path) -> list[Path]:
    """Tar files, and folders that hold files. `path` may itself be either."""
    if path.is_file():
        return [path]
    children = sorted(child for child in path.iterdir() if not child.name.startswith((".", "_")))
    nested = [c for c in children if c.suffix == ".tar" or c.is_dir()]
    return [path] * any(child.suffix.lower() == ".txt" for child in children) + [
        shard
        for child in nested
        for shard in ([child] if _stats_file(child).exists() else shards_below(child))
    ]


def shards_state(path: Path) -> list[Any]:
    """Changes when the shards do. img2dataset's finished folders are not looked into."""
    state = []
    for shard in shards_below(path):
        is_sealed = shard.is_file() or _stats_file(shard).exists()
        files = [shard] if is_sealed else sorted(shard.iterdir())
        state += file_states(files)
    return state


def _stats_file(shard: Path) -> Path:
    return shard.parent / f"{shard.stem}_stats.json"


def read_shards(path: Path, images: Path, tally: Counter[str]) -> Iterator[Record]:
    """A sample is a picture and a .txt file with one name. Files are named relative to `images`."""
    for shard in shards_below(path):
        if _stats_file(shard).exists():  # failed downloads leave no other trace
            stats = read_json(_stats_file(shard))
            tally["missing"] += stats.get("count", 0) - stats.get("successes", 0)
        read = _read_tar if shard.is_file() else _read_folder
        yield from read(shard, Path(os.path.relpath(shard, images)).as_posix(), tally)


def _read_folder(folder: Path, name: str, tally: Counter[str]) -> Iterator[Record]:
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    pictures = {file.stem: file.name for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
    for file in files:
        if file.suffix.lower() == ".txt":
            with file.open("rb") as stream:
                caption = _decoded(stream.read(MAX_CAPTION_BYTES + 1), str(file))
            picture = pictures.pop(file.stem, None)
            yield from _record(file.stem, picture and f"{name}/{picture}", caption, tally)
    tally["uncaptioned"] += len(pictures)


def _read_tar(path: Path, name: str, tally: Counter[str]) -> Iterator[Record]:
    captions, pictures = {}, {}
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                inner = PurePosixPath(member.name)
                if not member.isfile() or inner.name.startswith("."):
                    continue
                key = str(inner.with_suffix(""))
                if inner.suffix.lower() in IMAGE_SUFFIXES:
                    pictures[key] = [member.offset_data, member.size]
                elif inner.suffix.lower() == ".txt" and (stream := archive.extractfile(member)):
                    captions[key] = _decoded(stream.read(MAX_CAPTION_BYTES + 1), f"{path}: {inner}")
    except tarfile.TarError as error:
        raise UserError(
            f"{path} is not a whole, uncompressed tar file: {error}. Fetch it again, or remove it."
        ) from error
    for key, caption in captions.items():
        span = pictures.pop(key, None)
        for record in _record(key, name if span else None, caption, tally):
            yield record | {"span": span or []}
    tally["uncaptioned"] += len(pictures)


def _decoded(text: bytes, origin: str) -> str:
    if len(text) > MAX_CAPTION_BYTES:
        raise UserError(f"{origin} is over {MAX_CAPTION_BYTES:,} bytes: too long for a caption.")
    try:
        return text.decode(json.detect_encoding(text))
    except UnicodeError as error:
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from error


def _record(
    key: int | str, file: str | None, caption: str, tally: Counter[str]
) -> Iterator[Record]:
    caption = " ".join(caption.split())
    if file and caption:
        yield Record(id=key, file=file, captions=[caption])
    else:
        tally["uncaptioned" if file else "missing"] += 1
