"""From a user's own files to a whole config: the splits, and a schedule that fits them."""

import contextlib
import dataclasses
import difflib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from mmcdet.checkpoints.checkpoint import Checkpoint
from mmcdet.config import (
    Settings,
    as_overrides,
    chosen_settings,
    load_config,
    room_for,
    stage_config,
    with_overrides,
)
from mmcdet.data.builtin.catalog import DataSpec, check_present, resolve_spec
from mmcdet.data.datasets import load_captions, load_test_boxes, load_training_boxes
from mmcdet.data.files.images import UnreadableImage, upright_size
from mmcdet.data.formats.box_files import declared_splits
from mmcdet.data.records import Dataset
from mmcdet.data.subsets import hold_out
from mmcdet.data.unlabelled import load_pictures
from mmcdet.evaluation.protocols import crowded_cap
from mmcdet.text.names import normalize_name
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError
from mmcdet.utils.hub import DEFAULT_WEIGHTS
from mmcdet.workflows.schedule import Amounts, fit_schedule

logger = logging.getLogger(__name__)

OWL_RECIPE, FINE_TUNING_RECIPE = "finetune/owl.yaml", "finetune/own_data.yaml"
FROZEN_CLIP_RECIPE, STUDENT_RECIPE = "finetune/frozen_clip.yaml", "finetune/student.yaml"
NOT_OF_OWL = (
    *("MODEL.TIMM.", "MODEL.FUSION.", "MODEL.CENTERNET.", "MODEL.RPN.", "MODEL.ROI_HEADS."),
    *("MODEL.CLIP_NAMING.", "INPUT.MIN_SIZE", "INPUT.MAX_SIZE", "STAGE.boxes."),
)
HELD_OUT_SHARE, MOST_HELD_OUT = 0.15, 1000
FEWEST_TO_HOLD_OUT, FEWEST_PER_CLASS = 10, 1.5  # pictures
MEASURED_IMAGES = 1000


@dataclass(frozen=True)
class OwnFiles:
    """The options of `mmcdet train`; docs/own-data.md describes them."""

    boxes: str | None = None
    images: str | None = None
    captions: str | None = None
    caption_images: str | None = None
    novel: Sequence[str] | None = None
    val_boxes: str | None = None
    val_images: str | None = None
    weights: str | None = None
    classes: Sequence[str] | None = None
    labeller: str | None = None

    @property
    def needs_labels(self) -> bool:
        return bool(self.classes or self.labeller)


def training_config(files: OwnFiles, config_file: str | None, overrides: Sequence[Any]) -> CfgNode:
    """Of `mmcdet train`, from a config, from the user's own files, or from both."""
    given = {name for name, value in dataclasses.asdict(files).items() if value}
    if config_file and given <= {"weights"}:
        return load_recipe(
            config_file, [*["MODEL.WEIGHTS", files.weights] * len(given), *overrides]
        )
    if not (given & {"boxes", "captions"} or (files.needs_labels and files.images)):
        raise UserError(
            "Give --boxes, --captions or --classes with --images, or a --config-file without other "
            "data."
        )
    if files.needs_labels and files.boxes and not files.captions:
        raise UserError(
            "--images are the pictures of --boxes, so there are none to label. Add others, as in "
            "DATASETS.UNLABELLED '[{images: DIR}]' LABELLING.CLASSES '[a, b]' LABELLING.WEIGHTS W."
        )
    for option, needed in (("val_images", "val_boxes"), ("caption_images", "captions")):
        if option in given and needed not in given:
            raise UserError(f"--{option} needs --{needed}.".replace("_", "-"))
    return own_data_config(files, config_file, overrides)


def load_recipe(config_file: str, overrides: Sequence[Any]) -> CfgNode:
    """One that starts from an OWL is laid over that model's own settings."""
    cfg = load_config(config_file, overrides)
    if cfg.MODEL.META_ARCHITECTURE != "Owl" or not cfg.MODEL.WEIGHTS:
        return cfg
    return load_config(config_file, overrides, _start(cfg.MODEL.WEIGHTS).model_settings(overrides))


def _start(weights: str) -> Checkpoint:
    with distributed.one_rank_first():  # for downloads
        return Checkpoint.read(weights)


