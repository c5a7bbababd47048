"""From a data set's own files to cached records, for training or for testing."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmcdet.data import coco
from mmcdet.data.catalog import DataSpec, check_present
from mmcdet.data.records import Dataset, Record, RecordFile
from mmcdet.errors import UserError
from mmcdet.files import cache_root, digest, file_digest, read_json, write_json
from mmcdet.text.concepts import ConceptVocabulary, Mention
from mmcdet.text.parser import PARSER_VERSION, parse_captions


def load_test_boxes(spec: DataSpec) -> Dataset:
    return _load_boxes(spec, without=(), keep_empty=not spec.classes, for_training=False)


def load_training_boxes(spec: DataSpec, keep_empty: bool = False) -> Dataset:
    """No novel box is in the result, nor any novel class."""
    return _load_boxes(spec, without=spec.novel, keep_empty=keep_empty, for_training=True)


def _load_boxes(
    spec: DataSpec, without: Sequence[str], keep_empty: bool, for_training: bool
) -> Dataset:
    path = _annotation_file(spec, "boxes")

    def build() -> tuple[list[Record], dict[str, Any]]:
        records, categories = coco.read_instances(path)
        names = {category["name"] for category in categories}
        # A misspelt novel class would be trained on, and its score would mean nothing.
        if unknown := sorted({*spec.classes, *spec.novel} - names):
            raise UserError(f"{path} has no class named {unknown[0]!r}. Spell it as the file does.")
        wanted = set(spec.classes or names) - set(without)
        for record in records:
            record["objects"] = [
                annotation
                for annotation in record["objects"]
                if annotation["name"] in wanted and not (for_training and annotation["crowd"])
            ]
        left_out = {
            "image_id": [r["id"] for r in records if not (keep_empty or r["objects"])],
            "category_id": [c["id"] for c in categories if c["name"] not in wanted],
        }
        records = [record for record in records if keep_empty or record["objects"]]
        boxes = Counter(box["name"] for record in records for box in record["objects"])
        if not boxes:
            raise UserError(f"{path} has no box of the wanted classes.")
        if for_training:  # a class with no box would only ever be a negative
            wanted = set(boxes)
        categories = [category for category in categories if category["name"] in wanted]
        return records, {"categories": categories, "left_out": left_out}

    key = ["boxes", file_digest(path), spec.classes, spec.novel, keep_empty, for_training]
    return Dataset(spec.name, Path(spec.images), RecordFile.cached(key, build), tuple(spec.novel))


def load_captions(spec: DataSpec) -> Dataset:
    """Caption records with their parsed mentions. They hold no boxes."""
    path = _annotation_file(spec, "captions")

    def build() -> tuple[Iterator[Record], dict[str, Any]]:
        records = coco.read_captions(path)
        if not records:
            raise UserError(f"{path} has no captions.")
        return _with_mentions(records), {}

    key = ["captions", file_digest(path), PARSER_VERSION]
    return Dataset(spec.name, Path(spec.images), RecordFile.cached(key, build))


def load_caption_boxes(spec: DataSpec) -> Dataset | None:
    """The boxes of held-out caption images, where the data set has them."""
    return load_test_boxes(dataclasses.replace(spec, classes=())) if spec.boxes else None


def _with_mentions(records: Sequence[Record]) -> Iterator[Record]:
    total = sum(len(record["captions"]) for record in records)
    parsed = parse_captions((text for record in records for text in record["captions"]), total)
    for record in records:
        mentions: list[Any] = list(itertools.islice(parsed, len(record["captions"])))
        yield record | {"mentions": mentions}
    next(parsed, None)  # lets the progress bar finish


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
        write_json(path, {"names": found.names, "compounds": sorted(found.compounds)})
    return ConceptVocabulary(**read_json(path))
