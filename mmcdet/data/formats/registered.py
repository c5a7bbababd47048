"""Data sets in Detectron2's `DatasetCatalog`, with their metadata's classes."""

import functools
from collections.abc import Callable
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from mmcdet.data.records import Annotation, Category, Record, RecordFile
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import digest


def registered_records(name: str) -> RecordFile:
    """With all that the data set has. The header has its `categories`, and the `kinds` of label."""
    return _records(name, DatasetCatalog[name])


def forget_registered() -> None:
    """A function is called once for each command, since its files may change in between."""
    _records.cache_clear()


@functools.lru_cache(maxsize=16)
def _records(name: str, load: Callable[[], list[dict[str, Any]]]) -> RecordFile:
    entries, metadata = load(), MetadataCatalog.get(name)  # loading may set the classes
    names = list(map(str, metadata.get("thing_classes", [])))
    own_ids = {n: own for own, n in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    if len(set(names)) < len(names):
        raise UserError(f"The thing_classes of {name} have a name twice. A class is its name.")
    try:
        records = [_record(number, entry, names) for number, entry in enumerate(entries)]
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"The data set {name} is not in Detectron2's standard form, or its metadata's "
            f"thing_classes lack a category_id: {error!r}."
        ) from error
    if len({record["id"] for record in records}) < len(records):
        raise UserError(f"The data set {name} has an image_id twice. Give each picture its own.")
    header = {
        "categories": [Category(id=own_ids.get(n, n), name=own) for n, own in enumerate(names)],
        "kinds": [kind for kind in ("objects", "captions") if any(r.get(kind) for r in records)],
    }
    return RecordFile.cached(["registered", digest(records, header)], lambda: (records, header))


def _record(number: int, entry: dict[str, Any], names: list[str]) -> Record:
    own_id = entry.get("image_id", number)
    record = Record(
        id=own_id if isinstance(own_id, str) else int(own_id), file=str(entry["file_name"])
    )
    record["objects"] = [_annotation(own, names) for own in entry.get("annotations", ())]
    if "height" in entry:
        record["size"] = [int(entry["height"]), int(entry["width"])]
    if captions := entry.get("captions"):
        record["captions"] = [captions] if isinstance(captions, str) else list(captions)
    return record


def _annotation(entry: dict[str, Any], names: list[str]) -> Annotation:
    corners = BoxMode.convert(list(map(float, entry["bbox"])), entry["bbox_mode"], BoxMode.XYXY_ABS)
    left, top, right, bottom = corners
    if not 0 <= entry["category_id"] < len(names):
        raise KeyError(entry["category_id"])
    box = Annotation(
        name=names[entry["category_id"]],
        bbox=[left, top, right - left, bottom - top],
        area=float(entry.get("area", (right - left) * (bottom - top))),
        crowd=bool(entry.get("iscrowd") or entry.get("difficult")),
    )
    if isinstance(outline := entry.get("segmentation"), dict):
        counts = outline["counts"]
        box["mask"] = outline | {"counts": counts.decode() if isinstance(counts, bytes) else counts}
    elif isinstance(outline, list) and outline:
        box["mask"] = [list(map(float, polygon)) for polygon in outline]
    return box


def registered_boxes(name: str, with_masks: bool) -> tuple[list[Record], list[Category]]:
    stored = registered_records(name)
    records = list(stored)
    for record in records:
        record.pop("captions", None)
        for box in () if with_masks else record["objects"]:
            box.pop("mask", None)
    return records, stored.header["categories"]


def registered_captions(name: str) -> list[Record]:
    records = [record for record in registered_records(name) if "captions" in record]
    for record in records:
        del record["objects"]
    return records
