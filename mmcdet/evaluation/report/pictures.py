"""Pictures as the page holds them, with their labels kept apart."""

import base64
import io
import unicodedata
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from mmcdet.inference.drawing import label_places
from mmcdet.modeling.illustration import Illustration, Mark, Panel

LONG_SIDE = 480
LETTER_WIDTH, LABEL_HEIGHT = 11.4, 24  # of page.html's 19px monospace font
LONGEST_LABEL = 28


@dataclass
class Picture:
    address: str  # a data: URL
    width: int
    height: int
    content: Illustration

    def labels(self, panel: Panel) -> list[tuple[Mark, str, list[float]]]:
        """Each labelled mark, with its text and the xyxy that the text takes."""
        marks = [mark for mark in panel.marks if mark.label]
        texts = [shortened(mark.label) for mark in marks]
        sizes = [(LETTER_WIDTH * _columns(text) + 6, LABEL_HEIGHT) for text in texts]
        limits = self.width, self.height
        boxes = np.array([mark.box for mark in marks]).reshape(-1, 4) * (limits * 2)
        places = label_places(boxes, sizes, limits).round(1).tolist()
        return list(zip(marks, texts, places, strict=True))


@dataclass
class Gallery:
    title: str
    legend: str
    pictures: list[Picture]


def embedded(picture: Image.Image, content: Illustration) -> Picture:
    width, height = (max(side * LONG_SIDE // max(picture.size), 1) for side in picture.size)
    picture.thumbnail((width, height))
    return Picture(_data_url(picture, "jpeg"), width, height, content)


def heat_url(heat: torch.Tensor) -> str:
    """A veil that is dark where the heat is low, and glows where it is high."""
    level = heat.float().cpu().numpy()[..., None]
    cold, hot = np.array([10, 10, 60, 190]), np.array([255, 200, 0, 130])
    return _data_url(Image.fromarray((cold + level * (hot - cold)).astype(np.uint8)), "png")


def shortened(label: str) -> str:
    """One short line. It keeps its end, where a score may stand."""
    label = "".join(letter if letter.isprintable() else " " for letter in label)
    return label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL - 9]}…{label[-8:]}"


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def _data_url(picture: Image.Image, kind: str) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, kind)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
