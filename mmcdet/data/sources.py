"""From a config to the data that it trains and tests on."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from detectron2.config import CfgNode

from mmcdet.data.builtin.catalog import DataSpec, check_present, resolve_spec
from mmcdet.data.datasets import (
    load_captions,
    load_concept_vocabulary,
    load_grounding,
    load_test_boxes,
    load_training_boxes,
    without_pictures_of,
)
from mmcdet.data.records import Dataset
from mmcdet.data.samples import SampleMaker
from mmcdet.data.steps import Source
from mmcdet.data.subsets import repeat_factors
from mmcdet.data.unlabelled import load_labels, load_pictures, to_be_labelled
from mmcdet.data.views.augmentations import Augmentations
from mmcdet.data.views.geometry import ResizeCrop, ShortSide
from mmcdet.data.views.shapes import ShapeGroups
from mmcdet.data.views.square import Square
from mmcdet.text.concepts import ConceptVocabulary, concept_of
from mmcdet.text.names import normalize_name
from mmcdet.utils.errors import UserError
from mmcdet.utils.hub import is_pretrained

logger = logging.getLogger(__name__)

DATASETS_KEY = {"boxes": "TRAIN", "grounding": "GROUNDING", "captions": "CAPTIONS"}


@dataclass
class TrainingData:
    sources: list[Source]
    class_names: list[str]  # those with training boxes
    concepts: ConceptVocabulary
    image_counts: Mapping[str, int]  # by class

    @property
    def datasets(self) -> list[Dataset]:
        return [dataset for source in self.sources for dataset in source.datasets]

    @cached_property
    def model_labelled(self) -> list[Dataset]:
        """Any that the stage labels itself come last."""
        return [dataset for dataset in self.datasets if dataset.labellers is not None]

    @property
    def boxed_names(self) -> list[str]:
        """The classes with true boxes, and the head nouns of grounded phrases."""
        nouns = [noun for d in self.datasets for noun in d.records.header.get("nouns", [])]
        return [*self.box_counts, *nouns]

    @cached_property
    def box_counts(self) -> Counter[str]:
        """Of true boxes."""
        counts: Counter[str] = Counter()
        for dataset in (d for d in self.datasets if d.labellers is None):
            counts.update({category["name"]: category["boxes"] for category in dataset.categories})
        return counts

    @property
    def sizes(self) -> dict[str, int]:
        return {f"{d.name} ({s.name})": len(d.records) for s in self.sources for d in s.datasets}

    @property
    def digests(self) -> dict[str, str]:
        """Each changes with its data set's labels."""
        return {f"{d.name} ({s.name})": d.digest for s in self.sources for d in s.datasets}


def source_specs(cfg: CfgNode) -> dict[str, list[DataSpec]]:
    sources = cfg.SOLVER.SOURCES
    if not sources or len(set(sources) & DATASETS_KEY.keys()) < len(sources):
        raise UserError(f"SOLVER.SOURCES is {sources}. List some of: {', '.join(DATASETS_KEY)}.")
    specs = {name: list(map(resolve_spec, cfg.DATASETS[DATASETS_KEY[name]])) for name in sources}
    for name in sources:
        if not specs[name] and not (name == "boxes" and cfg.DATASETS.UNLABELLED):
            raise UserError(
                f"SOLVER.SOURCES has {name}, so DATASETS.{DATASETS_KEY[name]} needs data."
            )
    return specs


def all_specs(cfg: CfgNode) -> list[DataSpec]:
    data = cfg.DATASETS
    others = map(resolve_spec, data.UNLABELLED + data.TEST + data.TEST_CAPTIONS)
    return [*(spec for specs in source_specs(cfg).values() for spec in specs), *others]


def starting_files(cfg: CfgNode) -> list[str]:
    given = cfg.MODEL.WEIGHTS, cfg.LABELLING.WEIGHTS
    return [own for own in given if own and "://" not in own and not is_pretrained(own)]


def check_inputs(stages: Sequence[CfgNode], resuming: bool = False) -> None:
    weights = [] if resuming else [file for cfg in stages for file in starting_files(cfg)]
    check_present((spec for cfg in stages for spec in all_specs(cfg)), weights)


def leaked_classes(trained: Iterable[str], test: Dataset) -> list[str]:
    """The test set's novel classes that have training boxes."""
    spellings = set(map(normalize_name, trained))
    return [name for name in test.novel if normalize_name(name) in spellings]


def load_training_data(cfg: CfgNode, labels: Sequence[Path] = ()) -> TrainingData:
    """Without the `labels` of DATASETS.UNLABELLED, those pictures are there but have no boxes."""
    datasets = {
        name: [_apart(cfg, _load_dataset(cfg, name, spec)) for spec in specs]
        for name, specs in source_specs(cfg).items()
    }
    if "boxes" in datasets:
        specs = list(map(resolve_spec, cfg.DATASETS.UNLABELLED))
        boxed = [name for dataset in datasets["boxes"] for name in dataset.class_names]
        datasets["boxes"] += [_apart(cfg, own) for own in map(load_labels, specs, labels)] or [
            to_be_labelled(cfg, _apart(cfg, load_pictures(spec)), boxed) for spec in specs
        ]
    sources = {name: make_source(cfg, name, own) for name, own in datasets.items()}
    image_counts: Counter[str] = Counter()
    for dataset in sources["boxes"].datasets if "boxes" in sources else ():
        image_counts.update(
            {category["name"]: category["images"] for category in dataset.categories}
        )
    concepts = ConceptVocabulary([], [])
    if "captions" in sources:
        tests = cfg.DATASETS.TEST if cfg.CONCEPTS.ADD_TEST_NAMES else []
        extra_names = cfg.CONCEPTS.EXTRA_NAMES + [
            name
            for entry in tests
            for category in load_test_boxes(resolve_spec(entry)).categories
            for name in [category["name"], *category.get("synonyms", [])]
        ]
        captions = sources["captions"].datasets
        extras = [concept_of(str(name)) for name in extra_names]
        concepts = load_concept_vocabulary(captions, cfg.CONCEPTS.MIN_COUNT, extras)
    return TrainingData(list(sources.values()), list(image_counts), concepts, image_counts)


