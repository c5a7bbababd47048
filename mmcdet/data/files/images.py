"""Reading pictures."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mmcdet.utils.errors import UserError

IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff",
    ".avif", ".heic", ".heif", ".hif", ".jp2", ".pgm", ".ppm",
})  # fmt: skip
TURNS = {  # by EXIF orientation; those from 5 swap the sides
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
LEAST_CONTRAST = 0.25  # deep grey that spans less of its white level is stretched


class UnreadableImage(UserError):
    """A picture that is missing, damaged, or not the one that its annotations describe."""


@functools.cache
def _register_heif() -> None:
    with contextlib.suppress(ImportError):  # every other format is read without it
        from pillow_heif import register_heif_opener

        register_heif_opener()


@contextlib.contextmanager
def _opened(file: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    """Pillow refuses pictures of over 179 megapixels from their header."""
    _register_heif()
    try:
        with Image.open(file) as stored:
            yield stored
    except MemoryError:
        raise
    except Exception as error:  # each decoder has errors of its own for a damaged file
        cause = getattr(error, "strerror", None) or error
        cause = "it is not a picture" if isinstance(error, UnidentifiedImageError) else cause
        raise UnreadableImage(f"{name} cannot be read: {cause}. Replace the file.") from error


def read_image(file: Path | IO[bytes], name: str) -> Image.Image:
    """An upright RGB picture."""
    with _opened(file, name) as stored:
        return upright_rgb(stored)


def upright_rgb(picture: Image.Image) -> Image.Image:
    picture.load()
    # `ImageOps.exif_transpose` writes all the other tags again, and fails on any malformed one.
    turn = TURNS.get(_orientation(picture))
    if picture.mode.startswith(("I", "F")):  # `convert` would clip deep grey, not scale it
        picture = Image.fromarray(_eight_bits(np.asarray(picture, np.float64)))
    elif picture.has_transparency_data:
        picture = _on_white(picture.convert("RGBA"))
    picture = (picture if turn is None else picture.transpose(turn)).convert("RGB")
    picture.info = {}  # so that it is not turned again
    return picture


def _orientation(picture: Image.Image) -> int:
    """From what has been read of the file. A PNG's own `getexif` would decode all of it."""
    try:
        return int(Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show a picture with broken tags as it is stored
        return 1


def _eight_bits(grey: np.ndarray) -> np.ndarray:
    """Files do not say how many of their bits are in use, so the values have to."""
    finite = grey[np.isfinite(grey)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    white = next((level for level in WHITE_LEVELS if high <= level), np.inf)
    if low == high or (low >= 0 and high - low >= LEAST_CONTRAST * white):
        low, high = 0, white
    return np.nan_to_num((grey - low) * (255 / (high - low))).clip(0, 255).round().astype(np.uint8)


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.getchannel("A").getbbox() is None:  # some programs leave the fourth channel at zero
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)


def upright_size(path: Path, header_only: bool = False) -> list[int]:
    """Height and width. With `header_only`, a PNG that has its tags last counts as upright."""
    with _opened(path, str(path)) as stored:
        if stored.format == "PNG" and not header_only:
            stored.load()
        # Pillow turns a TIFF by itself.
        is_turned = stored.format != "TIFF" and _orientation(stored) in (5, 6, 7, 8)
        return list(stored.size if is_turned else stored.size[::-1])


def padded_size(size: Sequence[int], multiple: int) -> tuple[int, int]:
    height, width = size
    return height + -height % multiple, width + -width % multiple
