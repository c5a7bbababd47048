"""Open Images' CSV files and class hierarchy, expanded as its challenge scores them."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.files.images import upright_size
from mmcdet.data.formats.coco import expecting
from mmcdet.data.records import Annotation, Category, Record
from mmcdet.text.names import normalize_name
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json, text_lines

Relatives = dict[str, set[str]]  # by class name; each set holds the class itself too

# The challenge calls these "Mouse" and "Bench", as it does the animal and the seat.
LATER_NAMES = {"/m/020lf": "Computer mouse", "/m/076lb9": "Training bench"}


def read_openimages(spec: DataSpec) -> tuple[list[Record], list[Category]]:
    """Boxes and positive labels also count for a class's ancestors; negative, for its descendants.

    The files give boxes as fractions. Without an image folder they stay so: each image is 1 x 1.
    """
    if not spec.labels:
        raise UserError(f"The Open Images set {spec.name} needs `labels`, its image-level labels.")
    labels = _class_names(Path(spec.class_names)) if spec.class_names else {}
    ancestors, descendants = _relatives(spec.hierarchy, labels)
    by_spelling = {normalize_name(name): name for name in labels.values()}
    records: dict[str, Record] = {}

    def rows_of(file: str) -> Iterator[tuple[Record, str, dict[str, str]]]:
        for row in csv.DictReader(_lines(Path(file))):
            label, image = row["LabelName"], row["ImageID"]
            name = labels.get(label) or by_spelling.get(normalize_name(label))
            if name is None and label.startswith("/"):
                raise UserError(f"{file} has the class {label}. Name it in a `class_names` file.")
            if name is None:  # some copies give names in place of ids, and add classes
                name = labels[label] = label
                ancestors[name], descendants[name] = {name}, {name}
            if image not in records:
                picture = f"{image}.jpg"
                size = upright_size(Path(spec.images) / picture) if spec.images else [1, 1]
                records[image] = Record(id=image, file=picture, size=size, objects=[], verified=[])
            yield records[image], name, row

    with expecting(Path(spec.boxes), "Open Images boxes"):
        for record, name, row in rows_of(spec.boxes):
            height, width = record["size"]
            left, right = (width * float(row[key]) for key in ("XMin", "XMax"))
            top, bottom = (height * float(row[key]) for key in ("YMin", "YMax"))
            box, is_group = [left, top, right - left, bottom - top], float(row["IsGroupOf"]) == 1
            record["objects"] += [
                Annotation(name=kind, bbox=box, area=box[2] * box[3], crowd=is_group)
                for kind in sorted(ancestors[name])
            ]
    with expecting(Path(spec.labels), "Open Images labels"):
        for record, name, row in rows_of(spec.labels):
            relatives = ancestors if float(row["Confidence"]) else descendants
            record["verified"] += relatives[name]
    for record in records.values():
        record["verified"] = sorted(set(record["verified"]))
    categories = [Category(id=row, name=name) for row, name in enumerate(labels.values(), start=1)]
    return list(records.values()), categories


def _lines(path: Path) -> Iterator[str]:
    return (line for line in text_lines(path) if line.strip(", \r\n"))


def _class_names(path: Path) -> dict[str, str]:
    """By Freebase id, in the file's order. The official file has no header, and some copies do."""
    with expecting(path, "Open Images class list"):
        rows = [(label, name) for label, name, *_ in csv.reader(_lines(path))]
    names = dict(rows[1:] if rows and not rows[0][0].startswith("/") else rows)
    uses = Counter(names.values())
    names |= {label: name for label, name in LATER_NAMES.items() if uses[names.get(label, "")] > 1}
    if twins := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise UserError(f"{path} gives two classes one name, {twins[0]!r}. Rename one of them.")
    return names


def _relatives(hierarchy: str, labels: dict[str, str]) -> tuple[Relatives, Relatives]:
    """Ancestors and descendants. A class may have several parents, and a `Part` is no kind."""
    children: dict[str, set[str]] = {}

    def collect(node: dict[str, Any]) -> None:
        below = node.get("Subcategory", [])
        children.setdefault(node["LabelName"], set()).update(child["LabelName"] for child in below)
        for child in [*below, *node.get("Part", [])]:
            collect(child)

    if hierarchy:
        with expecting(Path(hierarchy), "Open Images hierarchy"):
            collect(read_json(Path(hierarchy)))
    descendants = {
        name: {
            labels[kind]
            for kind in _reachable(label, lambda key: children.get(key, set()))
            if kind in labels
        }
        for label, name in labels.items()
    }
    ancestors = {
        name: {other for other, below in descendants.items() if name in below}
        for name in descendants
    }
    return ancestors, descendants


def _reachable(start: str, neighbours: Callable[[str], set[str]]) -> set[str]:
    seen, waiting = {start}, [start]
    while waiting:
        new = neighbours(waiting.pop()) - seen
        seen |= new
        waiting += new
    return seen