def own_data_config(files: OwnFiles, config_file: str | None, overrides: Sequence[Any]) -> CfgNode:
    """A `config_file` keeps its own sizes and schedule, unless it says SOLVER.FIT_TO_DATA.

    `overrides` have the last word.
    """
    chosen = chosen_settings(overrides)  # a mistyped key shows before any file is read
    with distributed.one_rank_first():
        train, val, captions = _specs(files)
    unlabelled = None
    if files.needs_labels:
        unlabelled = captions or _spec("images", "--classes", files.images)
        check_present([unlabelled])
        config_file = config_file or (None if files.weights else STUDENT_RECIPE)
    cfg = _recipe(files.weights, config_file, overrides)
    is_owl = cfg.MODEL.META_ARCHITECTURE == "Owl"
    if is_owl and (unused := [key for key in chosen if key.startswith(NOT_OF_OWL)]):
        raise UserError(
            f"{unused[0]} has no effect on OWL, which this run starts from. Leave it out, or add "
            f"--config-file {FROZEN_CLIP_RECIPE}."
        )
    if not (train or unlabelled or is_owl or files.weights):
        raise UserError("Captions alone need a trained detector to start from. Add --weights.")
    with distributed.one_rank_first():
        amounts, crowding = _measure(train, val, captions)
        if unlabelled:
            count = amounts.images + len(load_pictures(unlabelled).records)
            amounts = dataclasses.replace(amounts, images=count)
        has_polygons = cfg.MODEL.MASK_ON and (not train or load_test_boxes(train, True).has_masks)
    own: Settings = {
        "DATASETS.TRAIN": [_entry(train)] if train else [],
        "DATASETS.GROUNDING": [],
        "DATASETS.UNLABELLED": [_entry(unlabelled)] if unlabelled else [],
        "DATASETS.CAPTIONS": [_entry(captions)] if captions else [],
        "DATASETS.TEST": [_entry(val)] if val else [],
        "DATASETS.TEST_CAPTIONS": [],
        "DATALOADER.DROP_TEST_PICTURES": True,
        "CONCEPTS.EXTRA_NAMES": list(files.novel or []) if captions else [],
        "MODEL.MASK_ON": has_polygons,
        **room_for(cfg, crowding),
    }
    if unlabelled:
        own["LABELLING.WEIGHTS"] = files.labeller or DEFAULT_WEIGHTS
        own["LABELLING.CLASSES"] = list(files.classes or [])
    if files.weights:
        own |= {"MODEL.WEIGHTS": files.weights, "MODEL.KEEP_START": True, "TEST.KEEP_BEST": True}
    if chosen.get("SOLVER.FIT_TO_DATA", cfg.SOLVER.FIT_TO_DATA or not config_file):
        device = distributed.choose_device(chosen.get("MODEL.DEVICE", cfg.MODEL.DEVICE))
        own |= fit_schedule(cfg, amounts, device.type)
    present = {"boxes"} if train or unlabelled else set()
    stages = own.get("STAGES", cfg.STAGES)
    # A recipe's self-training stage labels the user's captioned pictures, or is left out.
    self_trained = [name for name in stages if _labels_own_pictures(cfg, name)]
    if captions and present:
        own |= {f"STAGE.{name}.DATASETS.UNLABELLED": [_entry(captions)] for name in self_trained}
    else:
        stages = [name for name in stages if name not in self_trained] or stages
    own |= _stages(cfg, stages, present | ({"captions"} if captions else set()))
    return with_overrides(with_overrides(cfg, as_overrides(own)), overrides)


def _recipe(weights: str | None, config_file: str | None, overrides: Sequence[Any]) -> CfgNode:
    """Less the `overrides`, which only say which start is meant and what may be trusted in it."""
    if not weights:
        plain = load_config(config_file or OWL_RECIPE, overrides)
        weights = plain.MODEL.WEIGHTS if plain.MODEL.META_ARCHITECTURE == "Owl" else None
    if not weights:
        return load_config(config_file or OWL_RECIPE)
    base = _start(weights).model_settings(overrides)
    usual = OWL_RECIPE if base["MODEL.META_ARCHITECTURE"] == "Owl" else FINE_TUNING_RECIPE
    return load_config(config_file or usual, base=base)


def _measure(
    train: DataSpec | None, val: DataSpec | None, captions: DataSpec | None
) -> tuple[Amounts, int]:
    """Also gives the cap on detections that crowded pictures need, or 0."""
    num_captions = len(load_captions(captions).records) if captions else 0
    crowding = crowded_cap(load_test_boxes(val)) if val else 0
    if not train:
        return Amounts(0, num_captions, 1.0), crowding
    boxes = load_training_boxes(train)
    total = sum(category["boxes"] for category in boxes.categories)
    amounts = Amounts(len(boxes.records), num_captions, _small_box(boxes), total, bool(val))
    return amounts, max(crowding, crowded_cap(boxes))


def _spec(name: str, option: str, images: str | None, **own: str) -> DataSpec:
    if not images:
        raise UserError(f"{option} needs --images, the folder of its pictures.")
    paths = {key: str(Path(path).expanduser().absolute()) for key, path in own.items()}
    return resolve_spec({"name": name, "images": Path(images).expanduser().absolute(), **paths})


