"""COCO's instance and caption files, and their dialects: LVIS, Objects365, Roboflow, Detic."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmcdet.data.records import Annotation, Category, Record
from mmcdet.errors import UserError
from mmcdet.files import read_json


def read_instances(
    path: Path, renamed: Mapping[str, str] | None = None, with_masks: bool = False
) -> tuple[list[Record], list[Category]]:
    """`renamed` gives new names by category id, as text."""
    content = read_json(path)
    with expecting(path, "COCO instances"):
        records = image_records(path, content)
        for category in content["categories"]:
            category["name"] = (renamed or {}).get(str(category["id"]), str(category["name"]))
        names = {str(category["id"]): category["name"] for category in content["categories"]}
        if len(names) < len(content["categories"]):
            raise UserError(f"{path}: two categories share an id. Give each its own.")
        for record, image in zip(records.values(), content["images"], strict=True):
            record["objects"] = []
            if "neg_category_ids" in image:
                record["verified"] = [names[str(i)] for i in image["neg_category_ids"]]
                record["partial"] = [names[str(i)] for i in image["not_exhaustive_category_ids"]]
        for entry in content["annotations"]:
            name = referenced(path, entry, "category_id", names)
            record = referenced(path, entry, "image_id", records)
            record["objects"].append(box := annotation(path, entry, name))
            if with_masks and (outline := _outline(entry.get("segmentation"))):
                box["mask"] = outline
        return list(records.values()), _categories(path, content)


def read_captions(path: Path) -> list[Record]:
    """The images that have a caption."""
    content = read_json(path)
    with expecting(path, "COCO captions"):
        records = image_records(path, content)
        # Detic's files for Conceptual Captions list the captions with each image.
        listed = [
            {"image_id": image["id"], "caption": caption}
            for image in content["images"]
            for caption in image.get("captions", ())
        ]
        for entry in listed or content["annotations"]:
            record = referenced(path, entry, "image_id", records)
            if caption := " ".join((entry["caption"] or "").split()):
                record.setdefault("captions", []).append(caption)
    return [record for record in records.values() if "captions" in record]


@contextlib.contextmanager
def expecting(path: Path, layout: str) -> Iterator[None]:
    """Turn what goes wrong in walking a file's JSON into a message about that file."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} is not in the {layout} format: {error} is missing.") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is not in the {layout} format: {error}.") from error


def image_records(path: Path, content: dict[str, Any]) -> dict[str, Record]:
    """By id as text, since some tools write 7 in one list and "7" in the other."""
    records: dict[str, Record] = {}
    for image in content["images"]:
        if str(image["id"]) in records:
            raise UserError(f"{path}: two images have the id {image['id']!r}. Give each its own.")
        record = Record(id=image["id"], file=_file_of(image))
        if image.get("height") and image.get("width"):
            record["size"] = [int(image["height"]), int(image["width"])]
        records[str(image["id"])] = record
    return records


def _file_of(image: dict[str, Any]) -> str:
    if "neg_category_ids" in image and "coco_url" in image:  # LVIS mixes COCO's two folders
        return "/".join(image["coco_url"].split("/")[-2:])
    return image["file_name"].replace("\\", "/")


def referenced(path: Path, entry: dict[str, Any], key: str, known: dict[str, Any]) -> Any:
    if str(entry[key]) not in known:
        raise UserError(
            f"{path}: annotation {entry.get('id')} has {key} {entry[key]!r}, which the file does "
            "not list. Add it, or remove the annotation."
        )
    return known[str(entry[key])]


def annotation(path: Path, entry: dict[str, Any], name: str) -> Annotation:
    box = [float(value) for value in entry["bbox"]]
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
        raise UserError(
            f"{path}: annotation {entry.get('id')} has the box {entry['bbox']}. "
            "Write it as [x, y, width, height]."
        )
    area = float(entry.get("area") or box[2] * box[3])
    return Annotation(name=name, bbox=box, area=area, crowd=bool(int(entry.get("iscrowd") or 0)))


def _outline(segmentation: Any) -> Any:
    if not isinstance(segmentation, list):
        return segmentation
    return [part for part in segmentation if len(part) >= 6 and len(part) % 2 == 0]


def _categories(path: Path, content: dict[str, Any]) -> list[Category]:
    # Roboflow lists the other classes' supercategory as a class, with no box.
    used = {str(entry["category_id"]) for entry in content["annotations"]}
    parents = {
        category.get("supercategory")
        for category in content["categories"]
        if category.get("supercategory") != "none"
    }
    categories: dict[str, Category] = {}
    for category in content["categories"]:
        name = category["name"]
        is_placeholder = name in parents and category.get("supercategory") == "none"
        if is_placeholder and str(category["id"]) not in used:
            continue
        if name in categories:
            raise UserError(f"{path}: two categories are named {name!r}. Merge or rename them.")
        categories[name] = Category(id=category["id"], name=name)
        if "frequency" in category:
            categories[name]["frequency"] = category["frequency"]
        if "synonyms" in category:
            categories[name]["synonyms"] = category["synonyms"]
    return list(categories.values())
