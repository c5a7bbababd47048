"""The pictures that a stage has a model label, and the labels once they are made."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.datasets import (
    load_captions,
    load_concept_vocabulary,
    load_training_boxes,
)
from mmcdet.data.files.images import IMAGE_SUFFIXES
from mmcdet.data.files.listing import names_below
from mmcdet.data.formats.box_files import open_boxes
from mmcdet.data.records import Category, Dataset, Record, RecordFile
from mmcdet.data.subsets import hold_out
from mmcdet.text.concepts import Mention, concept_of
from mmcdet.text.names import normalize_name
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import digest


def label_files(cfg: CfgNode) -> list[Path]:
    """Of one stage's config: one for each of DATASETS.UNLABELLED."""
    count = len(cfg.DATASETS.UNLABELLED) if "boxes" in cfg.SOLVER.SOURCES else 0
    folder = Path(cfg.OUTPUT_DIR) / cfg.STAGES[0]
    return [folder / f"labels-{number}.json" for number in range(1, count + 1)]


def load_pictures(spec: DataSpec) -> Dataset:
    """Those with captions, those of a box file, or else all in the folder."""
    if spec.captions:
        return load_captions(spec)
    if spec.boxes:
        state, read = open_boxes(spec, for_training=True, with_masks=False)
        key = ["pictures", state, spec.held_out]
        stored = RecordFile.cached(key, lambda: (_not_held_out(read([])[0], spec), {}))
        if not len(stored):
            raise UserError(f"{spec.boxes} lists no picture.")
        return Dataset(spec.name, Path(spec.images), stored)
    if not (names := names_below(Path(spec.images), IMAGE_SUFFIXES)):
        raise UserError(f"{spec.images} has no pictures. Check the path.")
    records = (Record(id=name, file=name) for name in names)
    stored = RecordFile.cached(["pictures", digest(names)], lambda: (records, {}))
    return Dataset(spec.name, Path(spec.images), stored)


def _not_held_out(records: list[Record], spec: DataSpec) -> list[Record]:
    return hold_out(records, spec.held_out)[0] if spec.held_out else records


def to_be_labelled(cfg: CfgNode, pictures: Dataset, boxed: Sequence[str]) -> Dataset:
    """With the classes to look for, and none of any boxes that the pictures came with.

    `boxed` are the classes that the stage has true boxes of.
    """
    chosen, vocabulary = list(map(str, cfg.LABELLING.CLASSES)), None
    if "mentions" in pictures.records[0]:
        vocabulary = load_concept_vocabulary(
            [pictures], cfg.CONCEPTS.MIN_COUNT, list(map(concept_of, chosen))
        )
    spellings: dict[str, str] = {}
    for name in [*boxed, *(chosen or (vocabulary.names if vocabulary else ()))]:
        spellings.setdefault(normalize_name(name), name)
    if not spellings:
        raise UserError(
            f"Say what to label in {pictures.name}, with --classes or LABELLING.CLASSES."
        )
    by_concept: dict[str, list[str]] = {}
    for name in spellings.values():
        by_concept.setdefault(concept_of(name), []).append(name)

    def blank(number: int, record: Record) -> Record:
        own: Any = {key: value for key, value in record.items() if key in ("file", "span", "size")}
        own |= {"id": number, "objects": [], "asked": None}
        if vocabulary is not None:
            captions = ([Mention.from_json(row) for row in rows] for rows in record["mentions"])
            named = {c.name for mentions in captions for c in vocabulary.resolve(mentions)}
            own["named"] = [name for said in sorted(named) for name in by_concept.get(said, ())]
        return own

    def build() -> tuple[Any, dict[str, Any]]:
        categories = [
            Category(id=number, name=name, images=0, boxes=0)
            for number, name in enumerate(spellings.values(), start=1)
        ]
        records = (blank(*pair) for pair in enumerate(pictures.records, start=1))
        return records, {"categories": categories, "labellers": []}

    key = ["unlabelled", pictures.digest, list(spellings.values()), chosen, cfg.CONCEPTS.MIN_COUNT]
    return dataclasses.replace(pictures, records=RecordFile.cached(key, build))


def load_labels(spec: DataSpec, path: Path) -> Dataset:
    """Every picture stays, so that the stage has the steps that it was planned with."""
    own = DataSpec(f"{spec.name}, model-labelled", spec.images, str(path), exact_names=True)
    return load_training_boxes(own, keep_empty=True)
