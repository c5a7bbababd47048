"""COCO's instance and caption files, and their dialects: LVIS, Objects365, Roboflow, Detic."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from mmcdet.data.files.listing import some_of, suffix_of
from mmcdet.data.files.videos import VIDEO_SUFFIXES
from mmcdet.data.formats.upright_boxes import turned
from mmcdet.data.records import Annotation, Category, Labeller, Record
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json


def read_instances(
    path: Path, notes: list[str], renamed: Mapping[str, str] | None = None, with_masks: bool = False
) -> tuple[list[Record], list[Category]]:
    """`renamed` gives new names by category id, as text."""
    content = read_json(path)
    if isinstance(content, dict) and "shapes" in content:
        raise UserError(f"{path} is one picture's LabelMe file. Give the folder of them all.")
    with expecting(path, "COCO instances"):
        records = image_records(path, content)
        is_model_labelled = isinstance(content.get("info"), dict) and "labellers" in content["info"]
        for category in content["categories"]:
            name = (renamed or {}).get(str(category["id"]), category["name"])
            if type(name) not in (str, int) or not str(name).strip():
                raise UserError(f"{path}: category {category['id']} has no name. Give it one.")
            category["name"] = str(name)
        names = {str(category["id"]): category["name"] for category in content["categories"]}
        if len(names) < len(content["categories"]):
            raise UserError(f"{path}: two categories share an id. Give each its own.")
        for record, image in zip(records.values(), content["images"], strict=True):
            record["objects"] = []
            if "neg_category_ids" in image:
                record["verified"] = [names[str(i)] for i in image["neg_category_ids"]]
                record["partial"] = [names[str(i)] for i in image["not_exhaustive_category_ids"]]
            if is_model_labelled:
                asked = image.get("asked_category_ids")
                record["asked"] = asked and [names[str(i)] for i in asked]
        for entry in content["annotations"]:
            name = referenced(path, entry, "category_id", names)
            record = referenced(path, entry, "image_id", records)
            record["objects"].append(box := annotation(path, entry, name))
            if is_model_labelled and "score" in entry:
                box["score"] = float(entry["score"])
            if is_model_labelled and "certainty" in entry:
                box["certainty"] = _certainty(path, entry)
            if with_masks and (outline := _outline(entry.get("segmentation"))):
                box["mask"] = outline
        _check_pixels(path, list(records.values()))
        # `mmcdet predict` lists a video's frames under the video's name.
        frames = [records.pop(str(image["id"])) for image in content["images"] if _is_frame(image)]
        if videos := sorted({frame["file"] for frame in frames}):
            notes.append(f"the frames of videos are left out: {some_of(videos)}.")
        return list(records.values()), _categories(path, content)


def read_labellers(path: Path) -> list[Labeller]:
    with expecting(path, "model-labelled COCO"):
        return msgspec.convert(read_json(path)["info"]["labellers"], list[Labeller])


def _certainty(path: Path, entry: dict[str, Any]) -> float:
    if not 0 < (certainty := float(entry["certainty"])) <= 1:
        raise UserError(
            f"{path}: annotation {entry.get('id')} has the certainty {certainty}. "
            "Give more than 0 and at most 1, or remove the box."
        )
    return certainty


def _is_frame(image: dict[str, Any]) -> bool:
    return "frame" in image and suffix_of(image.get("file_name", "")) in VIDEO_SUFFIXES


def _check_pixels(path: Path, records: list[Record]) -> None:
    """Fractions are not scaled for the user, as they may start from a corner or from the centre."""
    is_fractional = False
    for record in records:
        for box in record["objects"] if record.get("size") != [1, 1] else ():
            if max(box["bbox"]) > 1:
                return
            is_fractional |= any(value % 1 for value in box["bbox"])
    if is_fractional:
        raise UserError(
            f"{path}: every box lies within one pixel, so they seem to be fractions of the "
            "picture. Write them in pixels, as [left, top, width, height]."
        )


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
    except (TypeError, ValueError, AttributeError, OverflowError, msgspec.MsgspecError) as error:
        raise UserError(f"{path} is not in the {layout} format: {error}.") from error


def image_records(path: Path, content: dict[str, Any]) -> dict[str, Record]:
    """By id as text, since some tools write 7 in one list and "7" in the other."""
    records: dict[str, Record] = {}
    for image in content["images"]:
        if str(image["id"]) in records:
            raise UserError(f"{path}: two images have the id {image['id']!r}. Give each its own.")
        record = Record(id=image["id"], file=_file_of(image))
        if size := picture_size(image.get("height"), image.get("width")):
            record["size"] = size
        if "tar_span" in image:  # as `mmcdet convert` writes a picture that lies in a shard
            record["span"] = list(map(int, image["tar_span"]))
        records[str(image["id"])] = record
    return records


def picture_size(height: Any, width: Any) -> list[int] | None:
    """As a file states it. Some tools write zeros, or nothing."""
    size = [float(height or 0), float(width or 0)]
    if not all(0 <= side < math.inf for side in size):
        raise ValueError(f"a picture has the size {width} x {height}, where its pixels should be")
    return list(map(int, size)) if min(size) >= 1 else None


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
    found = Annotation(name=name, bbox=box, area=area, crowd=bool(int(entry.get("iscrowd") or 0)))
    attributes = entry.get("attributes")  # CVAT gives a turned box as it was before the turn
    is_turned = isinstance(attributes, dict) and attributes.get("rotation")
    return turned(found, float(entry["attributes"]["rotation"])) if is_turned else found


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
