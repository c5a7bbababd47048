"""What describes a set of YOLO labels: Ultralytics' data.yaml, or a plain list of class names."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from mmcdet.data.files.images import IMAGE_SUFFIXES
from mmcdet.data.files.listing import names_below, stem_of
from mmcdet.data.files.picture_names import PictureFinder, Stems
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_text, text_lines

YAML_SUFFIXES = (".yaml", ".yml")
NAME_LISTS = ("classes.txt", "labels.txt", "obj.names", "classes.names", "_darknet.labels")
NAME_FOLDERS = 3  # the labels' own, and those above: data.yaml lies beside labels/train/
SPLIT_KEYS = {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test"]}
_NAMES_KEY = re.compile(rb"\bnames[\"']? *:")


@dataclass(frozen=True)
class Description:
    file: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> "Description":
        if file.suffix.lower() not in YAML_SUFFIXES:
            return cls(file, {"names": [line.strip() for line in text_lines(file)]})
        try:  # BaseLoader keeps a class called "no" or "007" as it is spelt
            content = yaml.load(read_text(file), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise UserError(f"{file} is not plain YAML: {error}") from error
        return cls(file, content if isinstance(content, dict) else {})

    @cached_property
    def names(self) -> dict[int, str]:
        names = self.content.get("names")
        if not isinstance(names, list | dict):
            return {}
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(n): str(name) for n, name in pairs if name and str(n).isdecimal()}

    @property
    def task(self) -> str:
        return "pose" if "kpt_shape" in self.content else str(self.content.get("task", ""))

    @cached_property
    def splits(self) -> dict[str, list[str]]:
        """The folders and lists of each, as written."""
        splits = {}
        for split, keys in SPLIT_KEYS.items():
            value = next((self.content[key] for key in keys if key in self.content), "")
            if value and value not in ("null", "~"):
                splits[split] = list(map(str, value if isinstance(value, list) else [value]))
        return splits

    def locate(self, entry: str) -> Path | None:
        """`path` is often another machine's, and Roboflow writes ../train for ./train."""
        beside, written = self.file.parent, PurePosixPath(entry.replace("\\", "/"))
        root = str(self.content.get("path", "")).replace("\\", "/")
        tails = [written.parts[start:] for start in range(max(len(written.parts) - 1, 1))]
        places = [beside / root / written, *(beside.joinpath(*tail) for tail in tails)]
        places.append(Path(root) / written if root else places[0])  # from the working folder
        return next((_absolute(p) for p in places if os.path.exists(p)), None)  # noqa: PTH110

    def is_about_other(self, images: Path) -> bool:
        """Whether it has splits, and none of them lies in or around `images`."""
        entries = [entry for own in self.splits.values() for entry in own]
        places = [p.resolve() for p in map(self.locate, entries) if p]
        own = images.resolve()
        return bool(entries) and not any(
            place.is_file() or place.is_relative_to(own) or own.is_relative_to(place)
            for place in places
        )

    def pictures(self, split: str, images: Path, missing: list[str]) -> list[Path]:
        """Those that a list names, and that are gone, are added to `missing`."""
        pictures: list[Path] = []
        for entry in self.splits[split]:
            if (place := self.locate(entry)) is None:
                raise UserError(
                    f"{self.file} has `{split}: {entry}`, which is not there. Correct it or `path`."
                )
            if place.is_dir():
                pictures += [place / name for name in names_below(place, IMAGE_SUFFIXES)]
            else:
                pictures += _listed(place, images, missing)
        return pictures


def _absolute(path: Path) -> Path:
    """Links stay, where they can: labels/ lies beside a linked images/, not beside its target."""
    return path.resolve() if ".." in path.parts else path.absolute()


def _listed(file: Path, images: Path, missing: list[str]) -> Iterator[Path]:
    finder = None
    for line in filter(None, map(str.strip, text_lines(file))):
        if os.path.isfile(file.parent / line):  # noqa: PTH113 - Path's raises on a long name
            yield _absolute(file.parent / line)
            continue
        finder = finder or PictureFinder(images)
        if found := finder.find(line, file):
            yield _absolute(images / found)
        else:
            missing.append(line)


def label_files(pictures: list[Path]) -> Iterator[Path | None]:
    """Where Ultralytics looks: with labels/ for the last images/, or else beside the picture."""
    folders: dict[Path, tuple[Path, Stems]] = {}
    for picture in pictures:
        if picture.parent not in folders:
            before, found, after = f"{picture.parent.as_posix()}/".rpartition("/images/")
            folder = Path(f"{before}/labels/{after}")
            folder = folder if found and folder.is_dir() else picture.parent
            folders[picture.parent] = (
                folder,
                Stems(file.name for file in folder.glob("*.[tT][xX][tT]")),
            )
        folder, labels = folders[picture.parent]
        own = labels.matching(stem_of(picture.name))
        yield folder / own[0] if own else None


def describe_labels(labels: Path, images: Path, notes: list[str]) -> Description:
    """From the files in and above a folder of labels. Those that may be meant have to agree."""
    folders = [labels.absolute(), *_absolute(labels).parents][:NAME_FOLDERS]
    folders += [labels.resolve(), *labels.resolve().parents][:NAME_FOLDERS]
    found = [own for folder in dict.fromkeys(folders) for own in _descriptions_in(folder)]
    if not found:
        raise UserError(
            f"{labels} has YOLO labels, but no class names. Put a data.yaml with `names`, or a "
            "classes.txt with a name per line, in that folder or the one above."
        )
    meant = [own for own in found if not own.is_about_other(images)]
    if not meant:
        notes.append(f"the class names are from {found[0].file.name}, which lists other pictures.")
    meant = meant or found
    if meant[0].file.parent == folders[0] and meant[0].file.suffix.lower() in YAML_SUFFIXES:
        meant = [own for own in meant if own.file.parent == folders[0]]
    names: dict[int, tuple[str, Path]] = {}
    for own in meant:
        for number, name in own.names.items():
            other, file = names.setdefault(number, (name, own.file))
            if other != name:
                raise UserError(
                    f"{file} calls class {number} {other!r}, and {own.file} calls it {name!r}. "
                    "Remove the wrong one, or give the right data.yaml in place of the folder."
                )
    task = next((own.task for own in meant if own.task), "")
    merged = {number: name for number, (name, _) in sorted(names.items())}
    return Description(meant[0].file, {"names": merged, "task": task})


def _descriptions_in(folder: Path) -> Iterator[Description]:
    files = sorted(file for file in folder.glob("*.y*ml") if not file.name.startswith("."))
    # Other programs' YAML files need not be ones that we can parse.
    files = [
        f for f in files if f.is_file() and _NAMES_KEY.search(f.read_bytes().replace(b"\0", b""))
    ]
    for name in NAME_LISTS:
        is_label = any((folder / name).with_suffix(own).exists() for own in IMAGE_SUFFIXES)
        files += [folder / name] if (folder / name).is_file() and not is_label else []
    return (own for own in map(Description.read, files) if own.names)
