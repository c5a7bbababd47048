"""YOLO's label files, whose rows do not say whether they hold a box, keypoints or a polygon."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmcdet.data.files.images import UnreadableImage, upright_size
from mmcdet.data.formats.upright_boxes import around_centre, box_annotation, polygon_annotation
from mmcdet.data.records import Annotation, Record
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import text_lines

TOLERANCE = 0.1  # fractions may overshoot the picture by so much
KEYPOINT_TOLERANCE = 0.02  # and keypoints their box
BOX_TASKS, POLYGON_TASKS = ("detect", "pose"), ("segment", "obb")  # as Ultralytics calls them


@dataclass(frozen=True, slots=True)
class _Row:
    file: Path
    line: int
    name: str
    values: list[float]  # after the class


def read_yolo(
    labels: Sequence[tuple[str, Path | None]], images: Path, names: dict[int, str], task: str
) -> list[Record]:
    """`labels` has each picture with its file. One with no file shows no object."""
    rows = [_rows(file, names) if file else [] for _, file in labels]
    after_polygon = _columns_after_polygon([r for own in rows for r in own if r.values[5:]], task)
    records = []
    for number, ((picture, _), own) in enumerate(zip(labels, rows, strict=True), start=1):
        try:
            size = upright_size(images / picture)
        except UnreadableImage:  # it is named and counted when it is read, as in any other format
            size = [1, 1]
        objects = [_annotation(row, after_polygon, size, names) for row in own]
        records.append(Record(id=number, file=picture, objects=objects, size=size))
    return records


def _rows(file: Path, names: dict[int, str]) -> list[_Row]:
    rows = []
    for number, line in enumerate(text_lines(file), start=1):
        if line.strip():
            try:
                label, *values = map(float, line.split())
                rows.append(_Row(file, number, names[label], values))  # type: ignore[index]
            except (ValueError, KeyError):
                raise _bad_row(file, number, names) from None
    return rows


def _bad_row(file: Path, line: int, names: dict[int, str]) -> UserError:
    return UserError(
        f"{file}, line {line}: expected one of the class numbers 0 to {max(names)}, "
        "then x, y, width and height as fractions of the picture, with spaces between."
    )


def _columns_after_polygon(long_rows: list[_Row], task: str) -> int | None:
    """How many follow each polygon, for a confidence and a track id. None if rows hold boxes.

    One row can seldom tell, so all that have over five values decide together.
    """
    if not long_rows or task in BOX_TASKS:
        return None
    rows = [row.values for row in long_rows]
    lengths, lasts = set(map(len, rows)), {values[-1] for values in rows}
    has_track_ids = all(last.is_integer() for last in lasts) and max(lasts) > 1
    if len(lengths) == 1 and task not in POLYGON_TASKS:
        (length,) = lengths
        visibilities = {flag for values in rows for flag in values[6::3]}
        is_pose = (
            length % 3 == 1 and visibilities <= {0, 1, 2} and (length % 2 or 2 in visibilities)
        )
        if is_pose or (length == 6 and has_track_ids):
            return None
        may_be_pose = any(all(_are_keypoints(values, step) for values in rows) for step in (2, 3))
        if may_be_pose or (length == 6 and lasts == {1}):
            raise UserError(
                f"{long_rows[0].file}, line {long_rows[0].line}: the {length} numbers after the "
                "class may be a polygon, or a box with keypoints or a track id. Say which in a "
                "data.yaml beside `names`: `task: segment`, `task: pose` or `task: detect`."
            )
    if all(length % 2 for length in lengths):
        return 1
    return 2 if has_track_ids else 0


def _are_keypoints(values: list[float], step: int) -> bool:
    """Whether the row reads as a box in the picture, then points in that box."""
    left, top, right, bottom = around_centre(*values[:4])
    slack = KEYPOINT_TOLERANCE
    return min(left, top, 1 - right, 1 - bottom) >= -slack and all(
        x == y == 0 or min(x - left, y - top, right - x, bottom - y) >= -slack
        for x, y in zip(values[4::step], values[5::step], strict=False)
    )


def _annotation(
    row: _Row, after_polygon: int | None, size: list[int], names: dict[int, str]
) -> Annotation:
    values, (height, width) = row.values, size
    if after_polygon is not None and len(values) > 5:
        shape = values[: len(values) - after_polygon]
        is_valid = len(shape) >= 6 and len(shape) % 2 == 0
    else:
        shape = values[:4]
        is_valid = len(shape) == 4 and min(shape[2:]) >= 0
        if len(values) == 5:  # a confidence or a track id. Anything else may be an angle.
            is_valid &= 0 <= values[4] <= 1 or (values[4].is_integer() and values[4] >= -1)
    if not (is_valid and all(-TOLERANCE <= value <= 1 + TOLERANCE for value in shape)):
        raise _bad_row(row.file, row.line, names)
    points = [(x * width, y * height) for x, y in zip(shape[::2], shape[1::2], strict=True)]
    if len(points) > 2:
        return polygon_annotation(row.name, points)
    return box_annotation(row.name, around_centre(*points[0], *points[1]))