def _apart(cfg: CfgNode, dataset: Dataset) -> Dataset:
    if not (cfg.DATALOADER.DROP_TEST_PICTURES and cfg.DATASETS.TEST):
        return dataset
    tests = [load_test_boxes(resolve_spec(entry)) for entry in cfg.DATASETS.TEST]
    kept = without_pictures_of(tests, dataset)
    if dropped := len(dataset.records) - len(kept.records):
        logger.info("%s: %d pictures are left out, as they are test pictures.", kept.name, dropped)
    return kept


def _load_dataset(cfg: CfgNode, source: str, spec: DataSpec) -> Dataset:
    if source == "boxes":
        keep_empty = not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
        return load_training_boxes(spec, keep_empty, cfg.MODEL.MASK_ON)
    if source == "grounding":
        return load_grounding(spec)
    dataset = load_captions(spec)
    if left_out := Counter(dataset.records.header["left_out"]):
        logger.info(
            "%s: training on %d pairs; %d pictures are missing, and %d have no caption.",
            *(dataset.name, len(dataset.records), left_out["missing"], left_out["uncaptioned"]),
        )
    return dataset


def make_source(cfg: CfgNode, name: str, datasets: Sequence[Dataset]) -> Source:
    solver, sizes = cfg.SOLVER, cfg.INPUT
    batch, micro_batch = solver.IMS_PER_BATCH, solver.IMS_PER_MICRO_BATCH
    if name == "captions":
        batch, micro_batch = solver.CAPTIONS_PER_BATCH, solver.CAPTIONS_PER_MICRO_BATCH
    if not all(type(limit) in (int, float) and limit > 1 for limit in sizes.SHAPE_GROUPS):
        raise UserError(f"INPUT.SHAPE_GROUPS takes ratios above 1, not {sizes.SHAPE_GROUPS}.")
    flip = sizes.RANDOM_FLIP == "horizontal"
    key = "AUGMENTATIONS" if name == "boxes" else "CAPTION_AUGMENTATIONS"
    more = Augmentations.of(f"INPUT.{key}", sizes[key]) if sizes[key] else None
    resize, soft = _training_resize(sizes, name), cfg.LABELLING.SOFT
    if soft and cfg.MODEL.META_ARCHITECTURE != "TextRCNN":
        raise UserError("Only TextRCNN learns from soft labels. Set LABELLING.SOFT false.")
    maker = SampleMaker(resize, sizes.FORMAT, sizes.PAD_MULTIPLE_TRAIN, flip, more, soft)
    threshold, repeats = cfg.DATALOADER.REPEAT_THRESHOLD, None
    if name == "boxes" and threshold:
        repeats = repeat_factors((r for dataset in datasets for r in dataset.records), threshold)
    keeps_shapes = isinstance(resize, ShortSide) and not (more and more.changes_shapes)
    shapes = ShapeGroups.of(datasets, sizes.SHAPE_GROUPS) if keeps_shapes else None
    return Source(name, datasets, maker, batch, micro_batch, repeats, shapes)


def _training_resize(sizes: CfgNode, source: str) -> ShortSide | ResizeCrop | Square:
    crop, square = sizes.RESIZE_CROP, sizes.SQUARE
    if square.SIDE:  # a crop could cut away what a caption names
        return Square(square.SIDE, square.PAD, (1, 1) if source == "captions" else square.SCALES)
    if source == "captions" and crop.ENABLED:
        return ResizeCrop(crop.CAPTION_SIDE, crop.CAPTION_SCALES)
    if source == "captions":
        return ShortSide(sizes.MIN_SIZE_CAPTIONS, sizes.MAX_SIZE_CAPTIONS)
    if crop.ENABLED:
        return ResizeCrop(crop.SIDE, crop.SCALES)
    return ShortSide(sizes.MIN_SIZE_TRAIN, sizes.MAX_SIZE_TRAIN)


def testing_sample_maker(cfg: CfgNode) -> SampleMaker:
    sizes = cfg.INPUT
    if sizes.SQUARE.SIDE:
        return SampleMaker(Square(sizes.SQUARE.SIDE, sizes.SQUARE.PAD), sizes.FORMAT, 1)
    resize = ShortSide([sizes.MIN_SIZE_TEST], sizes.MAX_SIZE_TEST)
    return SampleMaker(resize, sizes.FORMAT, sizes.PAD_MULTIPLE_TEST)


def held_out_caption_maker(cfg: CfgNode) -> SampleMaker:
    """Whole pictures, at the size that the caption losses were trained on."""
    resize = _training_resize(cfg.INPUT, "captions")
    if isinstance(resize, Square):
        return testing_sample_maker(cfg)
    if isinstance(resize, ResizeCrop):
        resize = ShortSide([resize.side], resize.side)
    resize = ShortSide([max(resize.choices)], resize.max_side)
    return SampleMaker(resize, cfg.INPUT.FORMAT, cfg.INPUT.PAD_MULTIPLE_TRAIN)
