"""Picture sizes, augmentation and step counts that fit a data set and a device.

Work is counted in passes over one picture whose long side is the base: `BASE_SIDE`, or for a vision
transformer the side that its config gives captions.
"""

import math
from dataclasses import dataclass

from detectron2.config import CfgNode

from mmcdet.config import Settings

BASE_SIDE = 448
LONGEST_SIDE = {"cpu": 768, "gpu": 1024}
SMALL_BOX_PIXELS = 40  # what a small box's side is enlarged to, where the work allows it
SMALLER_VIEW, SMALLER_VIEW_WORK = 0.6, 0.7  # its short side over the long one, and its work
MOST_EPOCHS = 40
FEWEST_STEPS = 300
MANY_IMAGES = 1000
FEW_IMAGES_RATE = 0.002  # a short run needs many large steps to learn where edges lie
# On a CPU: four minutes of the backbone and nine of training on two cores, unless data is plenty.
BACKBONE_PASSES, TRAINING_PASSES, CPU_EPOCHS = 1200, 13_000, 6
GPU_PASSES, GPU_EPOCHS = 100_000, 12
CAPTION_EPOCHS, CAPTION_STEPS = 6, {"cpu": 500, "gpu": 5000}
BOXES_FOR_HEADS, BOXES_FOR_BLOCKS = 100, 300
OWL_EPOCHS, OWL_PASSES = {"cpu": 8, "gpu": 30}, {"cpu": 6000, "gpu": GPU_PASSES}
MOST_FLIPPED, OWL_CAPTION_EPOCHS = 200, 3


@dataclass(frozen=True)
class Amounts:
    images: int  # with boxes
    captioned: int
    small_box: float  # the side of a box that is smaller than most, over its picture's long side
    boxes: int = 0
    is_validated: bool = True


def fit_schedule(cfg: CfgNode, amounts: Amounts, device_type: str) -> Settings:
    kind = "cpu" if device_type == "cpu" else "gpu"
    fit = _fit_owl if cfg.MODEL.META_ARCHITECTURE == "Owl" else _fit_boxes_then_captions
    return fit(cfg, amounts, kind) | {
        "DATALOADER.NUM_WORKERS": 1 if kind == "cpu" else 4,
        "CONCEPTS.MIN_COUNT": min(cfg.CONCEPTS.MIN_COUNT, 1 + amounts.captioned // 50),
    }


def _fit_owl(cfg: CfgNode, amounts: Amounts, kind: str) -> Settings:
    """More of the model is tuned only where validation can say whether that helped."""
    count, boxes = amounts.images, amounts.boxes * amounts.is_validated
    batch = 4 if count < MANY_IMAGES or kind == "cpu" else 16
    passes = max(min(OWL_EPOCHS[kind] * count, OWL_PASSES[kind]), 2 * count)
    steps = max(math.ceil(passes / batch), FEWEST_STEPS // 3)
    left_out = {
        "heads": boxes < BOXES_FOR_HEADS,
        "blocks": boxes < BOXES_FOR_BLOCKS or kind == "cpu",
    }
    settings: Settings = {
        "STAGES": [stage for stage in cfg.STAGES if not left_out.get(stage)],
        "SOLVER.IMS_PER_BATCH": batch,
        "STAGE.captions.SOLVER.MAX_ITER": _caption_steps(cfg, amounts, kind, OWL_CAPTION_EPOCHS),
        "STAGE.heads.SOLVER.MAX_ITER": steps if kind == "cpu" else math.ceil(steps / 2),
        "STAGE.blocks.SOLVER.MAX_ITER": steps,
    }
    if kind == "cpu":  # a mirror image takes its own pass through the trunk
        flip = "horizontal" if count <= MOST_FLIPPED else "none"
        settings["STAGE.heads.INPUT.RANDOM_FLIP"] = flip
    elif count >= MANY_IMAGES:
        settings["STAGE.blocks.MODEL.OWL.TUNED_BLOCKS"] = cfg.MODEL.OWL.LAYERS
    return settings


def _caption_steps(cfg: CfgNode, amounts: Amounts, kind: str, epochs: int = CAPTION_EPOCHS) -> int:
    epoch = math.ceil(amounts.captioned / cfg.SOLVER.CAPTIONS_PER_BATCH)
    return max(min(epochs * epoch, CAPTION_STEPS[kind]), epoch, FEWEST_STEPS // 3)


def _fit_boxes_then_captions(cfg: CfgNode, amounts: Amounts, kind: str) -> Settings:
    count = amounts.images
    batch = 2 if count < MANY_IMAGES else 8 if kind == "cpu" else 16
    settings: Settings = {"SOLVER.IMS_PER_BATCH": batch}
    passes = max(min(MOST_EPOCHS * count, GPU_PASSES), GPU_EPOCHS * count)
    if cfg.MODEL.BACKBONE.FREEZE_AT < 5:  # a paper's model, whose own sizes stay
        settings["SOLVER.BASE_LR"] = cfg.SOLVER.BASE_LR / 10
        passes = passes if kind == "gpu" else CPU_EPOCHS * count
    elif count:
        base = cfg.INPUT.MAX_SIZE_CAPTIONS if "_vit_" in cfg.MODEL.BACKBONE.NAME else BASE_SIDE
        side = _side(base, amounts, kind)
        work = (side / base) ** 2
        settings |= _views(side, work * count, amounts, kind)
        if count < MANY_IMAGES:
            settings["SOLVER.BASE_LR"] = FEW_IMAGES_RATE
        if kind == "cpu":
            passes = max(
                min(MOST_EPOCHS * count, round(TRAINING_PASSES / work)), CPU_EPOCHS * count
            )
    return settings | {
        "STAGE.boxes.SOLVER.MAX_ITER": max(math.ceil(passes / batch), FEWEST_STEPS),
        "STAGE.captions.SOLVER.MAX_ITER": _caption_steps(cfg, amounts, kind),
    }


def _side(base: int, amounts: Amounts, kind: str) -> int:
    side = min(SMALL_BOX_PIXELS / max(amounts.small_box, 1e-6), LONGEST_SIDE[kind])
    if kind == "cpu":  # each picture and its mirror image go through the backbone once
        side = min(side, base * math.sqrt(BACKBONE_PASSES / (2 * amounts.images)))
    return max(base, int(side) // 32 * 32)


def _views(side: int, work: float, amounts: Amounts, kind: str) -> Settings:
    """On a CPU, only as many views of a picture as the feature cache has time to be filled with."""
    short_sides, flip = [round(side * share / 10) for share in range(4, 11)], True
    if kind == "cpu":
        flip = 2 * (work + amounts.captioned) <= BACKBONE_PASSES
        has_time = 2 * (work * (1 + SMALLER_VIEW_WORK) + amounts.captioned) <= BACKBONE_PASSES
        short_sides = [round(side * SMALLER_VIEW)] * has_time + [side]
    return {
        "INPUT.MIN_SIZE_TRAIN": short_sides,
        "INPUT.MAX_SIZE_TRAIN": side,
        "INPUT.MIN_SIZE_TEST": side,
        "INPUT.MAX_SIZE_TEST": side,
        "INPUT.RANDOM_FLIP": "horizontal" if flip else "none",
        "MODEL.BACKBONE.CACHE_GB": 12 if kind == "cpu" else 0,
    }
