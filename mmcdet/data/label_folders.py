"""Boxes kept in a file per picture: YOLO's .txt and Pascal VOC's .xml."""

import math
import xml.etree.ElementTree as ElementTree
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from mmcdet.data.images import IMAGE_SUFFIXES, UnreadableImage, upright_size
from mmcdet.data.records import Annotation, Category, Record
from mmcdet.errors import UserError
from mmcdet.files import file_states, files_below, text_lines

NAME_LISTS = ("classes.txt", "obj.names", "_darknet.labels")
NAME_FOLDERS = 3  # the labels' own, and those above: data.yaml lies beside labels/train/
YOLO_TOLERANCE = 0.1  # fractions may overshoot the picture by so much


def folder_state(labels: Path, images: Path) -> list[Any]:
    """Changes when the labels, the class names or the pictures do."""
    files = [*files_below(labels, {".txt", ".xml"}), *_name_files(labels)]
    files += files_below(images, IMAGE_SUFFIXES)
    return file_states(files)


def read_label_folder(labels: Path, images: Path) -> tuple[list[Record], list[Category]]:
    """A label file has its picture's name. Images and VOC's classes are numbered as sorted."""
    is_voc = bool(xml_files := files_below(labels, {".xml"}))
    files = xml_files or [
        file
        for file in files_below(labels, {".txt"})
        if file.name not in NAME_LISTS and not file.name.upper().startswith("README")
    ]
    if not files:
        raise UserError(f"{labels} has no YOLO .txt or Pascal VOC .xml files. Check the path.")
    names = {} if is_voc else _yolo_names(labels)
    pictures = _pictures_by_stem(images)
    records: list[Record] = []
    unlabelled = sorted(pictures.keys() - {_stem(file, labels) for file in files})
    # To YOLO, a picture with no file shows no object. VOC's folder holds other tasks' pictures too.
    for stem, file in sorted(
        [(_stem(f, labels), f) for f in files] + [(s, None) for s in unlabelled if not is_voc]
    ):
        if len(pictures.get(stem, ())) != 1:
            raise UserError(
                f"{file or labels} needs one picture named {stem} in {images}, but there are "
                f"{len(pictures.get(stem, ()))}. Give the folders of one split, laid out alike."
            )
        (picture,) = pictures[stem]
        record = Record(id=len(records) + 1, file=picture.relative_to(images).as_posix())
        if file and is_voc:
            _add_voc(record, file)
        else:
            _add_yolo(record, file, picture, names)
        records.append(record)
    if is_voc:
        found = sorted({box["name"] for record in records for box in record["objects"]})
        names = dict(enumerate(found, start=1))
    return records, [Category(id=number, name=name) for number, name in names.items()]


def _stem(file: Path, folder: Path) -> str:
    return file.relative_to(folder).with_suffix("").as_posix()


def _pictures_by_stem(images: Path) -> dict[str, list[Path]]:
    pictures: dict[str, list[Path]] = {}
    for file in files_below(images, IMAGE_SUFFIXES):
        pictures.setdefault(_stem(file, images), []).append(file)
    return pictures


def _name_files(labels: Path) -> list[Path]:
    """Nearest first."""
    folders = [labels.resolve(), *labels.resolve().parents][:NAME_FOLDERS]
    return [
        file
        for folder in folders
        for file in [*sorted(folder.glob("*.y*ml")), *(folder / name for name in NAME_LISTS)]
        if file.is_file()
    ]


def _yolo_names(labels: Path) -> dict[int, str]:
    for file in _name_files(labels):
        names: Any
        if file.name in NAME_LISTS:
            names = [line.strip() for line in text_lines(file)]
        else:
            try:  # BaseLoader keeps a class called "no" or "007" as it is spelt
                content = yaml.load(file.read_bytes(), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise UserError(f"{file} is not plain YAML: {error}") from error
            names = content.get("names") if isinstance(content, dict) else None
        if not isinstance(names, list | dict):
            continue
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        listed = {int(n): name for n, name in pairs if name and str(n).isdecimal()}
        if len(set(map(str, listed.values()))) < len(listed):
            raise UserError(f"{file} gives two classes one name. Merge or rename them.")
        return listed
    raise UserError(
        f"{labels} has YOLO labels, but no class names. Put a data.yaml with `names`, or a "
        "classes.txt with a name per line, in that folder or the one above."
    )


def _add_yolo(record: Record, file: Path | None, picture: Path, names: dict[int, str]) -> None:
    from globox import BoundingBox

    record["objects"] = []
    try:
        height, width = record["size"] = upright_size(picture)
    except UnreadableImage:  # it is named and counted when it is read, as in any other format
        height, width = record["size"] = [1, 1]
    for number, line in enumerate(text_lines(file) if file else (), start=1):
        if not line.strip():
            continue
        try:
            label, *values = map(float, line.split())
            is_polygon = len(values) >= 6 and len(values) % 2 == 0
            is_known = label in names and (is_polygon or len(values) in (4, 5))
            in_range = all(-YOLO_TOLERANCE <= value <= 1 + YOLO_TOLERANCE for value in values)
        except ValueError:
            is_known = in_range = False
        if not (is_known and in_range and (is_polygon or min(values[2:]) >= 0)):
            raise UserError(
                f"{file}, line {number}: expected one of the class numbers 0 to {len(names) - 1}, "
                "then x, y, width and height as fractions of the picture, with spaces between."
            )
        if is_polygon:
            xs, ys = [x * width for x in values[::2]], [y * height for y in values[1::2]]
            box = _annotation(names[int(label)], (min(xs), min(ys), max(xs), max(ys)))
            box["mask"] = [[value for point in zip(xs, ys, strict=True) for value in point]]
        else:
            corners = BoundingBox.from_yolo_v5(line, image_size=(width, height)).ltrb
            box = _annotation(names[int(label)], corners)
        record["objects"].append(box)


def _add_voc(record: Record, file: Path) -> None:
    """A difficult object is neither trained on nor counted, like a COCO crowd."""
    from globox import BoundingBox
    from globox.errors import ParsingError

    try:
        root = ElementTree.parse(file).getroot()
        record["objects"] = []
        for node in root.findall("object"):
            box = BoundingBox.from_xml(node)
            is_difficult = (node.findtext("difficult") or "").strip() == "1"
            record["objects"].append(_annotation(box.label.strip(), box.ltrb, is_difficult))
        size = [int(float(root.findtext(f"size/{side}") or 0)) for side in ("height", "width")]
    except (ElementTree.ParseError, ParsingError, ValueError, AssertionError) as error:
        raise UserError(f"{file} is not a Pascal VOC annotation: {error}") from error
    if all(size):  # labelImg sometimes writes zeros
        record["size"] = size


def _annotation(name: str, corners: Sequence[float], crowd: bool = False) -> Annotation:
    left, top, right, bottom = corners
    if not name or not all(map(math.isfinite, corners)):
        raise ValueError("an object lacks its name or a corner.")
    width, height = right - left, bottom - top
    return Annotation(name=name, bbox=[left, top, width, height], area=width * height, crowd=crowd)
