"""From the shapes that people draw to upright boxes."""

import math
from collections.abc import Sequence

from mmcdet.data.records import Annotation


def box_annotation(name: str, corners: Sequence[float], crowd: bool = False) -> Annotation:
    left, top, right, bottom = corners
    if not name or not all(map(math.isfinite, corners)):
        raise ValueError("an object lacks its name or a corner")
    width, height = right - left, bottom - top
    return Annotation(name=name, bbox=[left, top, width, height], area=width * height, crowd=crowd)


def polygon_annotation(name: str, points: Sequence[Sequence[float]]) -> Annotation:
    xs, ys = zip(*points, strict=True)
    box = box_annotation(name, (min(xs), min(ys), max(xs), max(ys)))
    if len(points) > 2:
        box["mask"] = [[value for point in points for value in point]]
    return box


def around_centre(x: float, y: float, width: float, height: float) -> list[float]:
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def turned(box: Annotation, degrees: float) -> Annotation:
    """The upright box that encloses `box` once it is turned about its centre."""
    if not degrees:
        return box
    left, top, width, height = box["bbox"]
    cos, sin = (abs(f(math.radians(degrees))) for f in (math.cos, math.sin))
    sides = width * cos + height * sin, width * sin + height * cos
    corners = around_centre(left + width / 2, top + height / 2, *sides)
    return box_annotation(box["name"], [round(value, 6) for value in corners], box["crowd"])