def _specs(files: OwnFiles) -> tuple[DataSpec | None, DataSpec | None, DataSpec | None]:
    """For training, for validation, and of the captions."""
    train = _spec("train", "--boxes", files.images, boxes=files.boxes) if files.boxes else None
    val, captions = None, None
    if files.val_boxes:
        val = _spec("val", "--val-boxes", files.val_images or files.images, boxes=files.val_boxes)
    if files.captions:
        has_pictures = Path(files.captions).is_dir() or files.captions.lower().endswith(".tar")
        folder = files.caption_images or (files.captions if has_pictures else files.images)
        folder = str(Path(folder).parent) if folder and Path(folder).is_file() else folder
        captions = _spec("captions", "--captions", folder, captions=files.captions)
    check_present(filter(None, [train, val, captions]))
    if train:
        train, val = _split(train, val)
    elif not val:
        logger.info("There is no --val-boxes, so this run is not scored.")
    known = [load_test_boxes(own).class_names if own else [] for own in (train, val)]
    _check_novel(files, {*known[0], *known[1]})
    hidden = set(map(normalize_name, files.novel or ()))
    train, val = (
        own and dataclasses.replace(own, novel=[n for n in names if normalize_name(n) in hidden])
        for own, names in zip((train, val), known, strict=True)
    )
    return train, val, captions


def _split(train: DataSpec, val: DataSpec | None) -> tuple[DataSpec, DataSpec | None]:
    """Validation is on what is given, on the data's own split, on held-out pictures, or on none."""
    if splits := declared_splits(train):
        train = dataclasses.replace(train, split="train" if "train" in splits else "all")
    whole = load_test_boxes(train)
    _check_distinct(train.boxes, whole.class_names)
    if val:
        return train, val
    if {"train", "val"} <= set(splits):
        val = dataclasses.replace(train, name="val", split="val")
        sizes = len(whole.records), len(load_test_boxes(val).records)
        logger.info("The data's own splits have %d pictures to train on, and %d to score.", *sizes)
        return train, val
    total, classes = len(whole.records), sum(bool(c["boxes"]) for c in whole.categories)
    count = min(math.ceil(HELD_OUT_SHARE * total), MOST_HELD_OUT)
    held = hold_out(list(whole.records), count)[1]
    is_few = total < max(FEWEST_TO_HOLD_OUT, FEWEST_PER_CLASS * classes)
    if is_few or not any(record["objects"] for record in held):
        logger.warning(
            "%d pictures are too few to hold any out, so all are trained on and the run is not "
            "scored. Give --val-boxes and --val-images to see whether training helps.",
            total,
        )
        return train, None
    logger.info("Holding out %d of the %d pictures.", len(held), total)
    train = dataclasses.replace(train, held_out=count)
    return train, dataclasses.replace(train, name="val")


def _check_distinct(file: str, names: Sequence[str]) -> None:
    first_of: dict[str, str] = {}
    for name in names:
        if (first := first_of.setdefault(normalize_name(name), name)) != name:
            raise UserError(
                f"{file} has the classes {first!r} and {name!r}, which read as one name: case, "
                "dashes and plurals do not count. Merge them, or rename one."
            )


def _check_novel(files: OwnFiles, known: set[str]) -> None:
    """A class that only captions name is in no box file. But so is a misspelt one."""
    spellings = {normalize_name(name): name for name in known}
    for name in files.novel or ():
        if normalize_name(name) in spellings:
            continue
        close = difflib.get_close_matches(normalize_name(name), spellings, n=1, cutoff=0.8)
        if close or not files.captions:
            hint = f"Did you mean {spellings[close[0]]!r}?" if close else "Spell it as they do."
            raise UserError(f"--novel: the box files have no class named {name!r}. {hint}")
        logger.info("%s has no boxes, so it is learned from the captions but not scored.", name)


def _entry(spec: DataSpec) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(spec).items() if value}


def _small_box(dataset: Dataset) -> float:
    """The lower quartile of the boxes' sides, as shares of their pictures' long sides."""
    shares = []
    for index in dataset.records.evenly_spaced(MEASURED_IMAGES):
        record = dataset.records[index]
        with contextlib.suppress(UnreadableImage):  # training names and counts it
            side = max(
                record["size"] if "span" in record else upright_size(dataset.path_of(record))
            )
            shares += [math.sqrt(math.prod(box["bbox"][2:])) / side for box in record["objects"]]
    if not shares:
        raise UserError(f"The pictures of the boxes are not in {dataset.images}. Check --images.")
    return float(np.quantile(shares, 0.25))


def _labels_own_pictures(cfg: CfgNode, stage: str) -> bool:
    pictures = stage_config(cfg, stage).DATASETS.UNLABELLED
    return bool(pictures) and not cfg.DATASETS.UNLABELLED


def _stages(cfg: CfgNode, stages: Sequence[str], present: set[str]) -> Settings:
    """Each stage trains on what there is. Those that are for what is missing are left out."""
    sources = {name: stage_config(cfg, name).SOLVER.SOURCES for name in stages}
    for_captions = [name for name, own in sources.items() if "captions" in own]
    if "captions" not in present:
        stages = [name for name in stages if name not in for_captions] or stages
    elif not for_captions:
        raise UserError("No stage of this config trains on captions. Add them to SOLVER.SOURCES.")
    elif "boxes" not in present:
        stages = for_captions
    settings: Settings = {"STAGES": list(stages)}
    for name in stages:
        own = [source for source in sources[name] if source in present]
        settings[f"STAGE.{name}.SOLVER.SOURCES"] = own or ["boxes"]
    return settings
