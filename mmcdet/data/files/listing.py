"""Walking a user's folders, and noticing when their files change."""

import functools
import hashlib
import logging
import os
from collections import deque
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

logger = logging.getLogger(__name__)

OUTPUT_MARKER = ".mmcdet-files.json"  # lies in each folder that one of our commands wrote


@functools.cache
def warn_once(message: str) -> None:
    """A command loads the same data several times."""
    logger.warning("warning: %s", message)


def folders_below(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder as a prefix such as "" or "a/b/", with the names of its files.

    Links are followed, and no folder comes twice. Hidden entries, such as the ._a.jpg that macOS
    adds, are left out, and so are subfolders that hold our own output.
    """
    seen: set[Path] = set()
    above = set(root.resolve().parents)
    waiting = deque([""])
    while waiting:
        prefix = waiting.popleft()
        if (real := (root / prefix).resolve()) in seen or real in above:
            continue
        seen.add(real)
        try:
            entries = list(os.scandir(root / prefix))
        except PermissionError as error:
            if not prefix:
                raise
            warn_once(f"{root / prefix} is left out: {error.strerror}.")
            continue
        if prefix and any(entry.name == OUTPUT_MARKER for entry in entries):
            continue
        files = []
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
                warn_once(f"{entry.path} is a link to something that is not there.")
                files.append(entry.name)
            elif not entry.is_dir():
                files.append(entry.name)
            elif entry.is_symlink():  # last, so that a folder with two names keeps its real one
                waiting.append(f"{prefix}{entry.name}/")
            else:
                waiting.appendleft(f"{prefix}{entry.name}/")
        yield prefix, files


def suffix_of(name: str) -> str:
    """In lower case. Names stay strings here, as a million `Path`s take many seconds."""
    return name[len(stem_of(name)) :].lower()


def stem_of(name: str) -> str:
    """With its folders."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and "/" not in suffix else name


def names_below(folder: Path, suffixes: Container[str]) -> list[str]:
    """Sorted, at any depth, relative to `folder`."""
    return sorted(
        prefix + name
        for prefix, names in folders_below(folder)
        for name in names
        if suffix_of(name) in suffixes
    )


def files_below(folder: Path, suffixes: Container[str]) -> list[Path]:
    return sorted(folder / name for name in names_below(folder, suffixes))


def stamp(folder: Path, names: Iterable[str]) -> str:
    """For a cache key, where there is too much to read: the files' sizes and last changes."""
    base = f"{folder.absolute()}/"
    state = hashlib.sha256(os.fsencode(base))
    for name in names:
        try:
            stat = os.stat(name if name.startswith("/") else base + name)  # noqa: PTH116
            change = f"{stat.st_size} {stat.st_mtime_ns}"
        except OSError:
            change = "gone"
        state.update(os.fsencode(f"{name}\0{change}\0"))
    return state.hexdigest()


def some_of(names: list[str], shown: int = 3) -> str:
    """For a message."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
