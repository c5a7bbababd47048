"""Reading pictures."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mmcdet.errors import UserError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jfif"}
)


class UnreadableImage(UserError):
    """A picture that is missing, damaged, or not the one that its annotations describe."""


@contextlib.contextmanager
def _opened(file: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    """Pillow refuses pictures of over 179 megapixels from their header."""
    try:
        with Image.open(file) as stored:
            yield stored
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        cause = "it is not a picture" if isinstance(error, UnidentifiedImageError) else cause
        raise UnreadableImage(f"{name} cannot be read: {cause}. Replace the file.") from error


def read_image(file: Path | IO[bytes], name: str) -> Image.Image:
    """An upright RGB picture."""
    with _opened(file, name) as stored:
        return upright_rgb(stored)


def upright_rgb(picture: Image.Image) -> Image.Image:
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # `convert` would clip 16-bit grey, not scale it
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture.convert("RGB")


def upright_size(path: Path) -> list[int]:
    """Height and width, from the header alone."""
    with _opened(path, str(path)) as stored:
        is_turned = stored.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return list(stored.size if is_turned else stored.size[::-1])


def padded_size(size: Sequence[int], multiple: int) -> tuple[int, int]:
    height, width = size
    return height + -height % multiple, width + -width % multiple
