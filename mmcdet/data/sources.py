"""From a config to the data that it trains and tests on."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from detectron2.config import CfgNode

from mmcdet.data.catalog import DataSpec, resolve_spec
from mmcdet.data.datasets import (
    load_captions,
    load_concept_vocabulary,
    load_grounding,
    load_test_boxes,
    load_training_boxes,
)
from mmcdet.data.records import Dataset
from mmcdet.data.samples import SampleMaker
from mmcdet.data.steps import Source
from mmcdet.data.subsets import repeat_factors
from mmcdet.errors import UserError
from mmcdet.text.concepts import ConceptVocabulary

logger = logging.getLogger(__name__)

DATASETS_KEY = {"boxes": "TRAIN", "grounding": "GROUNDING", "captions": "CAPTIONS"}


@dataclass
class TrainingData:
    sources: list[Source]
    class_names: list[str]  # those with training boxes
    concepts: ConceptVocabulary


def source_specs(cfg: CfgNode) -> dict[str, list[DataSpec]]:
    sources = cfg.SOLVER.SOURCES
    if not sources or len(set(sources) & DATASETS_KEY.keys()) < len(sources):
        raise UserError(f"SOLVER.SOURCES is {sources}. List some of: {', '.join(DATASETS_KEY)}.")
    specs = {name: list(map(resolve_spec, cfg.DATASETS[DATASETS_KEY[name]])) for name in sources}
    for name in sources:
        if not specs[name]:
            raise UserError(
                f"SOLVER.SOURCES has {name}, so DATASETS.{DATASETS_KEY[name]} needs data."
            )
    return specs


def all_specs(cfg: CfgNode) -> list[DataSpec]:
    tested = map(resolve_spec, cfg.DATASETS.TEST + cfg.DATASETS.TEST_CAPTIONS)
    return [*(spec for specs in source_specs(cfg).values() for spec in specs), *tested]


def load_training_data(cfg: CfgNode) -> TrainingData:
    sources = {name: _load_source(cfg, name, specs) for name, specs in source_specs(cfg).items()}
    class_names = _class_names(sources["boxes"].datasets) if "boxes" in sources else []
    concepts = ConceptVocabulary([], [])
    if "captions" in sources:
        tests = cfg.DATASETS.TEST if cfg.CONCEPTS.ADD_TEST_NAMES else []
        extra_names = _class_names([load_test_boxes(resolve_spec(entry)) for entry in tests])
        captions = sources["captions"].datasets
        concepts = load_concept_vocabulary(captions, cfg.CONCEPTS.MIN_COUNT, extra_names)
    return TrainingData(list(sources.values()), class_names, concepts)


def _class_names(datasets: Sequence[Dataset]) -> list[str]:
    return list(dict.fromkeys(name for dataset in datasets for name in dataset.class_names))


def _load_source(cfg: CfgNode, name: str, specs: Sequence[DataSpec]) -> Source:
    solver, sizes = cfg.SOLVER, cfg.INPUT
    if name == "captions":
        datasets = list(map(load_captions, specs))
        for dataset in datasets:
            if left_out := Counter(dataset.records.header["left_out"]):
                logger.info(
                    "%s: training on %d pairs; %d pictures are missing, and %d have no caption.",
                    *(
                        dataset.name,
                        len(dataset.records),
                        left_out["missing"],
                        left_out["uncaptioned"],
                    ),
                )
        short_sides, max_side = sizes.MIN_SIZE_CAPTIONS, sizes.MAX_SIZE_CAPTIONS
        batch, micro_batch = solver.CAPTIONS_PER_BATCH, solver.CAPTIONS_PER_MICRO_BATCH
    else:
        keep_empty = not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
        datasets = [
            load_grounding(spec) if name == "grounding" else load_training_boxes(spec, keep_empty)
            for spec in specs
        ]
        short_sides, max_side = sizes.MIN_SIZE_TRAIN, sizes.MAX_SIZE_TRAIN
        batch, micro_batch = solver.IMS_PER_BATCH, solver.IMS_PER_MICRO_BATCH
    if batch < 1:
        raise UserError(f"A batch of {name} has {batch} images. Take it out of SOLVER.SOURCES.")
    flip = sizes.RANDOM_FLIP == "horizontal"
    maker = SampleMaker(short_sides, max_side, sizes.FORMAT, sizes.PAD_MULTIPLE_TRAIN, flip)
    threshold, repeats = cfg.DATALOADER.REPEAT_THRESHOLD, None
    if name == "boxes" and threshold:
        repeats = repeat_factors((r for dataset in datasets for r in dataset.records), threshold)
    return Source(name, datasets, maker, batch, micro_batch, repeats)


def testing_sample_maker(cfg: CfgNode) -> SampleMaker:
    sizes = cfg.INPUT
    return SampleMaker(
        [sizes.MIN_SIZE_TEST], sizes.MAX_SIZE_TEST, sizes.FORMAT, sizes.PAD_MULTIPLE_TEST
    )


def held_out_caption_maker(cfg: CfgNode) -> SampleMaker:
    """At the size that the caption losses were trained on."""
    sizes = cfg.INPUT
    return SampleMaker(
        [max(sizes.MIN_SIZE_CAPTIONS)],
        sizes.MAX_SIZE_CAPTIONS,
        sizes.FORMAT,
        sizes.PAD_MULTIPLE_TRAIN,
    )
