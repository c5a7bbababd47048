"""Boxes, names and masks on a picture."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmcdet.modeling.illustration import PALETTE

MASK_OPACITY = 100  # of 255
MOST_AVOIDED = 200  # labels; a picture with more has no free spot


def draw_detections(
    picture: Image.Image,
    boxes: np.ndarray,
    captions: Sequence[str],
    classes: np.ndarray,
    masks: np.ndarray | None = None,
) -> Image.Image:
    """On a copy. boxes (N, 4) are xyxy and best first; masks are (N, height, width)."""
    canvas = picture.copy()
    pen, unit = ImageDraw.Draw(canvas), max(round(max(picture.size) / 320), 1)
    font = ImageFont.load_default(6 * unit + 4)
    colours = [PALETTE[label % len(PALETTE)] for label in classes]
    for row in reversed(range(len(boxes))):  # the best ends up on top
        if masks is not None:
            canvas.paste(colours[row], mask=Image.fromarray(masks[row] * np.uint8(MASK_OPACITY)))
        pen.rectangle(boxes[row].tolist(), outline=colours[row], width=unit)
    sizes = [pen.textbbox((2 * unit, unit), caption, font)[2:] for caption in captions]
    places = label_places(boxes, sizes, picture.size)
    for row in reversed(range(len(boxes))):
        left, top, *_ = place = places[row].tolist()
        pen.rectangle(place, fill=colours[row])
        pen.text((left + unit, top), captions[row], "white", font)
    return canvas


def label_places(
    boxes: np.ndarray, sizes: Sequence[Sequence[float]], limits: Sequence[float]
) -> np.ndarray:
    """(N, 4) xyxy. Each label takes the first spot on its box's edge that no earlier one covers."""
    places = np.zeros((len(boxes), 4))
    for row, ((left, top, right, bottom), size) in enumerate(zip(boxes, sizes, strict=True)):
        width, height = size
        tops = top - height, top, bottom - height, bottom, top + height, bottom - 2 * height
        starts = np.array([(x, y) for y in tops for x in (left, right - width)])
        starts = np.minimum(starts, np.subtract(limits, size)).clip(min=0)
        earlier = places[: min(row, MOST_AVOIDED), None]
        shared = np.minimum(starts + size, earlier[..., 2:]) - np.maximum(starts, earlier[..., :2])
        start = starts[shared.clip(min=0).prod(axis=2).sum(axis=0).argmin()]
        places[row] = *start, *(start + size)
    return places
