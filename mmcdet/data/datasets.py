"""From a data set's own files to cached records, for training or for testing."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mmcdet.data.audit import twins
from mmcdet.data.builtin.catalog import DataSpec, check_present
from mmcdet.data.captions.caption_files import no_pairs, open_captions
from mmcdet.data.captions.mentions import with_mentions
from mmcdet.data.files.listing import warn_once
from mmcdet.data.formats import coco, goldg
from mmcdet.data.formats.box_files import is_openimages as is_openimages
from mmcdet.data.formats.box_files import open_boxes
from mmcdet.data.formats.registered import registered_records
from mmcdet.data.records import Dataset, Record, RecordFile
from mmcdet.data.subsets import balanced_subset, hold_out
from mmcdet.text.concepts import ConceptVocabulary, Mention
from mmcdet.text.parser import PARSER_VERSION
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import file_digest, without_garbage_collection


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
    state, read = open_boxes(spec, for_training, with_masks)

    def build() -> tuple[list[Record], dict[str, Any]]:
        notes: list[str] = []
        records, categories = read(notes)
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
        is_by_model = any("asked" in record for record in records)
        drops_crowds = for_training and not is_by_model  # a model's crowds are its doubts
        for record in records:
            if drops_crowds and "verified" in record:  # so that a crowd is not taken for absence
                shown = {box["name"] for box in record["objects"]}
                record["verified"] = [name for name in record["verified"] if name not in shown]
            record["objects"] = [
                annotation
                for annotation in record["objects"]
                if annotation["name"] in wanted and not (drops_crowds and annotation["crowd"])
            ]
        records = [record for record in records if keep_empty or record["objects"]]
        kept_ids = {record["id"] for record in records}
        left_out = {
            "image_id": [image_id for image_id in all_ids if image_id not in kept_ids],
            "category_id": [c["id"] for c in categories if c["name"] not in wanted],
        }
        if for_training and spec.subset:
            records = balanced_subset(records, spec.subset)
        counted = [
            [box["name"] for box in record["objects"] if not (for_training and box["crowd"])]
            for record in records
        ]
        images = Counter(name for own in counted for name in set(own))
        boxes = Counter(name for own in counted for name in own)
        if not images:
            _warn(path, notes)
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
            "labellers": coco.read_labellers(path) if is_by_model else None,
            "left_out": left_out,
            "notes": list(dict.fromkeys(notes)),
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
    key = ["boxes", state, options, keep_empty, for_training, with_masks]
    records = RecordFile.cached(key, build)
    _warn(path, records.header["notes"])
    return Dataset(spec.name, Path(spec.images), records)


def _warn(path: Path, notes: Iterable[str]) -> None:
    """Notes are kept with the index, so that a second run shows them too."""
    for note in notes:
        warn_once(f"{path}: {note}")


def load_grounding(spec: DataSpec) -> Dataset:
    if spec.registered:
        raise UserError(f"{spec.name}: DATASETS.GROUNDING takes files in GoldG's format only.")
    path = _annotation_file(spec, "boxes")
    key = ["grounding", file_digest(path), PARSER_VERSION, spec.novel]
    records = RecordFile.cached(key, lambda: goldg.read_grounding(path, spec.novel))
    return Dataset(spec.name, Path(spec.images), records)


def load_captions(spec: DataSpec, parse: bool = True) -> Dataset:
    """Caption records, with their mentions if `parse`. They hold no boxes."""
    path = _annotation_file(spec, "captions")
    state, read = open_captions(spec)

    def build() -> tuple[Iterable[Record], dict[str, Any]]:
        tally: Counter[str] = Counter()
        notes: list[str] = []
        records = read(tally, notes)
        return with_mentions(records) if parse else records, {"left_out": tally, "notes": notes}

    records = RecordFile.cached(["captions", state, parse and PARSER_VERSION], build)
    _warn(path, records.header["notes"])
    if not len(records):
        raise no_pairs(spec)
    return Dataset(spec.name, Path(spec.images), records)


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
    if spec.registered and kind in registered_records(spec.registered).header["kinds"]:
        return Path(spec.registered)
    if not getattr(spec, kind):
        raise UserError(f"The data set {spec.name} has no {kind}. Name one that has.")
    check_present([dataclasses.replace(spec, images="")])  # scoring predictions needs no pictures
    return Path(getattr(spec, kind))


def load_concept_vocabulary(
    datasets: Sequence[Dataset], min_count: int, extra_names: Sequence[str] = ()
) -> ConceptVocabulary:
    def build() -> tuple[list[Record], dict[str, Any]]:
        captions = (
            [Mention.from_json(row) for row in mentions]
            for dataset in datasets
            for record in dataset.records
            for mentions in record["mentions"]
        )
        return [], ConceptVocabulary.from_mentions(captions, min_count, extra_names).as_dict()

    indices = [dataset.records.path.name for dataset in datasets]
    key = ["concepts", indices, PARSER_VERSION, min_count, extra_names]
    return ConceptVocabulary(**RecordFile.cached(key, build).header)
