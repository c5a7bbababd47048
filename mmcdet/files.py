"""Writing files safely, and the on-disk cache of derived files."""

import contextlib
import gc
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from mmcdet.errors import UserError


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
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` on success, so no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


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
