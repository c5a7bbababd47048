"""Finding the picture that an annotation names, however its tool spelt the name."""

import filecmp
import os
import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from mmcdet.data.files.images import IMAGE_SUFFIXES
from mmcdet.data.files.listing import names_below, some_of, stem_of
from mmcdet.utils.errors import UserError

# Label Studio's address for a local file, and the query of any other address.
_ADDRESS_PARTS = re.compile(r"(?<=/)\?d=|(?<=\w)\?\w[\w-]*=.*")


def folded(name: str) -> str:
    """The same for names that differ by case, percent-encoding, Unicode form or kind of slash."""
    return unicodedata.normalize("NFC", unquote(name)).casefold().replace("\\", "/")


class Stems:
    """Files by their names without suffix, to pair them with others: a.txt with A.JPG."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: dict[str, list[str]] = {}
        for name in names:
            self._names.setdefault(folded(stem_of(name)), []).append(name)

    def matching(self, stem: str) -> list[str]:
        alike = self._names.get(folded(stem), [])
        return [name for name in alike if stem_of(name) == stem] or alike


class PictureFinder:
    """A name may have more folders in front than the picture has below `images`, or fewer."""

    def __init__(self, images: Path) -> None:
        self.images = images
        self.names = names_below(images, IMAGE_SUFFIXES) if images.is_dir() else []
        self._known = set(self.names)
        self._named_as: dict[str, str] = {}

    def find(self, written: str, origin: Path) -> str | None:
        """Relative to `images`. `origin` is the file that gives the name."""
        name = written.replace("\\", "/").removeprefix("./")
        if name in self._known:
            found = name
        elif _is_file(path := self.images / name):
            # As the listing spells it, so that the data can be moved.
            inner = (own for own in _tails(name) if own in self._known)
            found = next((own for own in inner if path.samefile(self.images / own)), name)
        elif alike := self._search(name):
            self._check_unambiguous(name, alike, origin)
            found = alike[0]
        else:
            return None
        other = self._named_as.setdefault(found, name)
        if other != name and folded(other) != folded(name):
            raise UserError(
                f"{origin} names {other} and {name}, and {self.images} has only {found} for both. "
                "Give the folder that those paths start from, or spell them alike."
            )
        return found

    def _check_unambiguous(self, name: str, alike: list[str], origin: Path) -> None:
        rivals = [self.images / own for own in alike]
        # val/1.jpg beside the annotations is not the 1.jpg in train/.
        for path in (folder / name for folder in (Path(), origin.parent, self.images.parent)):
            if "/" in name and _is_file(path) and not filecmp.cmp(path, rivals[0]):
                rivals.append(path)
                break
        if len(rivals) > 1:
            raise UserError(
                f"{origin} names the picture {name}, which could be any of "
                f"{some_of(list(map(str, rivals)))}. Give the folder that holds the right one."
            )

    def _search(self, name: str) -> list[str]:
        plain = folded(_ADDRESS_PARTS.sub("", name))
        for tail in _tails(plain):  # the longest that is a picture
            if alike := self._by_folded.get(tail):
                return [own for own in alike if own in _tails(name)] or alike
        return self._by_tail.get(plain, [])

    @cached_property
    def _by_folded(self) -> dict[str, list[str]]:
        pictures: dict[str, list[str]] = {}
        for name in self.names:
            pictures.setdefault(folded(name), []).append(name)
        return pictures

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        pictures: dict[str, list[str]] = {}
        for plain, names in self._by_folded.items():
            for tail in _tails(plain)[1:]:
                pictures.setdefault(tail, []).extend(names)
        return pictures


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path's raises on a long name


def _tails(name: str) -> list[str]:
    """a/b/c, b/c, c"""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
