"""Keeping indices in the cache folder, which may be damaged, full or read-only.

An index is named by its own checksum. A small file, named by what it was built from, points to it.
"""

import contextlib
import hashlib
import io
import uuid
from collections.abc import Iterable
from pathlib import Path

from mmcdet.data.files.listing import warn_once
from mmcdet.utils.files import cache_root, file_digest, replacing

NAME_LENGTH = 32

Index = tuple[Path, bytes | None]  # its place, and its content if it is not there

_in_memory: dict[Path, Index] = {}  # by pointer


def _pointer(key: str) -> Path:
    return cache_root() / "index" / f"{key}.key"


def _place(checksum: str) -> Path:
    return cache_root() / "index" / f"{checksum[:NAME_LENGTH]}.records"


def find(key: str) -> Index | None:
    """None if it has to be built."""
    if (pointer := _pointer(key)) in _in_memory:
        return _in_memory[pointer]
    with contextlib.suppress(OSError, ValueError):
        path = _place(pointer.read_text(encoding="ascii"))
        if _place(file_digest(path)) == path:
            return path, None
        warn_once(f"{path} is damaged, and is built again.")
    return None


def store(key: str, chunks: Iterable[bytes]) -> Index:
    """`chunks` may take hours to make, so they are made once, wherever they end up."""
    pointer, checksum = _pointer(key), hashlib.sha256()
    with contextlib.closing(_Spool(pointer.parent)) as spool:
        for chunk in chunks:
            checksum.update(chunk)
            spool.write(chunk)
        path = _place(checksum.hexdigest())
        if not spool.move_to(path):
            _in_memory[pointer] = path, spool.memory.getvalue()
            return _in_memory[pointer]
    with contextlib.suppress(OSError), replacing(pointer) as scratch:
        scratch.write_text(path.stem, encoding="ascii")
    return path, None


class _Spool:
    """Writes to a scratch file, and moves to memory as soon as that fails."""

    def __init__(self, folder: Path) -> None:
        self.memory = io.BytesIO()
        self._scratch = folder / f".{uuid.uuid4().hex}.partial"
        self._written = 0
        self._has_failed = False

    def write(self, chunk: bytes) -> None:
        if not self._has_failed:
            try:
                self._scratch.parent.mkdir(parents=True, exist_ok=True)
                with self._scratch.open("ab") as file:  # closing is what reports a full quota
                    file.write(chunk)
                self._written += len(chunk)
                return
            except OSError as error:
                self._give_up(error)
        self.memory.write(chunk)

    def move_to(self, path: Path) -> bool:
        if not self._has_failed:
            try:
                self._scratch.replace(path)
            except OSError as error:
                self._give_up(error)
        return not self._has_failed

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._scratch.unlink()

    def _give_up(self, error: OSError) -> None:
        warn_once(
            f"The cache {cache_root()} cannot be written: {error.strerror}. Indices are kept in "
            "memory. Set MMCDET_CACHE to a folder with room, so that they are built only once."
        )
        self._has_failed = True
        if self._written:
            with self._scratch.open("rb") as file:
                self.memory.write(file.read(self._written))
        self.close()
