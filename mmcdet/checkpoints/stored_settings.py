"""What a checkpoint's config may ask for. docs/predicting.md states the limits.

A user's own config and command line are not held to any of this.
"""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from mmcdet.config import (
    MOST_DETECTIONS,
    Settings,
    config_from_settings,
    known_settings,
    takes_text,
)
from mmcdet.utils.errors import UserError

# Never read from a checkpoint.
OF_ITS_MACHINE = (
    *("DATASETS.", "OUTPUT_DIR", "MODEL.WEIGHTS", "MODEL.KEEP_START", "MODEL.DEVICE"),
    *("INPUT.AUGMENTATIONS", "INPUT.CAPTION_AUGMENTATIONS", "SOLVER.HOOKS", "SOLVER.WRITERS"),
    *("TEST.EVALUATORS", "TEST.EVAL_PERIOD", "TEST.KEEP_BEST"),
    *("LABELLING.WEIGHTS", "LABELLING.CLASSES", "LABELLING.THRESHOLD"),
)
# A checkpoint that lacks one of these keys was made with this value, and keeps its results.
WHERE_UNNAMED = {
    "TEST.DTYPE": "float32",
    "MMCDET.TEACHER.ATTENTION": "heads",
    "MODEL.TIMM.SWIN_PADS_FIRST": False,
}
# Trained weights would fit another value of these, but were not made for it.
OF_ITS_WEIGHTS = ("MODEL.TIMM.SWIN_PADS_FIRST",)
# Sizes that no weights vouch for. The first pattern that fits a key holds.
LIMITS = {
    "INPUT.MIN_SIZE_*": 4096,
    "INPUT.MAX_SIZE_*": 16_384,
    "INPUT.*SIDE": 4096,
    "INPUT.*SCALES": 4,
    "INPUT.PAD_MULTIPLE_*": 1024,
    "*.POST_NMS_TOPK_*": MOST_DETECTIONS,
    "*TOPK*": 4 * MOST_DETECTIONS,
    "*_PER_IMAGE": MOST_DETECTIONS,
    "TEST.IMS_PER_BATCH": 256,
    "*.POOLER_RESOLUTION": 64,
    "*.NUM_CONV*": 64,
    "*.NUM_FC": 64,
    "*.EXTRA_LEVELS": 8,
    "*.CLIP_NAMING.ZOOM": 2,
    "*.CACHE_GB": 1000,
    "*.NUM_REGIONS": 10_000,
    "*.NUM_CONCEPTS": 100_000,
    "*.COUNT": 10_000,
    "*.TEACHER.LAYERS": 24,
    "*.TEACHER.WIDTH": 2048,
    "*.TEACHER.FEEDFORWARD": 8192,
    "DATALOADER.REPEAT_THRESHOLD": 1,
    "TEXT.MAX_TOKENS": 512,
}
# timm's options that only shape or regularise a network. Others can name files.
TIMM_OPTIONS = {
    **dict.fromkeys(["always_partition", "dynamic_img_size", "strict_img_size"], 1),
    **dict.fromkeys(["drop_path_rate", "drop_rate", "drop_block_rate", "zero_init_last"], 1),
    **dict.fromkeys(["depths", "layers", "num_heads", "window_size", "patch_size"], 64),
    **dict.fromkeys(["channels", "dims", "embed_dim", "img_size"], 4096),
    **dict.fromkeys(["mlp_ratio", "width_factor"], 8),
    "output_stride": 32,
}
MOST_ITEMS, MOST_NAMES, LONGEST_TEXT = 256, 100_000, 4096
TIMM_NAME = re.compile(r"[\w.-]+")  # one of timm's own: no hf-hub: or local-dir:


def stored_config(stored: Settings, path: Path) -> CfgNode:
    settings = {k: v for k, v in known_settings(stored).items() if not k.startswith(OF_ITS_MACHINE)}
    for key, value in settings.items():
        if not _is_plain(key, value):
            raise UserError(
                f"{path} is refused: its {key} is not a plain value or a short list. "
                "Get the checkpoint again, from a source that you trust."
            )
    return config_from_settings(WHERE_UNNAMED | settings, str(path))


def _is_plain(key: str, value: Any) -> bool:
    """Lists that share their items can unfold without end, and so can text that is read as YAML."""
    if key.endswith(".TIMM.OPTIONS") and isinstance(value, list):  # a mapping is refused by name
        value = [None if isinstance(item, dict) else item for item in value]
    if isinstance(value, str) and not takes_text(key):
        return False
    most = MOST_NAMES if key == "CONCEPTS.EXTRA_NAMES" else MOST_ITEMS
    return all(
        count <= most
        and isinstance(item, list | tuple | str | int | float | None)
        and not (isinstance(item, str) and len(item) > LONGEST_TEXT)
        for count, item in enumerate(_items(value))
    )


def _items(value: Any) -> Iterator[Any]:
    """The value, and all that it holds at any depth."""
    waiting = [value]
    while waiting:
        yield (item := waiting.pop())
        waiting += item if isinstance(item, list | tuple) else ()


def check_harmless(settings: Settings, chosen: Settings, path: Path) -> None:
    """All of `settings` but those that the user has `chosen`."""
    for key, value in settings.items():
        if (key not in chosen or chosen[key] != value) and (fault := _fault(key, value)):
            raise UserError(
                f"{path} is refused: its {key} {fault}. If you trust the file, give that key "
                "and its value yourself."
            )


def _fault(key: str, value: Any) -> str | None:
    if (key, value) == ("MODEL.CLIP_NAMING.TIMM.NAME", ""):  # no ResNet beside the backbone
        return None
    if key.endswith(".TIMM.NAME"):
        return None if TIMM_NAME.fullmatch(value) else f"is {value!r}, not one of timm's own"
    if key.endswith(".TIMM.OPTIONS"):
        return _timm_fault(value)
    limit = next((LIMITS[rule] for rule in LIMITS if fnmatch.fnmatchcase(key, rule)), None)
    if limit is None or _is_within(value, limit):
        return None
    return f"is {value!r}, and a checkpoint may ask for at most {limit:,}"


def _timm_fault(options: Sequence[Any]) -> str | None:
    for name, value in zip(options[::2], options[1::2], strict=False):
        if not isinstance(name, str) or name not in TIMM_OPTIONS:
            return f"has {name!r}, which a checkpoint may not set"
        if not _is_within(value, TIMM_OPTIONS[name]):
            return (
                f"has {name} {value!r}, and a checkpoint may ask for at most {TIMM_OPTIONS[name]:,}"
            )
    return None


def _is_within(value: Any, limit: int) -> bool:
    numbers = (item for item in _items(value) if not isinstance(item, list))
    return all(isinstance(number, int | float) and 0 <= number <= limit for number in numbers)
