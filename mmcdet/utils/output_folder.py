"""An output folder's record of which files are ours. No other file is ever replaced or removed."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import msgspec

from mmcdet.utils.errors import UserError
from mmcdet.utils.files import append_to_json_list, file_digest, naming_a_full_disk, replacing

RECORD = ".mmcdet-files.json"


class _Entry(msgspec.Struct, omit_defaults=True):
    file: str  # relative to the folder
    command: str
    sha256: str = ""  # if given, the file is the user's once it has been edited


class OutputFolder:
    """One command's files in a folder, by their relative names. Making this writes nothing.

    `recognise` finds them by their content, where a release that kept no record wrote them.
    """

    def __init__(
        self, path: Path, command: str, recognise: Callable[[Path], Iterable[str]] = lambda _: ()
    ) -> None:
        self.path = path
        self.command = command
        self._entries = self._read()
        is_known = any(entry.command == command for entry in self._entries.values())
        found = () if is_known or not path.is_dir() else recognise(path)
        self._unrecorded = [_Entry(name, command) for name in found if name not in self._entries]

    def _read(self) -> dict[str, _Entry]:
        if not (self.path / RECORD).is_file():
            return {}
        try:
            entries = msgspec.json.decode((self.path / RECORD).read_bytes(), type=list[_Entry])
        except msgspec.DecodeError as error:
            raise UserError(
                f"{self.path / RECORD} is damaged: {error}. Remove it, or choose another --output."
            ) from error
        return {entry.file: entry for entry in entries}

    def files(self) -> list[str]:
        """Those that this command wrote, and that are still there as it wrote them."""
        return [
            entry.file
            for entry in [*self._read().values(), *self._unrecorded]
            if entry.command == self.command
            and _stays_inside(entry.file)
            and (self.path / entry.file).is_file()
            and (not entry.sha256 or entry.sha256 == file_digest(self.path / entry.file))
        ]

    def check(self, names: Iterable[str], inputs: Iterable[str | Path] = ()) -> None:
        """That these files can be written at no cost to the command's inputs, or to others."""
        nearest = next(p for p in (self.path, *self.path.absolute().parents) if os.path.lexists(p))
        if not nearest.is_dir():
            raise UserError(f"{nearest} is not a folder. Choose another --output.")
        ours, read = set(self.files()), {Path(path).resolve() for path in inputs if path}
        for name in names:
            if (self.path / name).resolve() in read:
                raise UserError(
                    f"{self.path / name} is an input, and would be replaced. "
                    "Choose another --output."
                )
            if os.path.lexists(self.path / name) and name not in ours:
                raise UserError(
                    f"{self.path / name} is not as `mmcdet {self.command}` wrote it, so it is "
                    "never replaced. Move it, or choose another --output."
                )

    def check_unused(self) -> None:
        if files := self.files():
            raise UserError(
                f"{self.path} has results, such as {files[0]}. Add --overwrite, or choose another "
                "--output."
            )

    def record(self, *names: str) -> None:
        """Before they are written, so that a killed command leaves no file unrecorded."""
        self._add([_Entry(name, self.command) for name in names])

    def seal(self, name: str) -> None:
        """For a file that people correct by hand: their version is theirs."""
        self._add([_Entry(name, self.command, file_digest(self.path / name))])

    def _add(self, entries: list[_Entry]) -> None:
        new = [e for e in self._unrecorded + entries if self._entries.get(e.file) != e]
        if not (self.path / RECORD).exists():
            self._write(new)
        elif new:
            append_to_json_list(self.path / RECORD, msgspec.to_builtins(new))
        self._entries |= {entry.file: entry for entry in new}
        self._unrecorded = []

    def _write(self, entries: Iterable[_Entry]) -> None:
        with replacing(self.path / RECORD) as scratch:
            rows = ",".join(f"\n{json.dumps(msgspec.to_builtins(entry))}" for entry in entries)
            scratch.write_text(f"[{rows}\n]\n", encoding="utf-8")

    def forget_missing(self) -> None:
        """A name that has no file is free again, for the user too."""
        entries = self._read()
        self._entries = {name: e for name, e in entries.items() if (self.path / name).exists()}
        if len(self._entries) < len(entries):
            with contextlib.suppress(OSError):  # a full disk, which has its own message
                self._write(self._entries.values())

    def check_removable(self, names: Iterable[str]) -> None:
        for folder in {(self.path / name).parent for name in names}:
            if not folder.resolve().is_relative_to(self.path.resolve()):
                raise UserError(
                    f"{folder} is a link to another place, where nothing is removed. "
                    "Remove the link, or choose another --output."
                )

    def remove(self, names: Sequence[str]) -> None:
        """Of `files`."""
        self.check_removable(names)
        self.record()
        for name in names:
            (self.path / name).unlink()
        self.forget_missing()

    @contextlib.contextmanager
    def replacing_files(self, inputs: Iterable[str | Path] = ()) -> Iterator[Path]:
        """Yield a scratch folder, whose files take the place of the command's on success."""
        inputs, scratch = list(inputs), self.path / f".{uuid.uuid4().hex}.partial"
        self.record()
        scratch.mkdir()
        try:
            with naming_a_full_disk(self.path):
                yield scratch
            names = sorted(path.name for path in scratch.iterdir())
            self.check(names, inputs)
            self.record(*names)
            for name in names:
                (scratch / name).replace(self.path / name)
            read = {Path(path).resolve() for path in inputs if path}
            stale = set(self.files()) - set(names)
            self.remove([name for name in stale if (self.path / name).resolve() not in read])
        finally:
            shutil.rmtree(scratch)
            if not self._read():  # a folder with nothing of ours is not an output folder
                (self.path / RECORD).unlink(missing_ok=True)


def _stays_inside(name: str) -> bool:
    """A record may have come with someone else's folder."""
    return not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts


def starts_with(path: Path, text: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(text.encode())) == text.encode()
