"""Reading pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from mmcdet.errors import UserError


class UnreadableImage(UserError):
    """A picture that is missing, damaged, or not the one that its annotations describe."""


def read_image(file: Path | IO[bytes], name: str) -> Image.Image:
    """An upright RGB picture. Pillow refuses those of over 179 megapixels from their header."""
    try:
        with Image.open(file) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I"):  # `convert` would clip 16-bit grey, not scale it
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnreadableImage(f"{name} cannot be read: {cause}. Replace the file.") from error


def padded_size(size: Sequence[int], multiple: int) -> tuple[int, int]:
    height, width = size
    return height + -height % multiple, width + -width % multiple
