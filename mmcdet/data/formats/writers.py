"""Writing a data set, as it was read, in the COCO, YOLO or Pascal VOC format."""

import json
import xml.etree.ElementTree as ElementTree
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from mmcdet.data.files.images import upright_size
from mmcdet.data.files.listing import warn_once
from mmcdet.data.files.picture_names import folded
from mmcdet.data.records import Category, Dataset, Labeller, Record
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import replacing


def write_coco(dataset: Dataset, path: Path) -> None:
    write_coco_records(path, dataset.records, dataset.categories, dataset.labellers)


def write_coco_records(
    path: Path,
    records: Iterable[Record],
    categories: Sequence[Category],
    labellers: Sequence[Labeller] | None,
) -> None:
    """Boxes keep the data's own ids. Captioned pictures may share theirs, and are numbered."""
    ids = {category["name"]: category["id"] for category in categories}
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, record in enumerate(records, start=1):
        image: dict[str, Any] = {"id": record["id"] if ids else number, "file_name": record["file"]}
        image |= zip(("height", "width"), record.get("size", ()), strict=False)
        if "span" in record:
            image["tar_span"] = record["span"]
        if "verified" in record:
            boxed = {box["name"] for box in record["objects"]}
            image["neg_category_ids"] = [ids[n] for n in record["verified"] if n not in boxed]
            image["not_exhaustive_category_ids"] = [ids[n] for n in record.get("partial", [])]
        if (asked := record.get("asked")) is not None:
            image["asked_category_ids"] = [ids[name] for name in asked if name in ids]
        images.append(image)
        for row in _coco_rows(record, ids):
            annotations.append({"id": len(annotations) + 1, "image_id": image["id"], **row})
    info = {"description": "model-labelled", "labellers": labellers} if labellers else {}
    content = {"info": info, "images": images, "annotations": annotations}
    listed = [
        {key: value for key, value in category.items() if key not in ("images", "boxes")}
        for category in categories
    ]
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        json.dump(content | {"categories": listed} if ids else content, file)


def _coco_rows(record: Record, ids: dict[str, int | str]) -> Iterator[dict[str, Any]]:
    yield from ({"caption": caption} for caption in record.get("captions", []))
    for box in record.get("objects", []):
        row = {"category_id": ids[box["name"]], "bbox": box["bbox"], "area": box["area"]}
        outline = {"segmentation": box["mask"]} if "mask" in box else {}
        of_model = {key: value for key, value in box.items() if key in ("score", "certainty")}
        yield {**row, "iscrowd": int(box["crowd"]), **outline, **of_model}


def write_yolo(dataset: Dataset, folder: Path) -> None:
    numbers = {name: number for number, name in enumerate(dataset.class_names)}
    with replacing(folder) as scratch:
        for record, file, (height, width) in _label_files(dataset, scratch, ".txt"):
            lines = []
            for box in record["objects"]:
                if box["crowd"]:
                    warn_once("YOLO cannot mark crowds or difficult objects, so they are left out.")
                    continue
                x, y, w, h = box["bbox"]
                left, right = (min(max(value / width, 0), 1) for value in (x, x + w))
                top, bottom = (min(max(value / height, 0), 1) for value in (y, y + h))
                values = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
                lines.append(" ".join([str(numbers[box["name"]]), *map("{:.8f}".format, values)]))
            file.write_text("".join(f"{line}\n" for line in lines), encoding="ascii")
        names = yaml.safe_dump({"names": dict(enumerate(numbers))}, allow_unicode=True)
        (scratch / "data.yaml").write_text(names, encoding="utf-8")


def write_voc(dataset: Dataset, folder: Path) -> None:
    with replacing(folder) as scratch:
        for record, file, (height, width) in _label_files(dataset, scratch, ".xml"):
            root = ElementTree.Element("annotation")
            _add_fields(root, filename=PurePosixPath(record["file"]).name)
            _add_fields(ElementTree.SubElement(root, "size"), width=width, height=height, depth=3)
            for box in record["objects"]:
                node = ElementTree.SubElement(root, "object")
                _add_fields(node, name=box["name"], difficult=int(box["crowd"]))
                x, y, w, h = box["bbox"]
                corners = {"xmin": x, "ymin": y, "xmax": x + w, "ymax": y + h}
                texts = {key: f"{round(value, 4):.10g}" for key, value in corners.items()}
                _add_fields(ElementTree.SubElement(node, "bndbox"), **texts)
            ElementTree.indent(root)
            file.write_bytes(ElementTree.tostring(root, "utf-8"))


def _add_fields(parent: ElementTree.Element, **fields: Any) -> None:
    for tag, value in fields.items():
        ElementTree.SubElement(parent, tag).text = str(value)


def _label_files(
    dataset: Dataset, folder: Path, suffix: str
) -> Iterator[tuple[Record, Path, list[int]]]:
    """Each record with the file that is to hold it, and its picture's height and width."""
    taken: dict[str, str] = {}
    for record in dataset.records:
        picture = PurePosixPath(record["file"])
        if picture.is_absolute() or ".." in picture.parts or not picture.name:
            raise UserError(
                f"The picture {record['file']!r} is not below {dataset.images}, so its labels have "
                "no place. Give --images a folder that holds all the pictures."
            )
        name = picture.with_suffix(suffix)
        if (key := folded(str(name))) in taken:
            raise UserError(
                f"{taken[key]} and {picture} would share the label file {name}. Rename one of them."
            )
        taken[key] = str(picture)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        yield record, folder / name, record.get("size") or upright_size(dataset.path_of(record))
