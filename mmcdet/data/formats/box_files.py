"""Telling which format a data set's boxes are in, and which of its splits is meant."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.files.listing import some_of, suffix_of
from mmcdet.data.files.picture_names import PictureFinder
from mmcdet.data.formats import coco, drawn_shapes, label_folders, openimages
from mmcdet.data.formats.label_folders import ALL
from mmcdet.data.formats.registered import registered_boxes, registered_records
from mmcdet.data.formats.yolo_yaml import YAML_SUFFIXES, Description
from mmcdet.data.records import Category, Record
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import digest, file_digest

# It adds to the list what the user should know of the files.
Reader = Callable[[list[str]], tuple[list[Record], list[Category]]]


def is_openimages(spec: DataSpec) -> bool:
    return spec.boxes.lower().endswith(".csv")


def declared_splits(spec: DataSpec) -> list[str]:
    """Those of Ultralytics' data.yaml, or of VOC's ImageSets."""
    path = Path(spec.boxes)
    if path.is_dir():
        return list(label_folders.voc_splits(path))
    is_yaml = path.suffix.lower() in YAML_SUFFIXES
    return label_folders.yaml_splits(Description.read(path)) if is_yaml else []


def _split_of(spec: DataSpec, for_training: bool) -> str:
    splits = [*declared_splits(spec), ALL]
    if spec.split and spec.split not in splits:
        raise UserError(f"{spec.boxes} has no split {spec.split!r}. Choose {' or '.join(splits)}.")
    usual = "train" if for_training or spec.held_out else "val"
    return spec.split or (usual if usual in splits else ALL)


def open_boxes(spec: DataSpec, for_training: bool, with_masks: bool) -> tuple[Any, Reader]:
    """A cache key that changes with the files, and a function that reads them."""
    if name := spec.registered:
        if spec.rename:
            raise UserError(f"{name}: rename its classes in its metadata's thing_classes.")
        return registered_records(name).path.name, lambda _: registered_boxes(name, with_masks)
    path, images = Path(spec.boxes), Path(spec.images)
    suffix, split = path.suffix.lower(), _split_of(spec, for_training)
    if cvat_file := _cvat_file(path):
        if spec.rename:
            raise UserError(f"{path}: CVAT's classes have no ids to `rename`.")
        return _with_pictures_found(spec, cvat_file, lambda notes: _read_cvat(cvat_file, notes))
    if path.is_dir() or suffix in YAML_SUFFIXES:
        if spec.rename or not spec.images:
            raise UserError(f"{path}: YOLO and VOC labels need `images`, and take no `rename`.")
        if path.is_dir():
            labels = label_folders.labels_of_folder(path, images, split, spec.class_names)
        else:
            labels = label_folders.labels_of_yaml(Description.read(path), images, split)
        return labels.state(), labels.read
    if suffix in (".txt", ".xml"):
        raise UserError(f"{path}: for YOLO or VOC, give the folder of one split's label files.")
    if suffix in (".jsonl", ".ndjson", ".parquet") or path.name == "metadata.csv":
        raise UserError(
            f"{path}: boxes in rows, as Hugging Face keeps them, are not read, because the rows do "
            "not say how their four numbers are meant. Write them as a COCO file."
        )
    if is_openimages(spec):
        files = filter(None, (spec.boxes, spec.labels, spec.class_names, spec.hierarchy))
        state = [
            *(file_digest(Path(file)) for file in files),
            spec.images and str(images.absolute()),
        ]
        return state, lambda _: openimages.read_openimages(spec)
    return _with_pictures_found(
        spec, path, lambda notes: coco.read_instances(path, notes, spec.rename, with_masks)
    )


def _cvat_file(path: Path) -> Path | None:
    """The file itself, or the one in the folder that CVAT exports."""
    file = path / "annotations.xml" if path.is_dir() else path
    is_xml = suffix_of(file.name) == ".xml" and file.is_file()
    return file if is_xml and drawn_shapes.is_cvat(file) else None


def _read_cvat(file: Path, notes: list[str]) -> tuple[list[Record], list[Category]]:
    records = drawn_shapes.read_cvat(file, notes)
    return records, drawn_shapes.sorted_categories(records)


def _with_pictures_found(spec: DataSpec, file: Path, read: Reader) -> tuple[Any, Reader]:
    """For one file that names all of its pictures."""
    if spec.exact_names or not spec.images:
        return file_digest(file), read
    finder = PictureFinder(Path(spec.images))

    def read_and_find(notes: list[str]) -> tuple[list[Record], list[Category]]:
        (records, categories), missing = read(notes), []
        for record in records:
            if found := finder.find(record["file"], file):
                record["file"] = found
            else:
                missing.append(record["file"])
        if missing:
            notes.append(f"pictures are not in the folder of images: {some_of(missing)}.")
        return records, categories

    return [file_digest(file), str(finder.images.absolute()), digest(finder.names)], read_and_find
