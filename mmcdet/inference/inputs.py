"""From whatever a user has to upright RGB pictures, one at a time."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmcdet.data.files.images import IMAGE_SUFFIXES, read_image, upright_rgb
from mmcdet.data.files.listing import files_below
from mmcdet.data.files.videos import USUAL_FRAME_RATE, VIDEO_SUFFIXES, read_frames
from mmcdet.utils.errors import UserError

Input = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Origin:
    """Where a picture came from, and how to get it again."""

    read: Callable[[], Image.Image]
    path: Path | None = None
    frame: int | None = None  # of a video, from 0
    seconds: float = 0.0  # into the video
    frame_rate: Fraction = USUAL_FRAME_RATE


def is_one_picture(given: Any) -> bool:
    if isinstance(given, str | os.PathLike):
        return not Path(given).is_dir() and Path(given).suffix.lower() not in VIDEO_SUFFIXES
    return isinstance(given, Image.Image) or (isinstance(given, np.ndarray) and given.ndim < 4)


def expand(inputs: Input | Iterable[Input]) -> Iterator[Path | Image.Image | np.ndarray]:
    """Folders become the pictures and videos below them, in sorted order."""
    is_single = isinstance(inputs, str | os.PathLike) or is_one_picture(inputs)
    given: Any
    for given in inputs if isinstance(inputs, Iterable) and not is_single else [inputs]:
        if isinstance(given, Image.Image | np.ndarray):
            yield given
        elif not isinstance(given, str | os.PathLike):
            raise UserError(f"Give paths, PIL images or NumPy arrays, not {type(given).__name__}.")
        elif not Path(given).is_dir():
            yield Path(given)
        elif files := files_below(Path(given), IMAGE_SUFFIXES | VIDEO_SUFFIXES):
            yield from files
        else:
            raise UserError(f"{given} has no pictures or videos. Check the path.")


def pictures_of(given: Path | Image.Image | np.ndarray) -> Iterator[tuple[Origin, Image.Image]]:
    if isinstance(given, Path) and given.suffix.lower() in VIDEO_SUFFIXES:
        for number, (picture, seconds, rate) in enumerate(read_frames(given)):
            again = functools.partial(_frame, given, number)
            yield Origin(again, given, number, seconds, rate), picture
        return
    if isinstance(given, Path):
        origin = Origin(functools.partial(read_image, given, str(given)), given)
    else:
        origin = Origin(functools.partial(_from_memory, given))
    yield origin, origin.read()


def _from_memory(given: Image.Image | np.ndarray) -> Image.Image:
    if isinstance(given, np.ndarray):
        is_picture = given.ndim == 2 or (given.ndim == 3 and given.shape[2] in (1, 3, 4))
        if given.dtype != np.uint8 or not is_picture:
            raise UserError(
                f"An array must be uint8 RGB, height x width x 3, not {given.dtype} {given.shape}."
            )
        given = Image.fromarray(given[..., 0] if given.shape[2:] == (1,) else given)
    if 0 in given.size:
        raise UserError("A picture has no pixels.")
    return upright_rgb(given)


def _frame(path: Path, number: int) -> Image.Image:
    with contextlib.closing(read_frames(path)) as frames:
        return next(itertools.islice(frames, number, None))[0]
