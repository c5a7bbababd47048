"""What a method can have drawn in the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

PALETTE = ("#0072b2", "#d55e00", "#00845f", "#a8388f", "#8a6d00", "#5b4bd6", "#c1272d", "#007c91")


@dataclass
class Mark:
    box: Sequence[float]  # xyxy, as fractions of the image's sides
    label: str = ""
    colour: int | None = None  # an index into the palette; None is neutral
    style: Literal["bold", "thin", "dashed"] = "bold"


@dataclass
class Panel:
    """The picture, once, with marks on it."""

    title: str
    marks: list[Mark] = field(default_factory=list)
    heat: torch.Tensor | None = None  # (H, W) in 0..1, stretched over the picture


@dataclass
class Tag:
    """A concept of the caption. Its place among the tags is its colour."""

    text: str
    mistaken_for: str = ""


@dataclass
class Illustration:
    caption: str
    tags: list[Tag]
    panels: list[Panel]
