"""Boxes in pixels, as drawing tools save them: Pascal VOC, CVAT's XML and LabelMe."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmcdet.data.formats.coco import picture_size
from mmcdet.data.formats.upright_boxes import (
    around_centre,
    box_annotation,
    polygon_annotation,
    turned,
)
from mmcdet.data.records import Annotation, Category, Record
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json

NO_AREA = ("point", "points", "line", "linestrip", "polyline", "skeleton", "tag")
CVAT_WAY_OUT = "Export the task from CVAT as COCO 1.0."


def sorted_categories(records: list[Record]) -> list[Category]:
    """These formats list no classes."""
    names = sorted({box["name"] for record in records for box in record["objects"]})
    return [Category(id=number, name=name) for number, name in enumerate(names, start=1)]


@contextlib.contextmanager
def _reading(file: Path, layout: str) -> Iterator[None]:
    from globox.errors import ParsingError

    try:
        yield
    except (ParsingError, SyntaxError, ValueError, TypeError, KeyError, AssertionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{file} is not {layout}: {cause}. Save it again.") from error


def _xml_root(file: Path) -> Any:
    """Unlike the standard library, lxml reads whichever encoding the file declares."""
    from lxml import etree

    return etree.fromstring(file.read_bytes(), etree.XMLParser(resolve_entities=False))


def is_cvat(file: Path) -> bool:
    with _reading(file, "a Pascal VOC annotation"):
        return _xml_root(file).tag == "annotations"


def add_voc(record: Record, file: Path) -> None:
    with _reading(file, "a Pascal VOC annotation"):
        root = _xml_root(file)
        if root.tag.lower() != "annotation" and root.find("object") is None:
            raise ValueError(f"it holds <{root.tag}>, and no <object>")
        record["objects"] = list(map(_voc_object, root.findall("object")))
        if size := picture_size(root.findtext("size/height"), root.findtext("size/width")):
            record["size"] = size


def _voc_object(node: Any) -> Annotation:
    """A difficult object is neither trained on nor counted, like a COCO crowd."""
    from globox import BoundingBox

    name = (node.findtext("name") or "").strip()
    is_difficult = (node.findtext("difficult") or "").strip().lower() in ("1", "true")
    if (tilted := node.find("robndbox")) is not None:  # roLabelImg's
        *box, radians = (float(tilted.findtext(key)) for key in ("cx", "cy", "w", "h", "angle"))
        corners, degrees = around_centre(*box), math.degrees(radians)
    else:
        corners = list(BoundingBox.from_xml(node).ltrb)
        degrees = float(node.findtext("attributes/attribute[name='rotation']/value") or 0)  # CVAT's
    return turned(box_annotation(name, corners, is_difficult), degrees)


def read_cvat(file: Path, notes: list[str]) -> list[Record]:
    """The export that CVAT calls "CVAT for images"."""
    from globox import BoundingBox

    records: list[Record] = []
    with _reading(file, "CVAT's XML for images"):
        root = _xml_root(file)
        if root.find("track") is not None:
            raise UserError(f"{file} is CVAT's XML for a video. {CVAT_WAY_OUT}")
        for image in root.findall("image"):
            record = Record(id=len(records) + 1, file=image.attrib["name"], objects=[])
            if size := picture_size(image.get("height"), image.get("width")):
                record["size"] = size
            for node in image.findall("*"):
                name = node.get("label", "").strip()
                if node.tag == "box":
                    box = box_annotation(name, BoundingBox.from_cvat(node).ltrb)
                    record["objects"].append(turned(box, float(node.get("rotation", 0))))
                elif node.tag == "polygon":
                    pairs = (pair.split(",") for pair in node.attrib["points"].split(";"))
                    points = [(float(x), float(y)) for x, y in pairs]
                    record["objects"].append(polygon_annotation(name, points))
                elif node.tag in NO_AREA:
                    notes.append(_no_box(node.tag))
                else:
                    raise UserError(f"{file} has a <{node.tag}>, which is not read. {CVAT_WAY_OUT}")
            records.append(record)
    return records


def is_labelme(file: Path) -> bool:
    with contextlib.suppress(UserError):
        content = read_json(file)
        return isinstance(content, dict) and "shapes" in content
    return False


def add_labelme(record: Record, file: Path, notes: list[str]) -> None:
    content, record["objects"] = read_json(file), []
    with _reading(file, "a LabelMe annotation"):
        for shape in content["shapes"]:
            kind, name = shape.get("shape_type") or "polygon", str(shape["label"] or "").strip()
            points = [(float(x), float(y)) for x, y in shape["points"]]
            if kind in NO_AREA:
                notes.append(_no_box(kind))
            elif kind == "circle":  # its centre, and a point on it
                (x, y), side = points[0], 2 * math.dist(*points)
                record["objects"].append(box_annotation(name, around_centre(x, y, side, side)))
            else:  # a rectangle's or a mask's opposite corners, or a polygon
                record["objects"].append(polygon_annotation(name, points))
        if size := picture_size(content.get("imageHeight"), content.get("imageWidth")):
            record["size"] = size


def _no_box(kind: str) -> str:
    return f"shapes of the kind {kind!r} enclose nothing, and are left out."
