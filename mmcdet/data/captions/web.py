"""Web captions: Conceptual Captions' TSV files, and img2dataset's folders and tar shards.

Pictures stay where they are. Many will have gone from the web, and `tally` counts those.
"""

import contextlib
import itertools
import json
import os
import re
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from mmcdet.data.captions.caption_tables import split_tsv_row
from mmcdet.data.files.images import IMAGE_SUFFIXES, UnreadableImage, upright_size
from mmcdet.data.files.listing import folders_below, stamp, stem_of, suffix_of
from mmcdet.data.files.picture_names import Stems
from mmcdet.data.formats.coco import picture_size
from mmcdet.data.records import Record
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json, text_lines

MAX_CAPTION_BYTES = 2**20
_URL = re.compile(r"https?://.+|url", re.IGNORECASE)


def read_tsv(
    path: Path, images: Path, pictures: Sequence[str], tally: Counter[str]
) -> Iterator[Record]:
    """Row n, counted from 1 without any header, describes n.jpg among the `pictures`."""
    files = {stem_of(name).lstrip("0"): name for name in pictures}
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
            yield from pair(number, images, files.get(str(number)), [caption], tally)


def _split_row(line: str) -> tuple[str, str]:
    """Caption and URL. CC3M has the caption first, and CC12M the URL."""
    fields = split_tsv_row(line)
    urls = [index for index, field in enumerate(fields) if _URL.fullmatch(field)]
    if not urls:
        return " ".join(fields).strip(), ""
    caption = fields[: urls[-1]] or fields[1:2]  # any further columns are not the caption's
    return " ".join(caption), fields[urls[-1]]


def _shards(path: Path) -> Iterator[tuple[Path, list[str]]]:
    """Folders that hold captions, with their files' names, and tar files. `path` may be either."""
    if path.is_file():
        yield path, []
        return
    for prefix, names in sorted(folders_below(path)):
        if "/_" in f"/{prefix}":  # img2dataset's _tmp
            continue
        if any(suffix_of(name) == ".txt" for name in names):
            yield path / prefix, names
        tars = (name for name in names if suffix_of(name) == ".tar" and not name.startswith("_"))
        yield from ((path / prefix / name, []) for name in tars)


def shards_state(path: Path) -> list[str]:
    """Changes when the shards do. An edit leaves its folder's date alone, so each file is asked."""
    states = []
    for shard, names in _shards(path):
        stats = _stats_file(shard)
        if stats.exists():  # img2dataset is done with the pictures
            names = [name for name in names if suffix_of(name) == ".txt"]
        states += [stamp(shard.parent, [shard.name, stats.name]), stamp(shard, names)]
    return states


def _stats_file(shard: Path) -> Path:
    return shard.parent / f"{shard.stem}_stats.json"


def read_shards(path: Path, images: Path, tally: Counter[str]) -> Iterator[Record]:
    """A sample is a picture and a .txt file with one name. Files are named relative to `images`."""
    for shard, names in _shards(path):
        if _stats_file(shard).exists():  # failed downloads leave no other trace
            stats = read_json(_stats_file(shard))
            tally["missing"] += stats.get("count", 0) - stats.get("successes", 0)
        name = Path(os.path.relpath(shard, images)).as_posix()
        if names:
            yield from _read_folder(shard, names, images, name, tally)
        else:
            yield from _read_tar(shard, name, tally)


def _read_folder(
    folder: Path, files: list[str], images: Path, name: str, tally: Counter[str]
) -> Iterator[Record]:
    unpaired = {file for file in files if suffix_of(file) in IMAGE_SUFFIXES}
    pictures = Stems(sorted(unpaired))
    for file in files:
        if suffix_of(file) != ".txt":
            continue
        with (folder / file).open("rb") as stream:
            caption = _decoded(stream.read(MAX_CAPTION_BYTES + 1), str(folder / file))
        own = pictures.matching(stem_of(file)) or [stem_of(file)] * (stem_of(file) in unpaired)
        if len(own) > 1:
            raise UserError(f"{folder / file} fits both {own[0]} and {own[1]}. Rename one of them.")
        unpaired.difference_update(own)
        picture = f"{name}/{own[0]}".removeprefix("./") if own else None
        yield from pair(stem_of(file), images, picture, [caption], tally)
    tally["uncaptioned"] += len(unpaired)


def _read_tar(path: Path, name: str, tally: Counter[str]) -> Iterator[Record]:
    captions, pictures, sizes = {}, {}, {}
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                if not member.isfile() or member.name.rpartition("/")[2].startswith("."):
                    continue
                key, suffix = stem_of(member.name).removeprefix("./"), suffix_of(member.name)
                if suffix in IMAGE_SUFFIXES and member.size:
                    pictures[key] = [member.offset_data, member.size]
                elif suffix in (".txt", ".json") and (stream := archive.extractfile(member)):
                    content = stream.read(MAX_CAPTION_BYTES + 1)
                    if suffix == ".txt":
                        captions[key] = _decoded(content, f"{path}: {member.name}")
                    else:
                        sizes[key] = _stated_size(content)
    except tarfile.TarError as error:
        raise UserError(
            f"{path} is not a whole, uncompressed tar file: {error}. Fetch it again, or remove it."
        ) from error
    for key, caption in captions.items():
        span = pictures.pop(key, None)
        for record in _record(key, name if span else None, [caption], sizes.get(key), tally):
            yield record | {"span": span or []}
    tally["uncaptioned"] += len(pictures)


def _stated_size(content: bytes) -> list[int] | None:
    """img2dataset's .json has that of the picture as it was saved. Other tools' need not."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        facts = json.loads(content)
        return picture_size(facts["height"], facts["width"])
    return None


def _decoded(text: bytes, origin: str) -> str:
    if len(text) > MAX_CAPTION_BYTES:
        raise UserError(f"{origin} is over {MAX_CAPTION_BYTES:,} bytes: too long for a caption.")
    try:
        return text.decode(json.detect_encoding(text))
    except UnicodeError as error:
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from error


def pair(
    key: int | str, images: Path, file: str | None, captions: list[str], tally: Counter[str]
) -> Iterator[Record]:
    """The record, if any. The empty file or web page of a dead link counts as missing."""
    try:
        size = upright_size(images / file, header_only=True) if file else None
    except UnreadableImage:
        file, size = None, None
    return _record(key, file, captions, size, tally)


def _record(
    key: int | str,
    file: str | None,
    captions: list[str],
    size: list[int] | None,
    tally: Counter[str],
) -> Iterator[Record]:
    captions = list(filter(None, (" ".join(caption.split()) for caption in captions)))
    if file and captions:
        record = Record(id=key, file=file, captions=captions)
        yield record | {"size": size} if size else record
    else:
        tally["uncaptioned" if file else "missing"] += 1
