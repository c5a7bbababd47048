"""Writing files safely, and the on-disk cache of derived files."""

import contextlib
import errno
import gc
import hashlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from mmcdet.utils.errors import UserError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_root() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MMCDET_CACHE") or user_cache / "mmcdet")


def digest(*parts: Any) -> str:
    """A name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def new_folder(kind: str) -> Path:
    """output/<kind>-N. It is made at once, so that two commands cannot choose the same."""
    Path("output").mkdir(exist_ok=True)
    number = 1
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := Path("output") / f"{kind}-{number}").mkdir()
            return folder
        number += 1


@contextlib.contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """As an OSError about `path`. A failed write names no file, and PyTorch wraps it in its own."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not (isinstance(cause, OSError) and cause.errno in NO_ROOM):
            cause = cause.__context__
        if not isinstance(cause, OSError) or cause.errno is None:
            raise
        raise OSError(cause.errno, os.strerror(cause.errno), str(path)) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` on success, so no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Cut short, as `path` may already have the longest name that the file system allows.
    stem = os.fsencode(path.name)[:200].decode(errors="ignore")
    scratch = path.with_name(f".{stem}.{uuid.uuid4().hex}.partial")
    try:
        with naming_a_full_disk(path):
            yield scratch
            scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def append_whole(file: io.FileIO, content: bytes, before: bytes = b"") -> None:
    """All of `content` or, if the disk is full, none. The file's ending, `before`, stays."""
    start = file.seek(-len(before), os.SEEK_END)
    rest = memoryview(content + before)
    try:
        with naming_a_full_disk(Path(str(file.name))):
            while rest:
                rest = rest[file.write(rest) :]
    except BaseException:
        file.truncate(start + len(before))
        file.seek(start)
        file.write(before)
        raise


def append_to_json_list(path: Path, rows: Iterable[Any]) -> None:
    """A row a line. The file is whole JSON after each call, and is not written again."""
    with path.open("r+b", buffering=0) as file:
        start = file.seek(max(file.seek(0, os.SEEK_END) - 64, 0))
        tail = file.read()
        body = tail[: tail.rindex(b"]")].rstrip()
        lines = ",".join(f"\n{json.dumps(row)}" for row in rows).encode()
        is_first = start == 0 and body.strip() == b"["
        append_whole(file, lines if is_first or not lines else b"," + lines, tail[len(body) :])


def read_text(path: Path) -> str:
    """Of UTF-8, or of the UTF-16 that Windows calls Unicode; with or without a BOM."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not JSON: {error}. Export it again.") from error


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """While millions of records are made, the collector would walk them all again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def text_lines(path: Path) -> Generator[str]:
    """Of UTF-8, or of the UTF-16 that spreadsheets call Unicode text."""
    with path.open("rb") as file:
        start = file.read(2**16)
    # A stray CR inside a field is no line end, unless there are no others.
    encoding, newline = json.detect_encoding(start), "\n" if b"\n" in start else "\r"
    try:
        with path.open(encoding=encoding, newline=newline) as file:
            yield from file
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=indent, allow_nan=False), encoding="utf-8")
