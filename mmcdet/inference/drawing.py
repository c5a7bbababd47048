"""Boxes, names and masks on a picture."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmcdet.modeling.illustration import PALETTE

MASK_OPACITY = 100  # of 255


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
    for row in reversed(range(len(boxes))):
        _, _, width, height = pen.textbbox((2 * unit, unit), captions[row], font)
        left = max(min(float(boxes[row, 0]), picture.width - width), 0)
        top = max(float(boxes[row, 1]) - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=colours[row])
        pen.text((left + unit, top), captions[row], "white", font)
    return canvas
