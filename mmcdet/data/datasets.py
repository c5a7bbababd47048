"""From a data set's own files to cached records, for training or for testing."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from mmcdet.data import caption_tables, coco, goldg, label_folders, openimages, web
from mmcdet.data.audit import twins
from mmcdet.data.catalog import DataSpec, check_present
from mmcdet.data.mentions import with_mentions
from mmcdet.data.records import Dataset, Record, RecordFile
from mmcdet.data.subsets import balanced_subset, hold_out
from mmcdet.errors import UserError
from mmcdet.files import (
    cache_root,
    digest,
    file_digest,
    read_json,
    without_garbage_collection,
    write_json,
)
from mmcdet.text.concepts import ConceptVocabulary, Mention
from mmcdet.text.parser import PARSER_VERSION

TSV_SUFFIXES = (".tsv", ".txt")


def is_openimages(spec: DataSpec) -> bool:
    return spec.boxes.lower().endswith(".csv")


def load_test_boxes(spec: DataSpec, with_masks: bool = False) -> Dataset:
    return _load_boxes(spec, keep_empty=not spec.classes, for_training=False, with_masks=with_masks)


def load_training_boxes(
    spec: DataSpec, keep_empty: bool = False, with_masks: bool = False
) -> Dataset:
    """No novel box is in the result, nor any novel class."""
    return _load_boxes(spec, keep_empty=keep_empty, for_training=True, with_masks=with_masks)


@without_garbage_collection()
def _load_boxes(spec: DataSpec, keep_empty: bool, for_training: bool, with_masks: bool) -> Dataset:
    path = _annotation_file(spec, "boxes")

    def build() -> tuple[list[Record], dict[str, Any]]:
        if path.is_dir():
            records, categories = label_folders.read_label_folder(path, Path(spec.images))
        elif is_openimages(spec):
            records, categories = openimages.read_openimages(spec)
        else:
            records, categories = coco.read_instances(path, spec.rename, with_masks)
        all_ids = [record["id"] for record in records]
        if spec.held_out:
            records = hold_out(records, spec.held_out)[not for_training]
        names = {category["name"] for category in categories}
        # A misspelt novel class would be trained on, and its score would mean nothing.
        if unknown := sorted({*spec.classes, *spec.novel} - names):
            raise UserError(f"{path} has no class named {unknown[0]!r}. Spell it as the file does.")
        rare = [c["name"] for c in categories if spec.rare_is_novel and c.get("frequency") == "r"]
        if spec.rare_is_novel and not rare:
            raise UserError(f"{path} marks no class as rare. Give an LVIS file, or list `novel`.")
        novel = list(dict.fromkeys([*spec.novel, *rare]))
        wanted = set(spec.classes or names) - set(novel if for_training else ())
        for record in records:
            record["objects"] = [
                annotation
                for annotation in record["objects"]
                if annotation["name"] in wanted and not (for_training and annotation["crowd"])
            ]
        records = [record for record in records if keep_empty or record["objects"]]
        kept_ids = {record["id"] for record in records}
        left_out = {
            "image_id": [image_id for image_id in all_ids if image_id not in kept_ids],
            "category_id": [c["id"] for c in categories if c["name"] not in wanted],
        }
        if for_training and spec.subset:
            records = balanced_subset(records, spec.subset)
        images = Counter(name for r in records for name in {box["name"] for box in r["objects"]})
        boxes = Counter(box["name"] for record in records for box in record["objects"])
        if not images:
            raise UserError(f"{path} has no box of the wanted classes.")
        if for_training:  # a class with no box would only ever be a negative
            wanted = set(images)
        outlines = {type(box.get("mask")) for record in records for box in record["objects"]}
        if for_training and with_masks and list not in outlines:
            raise UserError(f"{path} has no polygons to learn masks from. Set MODEL.MASK_ON false.")
        return records, {
            "categories": [
                c | {"images": images[c["name"]], "boxes": boxes[c["name"]]}
                for c in categories
                if c["name"] in wanted
            ],
            "novel": novel,
            "left_out": left_out,
            "has_masks": with_masks
            and outlines <= {list, dict}
            and all("size" in record for record in records),
        }

    options: list[Any] = [
        spec.classes,
        spec.novel,
        spec.rare_is_novel,
        dict(spec.rename),
        spec.subset,
        spec.held_out,
    ]
    if is_openimages(spec):
        others = [Path(file) for file in (spec.labels, spec.class_names, spec.hierarchy) if file]
        options += [*map(file_digest, others), spec.images and str(Path(spec.images).absolute())]
    if path.suffix.lower() in (".yaml", ".yml", ".txt", ".xml"):
        raise UserError(f"{path}: for YOLO or VOC, give the folder of one split's label files.")
    if path.is_dir() and (spec.rename or not spec.images):
        raise UserError(f"{path}: YOLO and VOC labels need `images`, and take no `rename`.")
    state = (
        label_folders.folder_state(path, Path(spec.images)) if path.is_dir() else file_digest(path)
    )
    key = ["boxes", state, options, keep_empty, for_training, with_masks]
    return Dataset(spec.name, Path(spec.images), RecordFile.cached(key, build))


def load_grounding(spec: DataSpec) -> Dataset:
    path = _annotation_file(spec, "boxes")
    key = ["grounding", file_digest(path), PARSER_VERSION, spec.novel]
    records = RecordFile.cached(key, lambda: goldg.read_grounding(path, spec.novel))
    return Dataset(spec.name, Path(spec.images), records)


def load_captions(spec: DataSpec) -> Dataset:
    """Caption records with their parsed mentions. They hold no boxes."""
    path, images = _annotation_file(spec, "captions"), Path(spec.images)
    tally: Counter[str] = Counter()
    read: Callable[[], Iterable[Record]]
    if path.is_dir() or path.suffix.lower() == ".tar":
        state: list[Any] = [web.shards_state(path), str(images.absolute())]
        read = functools.partial(web.read_shards, path, images, tally)
    elif (is_table := caption_tables.is_caption_table(path)) or path.suffix.lower() in TSV_SUFFIXES:
        state = [file_digest(path), str(images.absolute()), _last_change_below(images, is_table)]
        reader = caption_tables.read_caption_table if is_table else web.read_tsv
        read = functools.partial(reader, path, images, tally)
    else:
        state, read = [file_digest(path)], functools.partial(coco.read_captions, path)
    key = ["captions", state, PARSER_VERSION]
    records = RecordFile.cached(key, lambda: (with_mentions(read()), {"left_out": tally}))
    if not len(records):
        raise UserError(
            f"{path} has no caption with a picture in {images}. See datasets/README.md."
        )
    return Dataset(spec.name, images, records)


def _last_change_below(folder: Path, in_subfolders: bool) -> int:
    """When a file was last added or removed."""
    folders = [parent for parent, _, _ in folder.walk()] if in_subfolders else [folder]
    return max((parent.stat().st_mtime_ns for parent in folders), default=0)


def without_pictures_of(tests: Sequence[Dataset], dataset: Dataset) -> Dataset:
    """Less the pictures that a test set also has, under any name."""
    # Compared every time: a picture may have been replaced under the same annotations.
    shared = {index for test in tests for index, _ in twins(test, dataset)}
    if not shared:
        return dataset
    kept = (record for index, record in enumerate(dataset.records) if index not in shared)
    key = ["without", dataset.records.path.name, sorted(shared)]
    records = RecordFile.cached(key, lambda: (kept, dataset.records.header))
    if not len(records):
        raise UserError(f"Every picture of {dataset.name} is also a test picture. Give others.")
    return dataclasses.replace(dataset, records=records)


def load_caption_boxes(spec: DataSpec) -> Dataset | None:
    """The boxes of held-out caption images, where the data set has them."""
    return load_test_boxes(dataclasses.replace(spec, classes=())) if spec.boxes else None


def _annotation_file(spec: DataSpec, kind: str) -> Path:
    if not getattr(spec, kind):
        raise UserError(f"The data set {spec.name} has no {kind}. Name one that has.")
    check_present([dataclasses.replace(spec, images="")])  # scoring predictions needs no pictures
    return Path(getattr(spec, kind))


def load_concept_vocabulary(
    datasets: Sequence[Dataset], min_count: int, extra_names: Sequence[str] = ()
) -> ConceptVocabulary:
    key = digest([dataset.records.path.name for dataset in datasets], min_count, extra_names)
    path = cache_root() / "index" / f"{key}.concepts.json"
    if not path.is_file():
        captions = (
            [Mention.from_json(row) for row in mentions]
            for dataset in datasets
            for record in dataset.records
            for mentions in record["mentions"]
        )
        found = ConceptVocabulary.from_mentions(captions, min_count, extra_names)
        write_json(path, found.as_dict())
    return ConceptVocabulary(**read_json(path))
