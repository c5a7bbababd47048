"""Open-vocabulary object detection from boxes and captions."""

import importlib
from typing import TYPE_CHECKING, Any

from mmcdet.utils import compat  # noqa: F401
from mmcdet.utils.errors import UserError, require_detectron2

if TYPE_CHECKING:
    from mmcdet.inference.detector import Detector, Prediction
    from mmcdet.workflows.api import Run, evaluate, load_config, train

_NAMES_BY_MODULE = {
    "inference.detector": ["Detector", "Prediction"],
    "workflows.api": ["train", "evaluate", "load_config", "Run"],
    # For plug-ins.
    "methods.base": ["Method", "Objective", "Batch", "Partial", "Losses", "METHOD_REGISTRY"],
    "methods.boxes": ["BoxObjective"],
    "methods.captions": ["CaptionBatch"],
    "modeling.detector": ["OpenVocabularyDetector", "Finder", "Images", "Targets"],
    "modeling.regions": ["Regions"],
    "data.canvas": ["Canvas"],
    "data.samples": ["SampleText"],
    "utils.devices": ["send"],
    "losses.registry": ["CAPTION_LOSS_REGISTRY"],
    "engine.hooks": ["HOOK_REGISTRY"],
    "evaluation.evaluators": ["EVALUATOR_REGISTRY"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = ["Detector", "Prediction", "Run", "UserError", "evaluate", "load_config", "train"]


def __getattr__(name: str) -> Any:
    """PyTorch is imported only when it is needed, so that `mmcdet --help` is instant."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'mmcdet' has no attribute {name!r}")
    require_detectron2()
    return getattr(importlib.import_module(f"mmcdet.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return ["UserError", *_MODULE_OF]
