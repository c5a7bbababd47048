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

from mmcdet.config import (
    Settings,
    as_overrides,
    load_config,
    room_for,
    stage_config,
    with_overrides,
)
from mmcdet.data.box_files import declared_splits
from mmcdet.data.catalog import DataSpec, check_present, resolve_spec
from mmcdet.data.datasets import load_captions, load_test_boxes, load_training_boxes
from mmcdet.data.images import UnreadableImage, upright_size
from mmcdet.data.records import Dataset
from mmcdet.data.subsets import hold_out
from mmcdet.engine import distributed
from mmcdet.engine.checkpoints import Checkpoint
from mmcdet.errors import UserError
from mmcdet.evaluation.protocols import crowded_cap
from mmcdet.schedule import Amounts, fit_schedule
from mmcdet.text.names import normalize_name

logger = logging.getLogger(__name__)

DEFAULT_RECIPE, FINE_TUNING_RECIPE = "base/frozen_clip_r50.yaml", "finetune/own_data.yaml"
HELD_OUT_SHARE, MOST_HELD_OUT = 0.15, 1000
MEASURED_IMAGES = 1000


@dataclass(frozen=True)
class OwnFiles:
    """The options of `mmcdet train`; docs/own-data.md describes them."""

    boxes: str
    images: str
    captions: str | None = None
    caption_images: str | None = None
    novel: Sequence[str] | None = None
    val_boxes: str | None = None
    val_images: str | None = None
    weights: str | None = None


def own_data_config(files: OwnFiles, config_file: str | None, overrides: Sequence[Any]) -> CfgNode:
    """A `config_file` keeps its own sizes and schedule. `overrides` have the last word."""
    start = Checkpoint.read(files.weights) if files.weights else None
    recipe = config_file or (FINE_TUNING_RECIPE if start else DEFAULT_RECIPE)
    cfg = load_config(recipe, base=start.model_settings(overrides) if start else None)
    asked = with_overrides(cfg, overrides)  # a mistyped key shows before any file is read
    with distributed.one_rank_first():
        train, val, captions = _specs(files)
        boxes = load_training_boxes(train)
        crowding = max(crowded_cap(boxes), crowded_cap(load_test_boxes(val)))
        num_captions = len(load_captions(captions).records) if captions else 0
        has_polygons = cfg.MODEL.MASK_ON and load_test_boxes(train, with_masks=True).has_masks
    own: Settings = {
        "DATASETS.TRAIN": [_entry(train)],
        "DATASETS.GROUNDING": [],
        "DATASETS.CAPTIONS": [_entry(captions)] if captions else [],
        "DATASETS.TEST": [_entry(val)],
        "DATASETS.TEST_CAPTIONS": [],
        "DATALOADER.DROP_TEST_PICTURES": True,
        "CONCEPTS.EXTRA_NAMES": list(files.novel or []) if captions else [],
        "MODEL.MASK_ON": has_polygons,
        **room_for(cfg, crowding),
    }
    if start:
        own |= {"MODEL.WEIGHTS": files.weights, "MODEL.KEEP_START": True}
    if not config_file:
        amounts = Amounts(len(boxes.records), num_captions, _small_box(boxes))
        own |= fit_schedule(cfg, amounts, distributed.choose_device(asked.MODEL.DEVICE).type)
    cfg = with_overrides(cfg, as_overrides(own | _stages(cfg, has_captions=bool(captions))))
    return with_overrides(cfg, overrides)


def _specs(files: OwnFiles) -> tuple[DataSpec, DataSpec, DataSpec | None]:
    """For training, for validation, and of the captions."""

    def spec(name: str, images: str, **own: str) -> DataSpec:
        paths = {key: str(Path(path).expanduser().absolute()) for key, path in own.items()}
        return resolve_spec({"name": name, "images": Path(images).expanduser().absolute(), **paths})

    train = spec("train", files.images, boxes=files.boxes)
    val = spec("val", files.val_images or files.images, boxes=files.val_boxes or files.boxes)
    captions = None
    if files.captions:
        has_pictures = Path(files.captions).is_dir() or files.captions.lower().endswith(".tar")
        folder = files.caption_images or (files.captions if has_pictures else files.images)
        folder = str(Path(folder).parent) if Path(folder).is_file() else folder
        captions = spec("captions", folder, captions=files.captions)
    check_present(filter(None, [train, val, captions]))

    splits = declared_splits(train)
    has_own_val = not files.val_boxes and {"train", "val"} <= set(splits)
    if splits:
        train = dataclasses.replace(train, split="train" if "train" in splits else "all")
    if splits and not files.val_boxes:
        val = dataclasses.replace(val, split="val" if has_own_val else train.split)
    whole, tested = load_test_boxes(train), load_test_boxes(val)
    _check_distinct(files.boxes, whole.class_names)
    _check_novel(files, {*whole.class_names, *tested.class_names})
    held_out = 0
    if has_own_val:
        sizes = len(whole.records), len(tested.records)
        logger.info("The data's own splits have %d pictures to train on, and %d to score.", *sizes)
    elif not files.val_boxes:
        held_out = min(math.ceil(HELD_OUT_SHARE * len(whole.records)), MOST_HELD_OUT)
        held = hold_out(list(whole.records), held_out)[1]
        if not any(record["objects"] for record in held):
            raise UserError(
                f"{files.boxes} has too few pictures with boxes to hold some out. Label more, or "
                "give --val-boxes and --val-images."
            )
        logger.info("Holding out %d of the %d pictures.", len(held), len(whole.records))

    def split(spec: DataSpec, dataset: Dataset) -> DataSpec:
        hidden = set(map(normalize_name, files.novel or ()))
        novel = [name for name in dataset.class_names if normalize_name(name) in hidden]
        return dataclasses.replace(spec, novel=novel, held_out=held_out)

    return split(train, whole), split(val, tested), captions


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
            side = max(upright_size(dataset.path_of(record)))
            shares += [math.sqrt(math.prod(box["bbox"][2:])) / side for box in record["objects"]]
    if not shares:
        raise UserError(f"The pictures of the boxes are not in {dataset.images}. Check --images.")
    return float(np.quantile(shares, 0.25))


def _stages(cfg: CfgNode, has_captions: bool) -> Settings:
    """Each stage trains on what there is. Without captions, those for captions are left out."""
    present = {"boxes", "captions"} if has_captions else {"boxes"}
    sources = {name: stage_config(cfg, name).SOLVER.SOURCES for name in cfg.STAGES}
    if has_captions and not any("captions" in own for own in sources.values()):
        raise UserError("No stage of this config trains on captions. Add them to SOLVER.SOURCES.")
    kept = [name for name, own in sources.items() if has_captions or "captions" not in own]
    settings: Settings = {"STAGES": kept or cfg.STAGES}
    for name in settings["STAGES"]:
        own = [source for source in sources[name] if source in present]
        settings[f"STAGE.{name}.SOLVER.SOURCES"] = own or ["boxes"]
    return settings
