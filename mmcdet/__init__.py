"""Open-vocabulary object detection from boxes and captions."""

import importlib
from typing import TYPE_CHECKING, Any

from mmcdet.utils import compat  # noqa: F401
from mmcdet.utils.errors import UserError, require_detectron2

if TYPE_CHECKING:
    from mmcdet.inference.detector import Detector, Prediction

__all__ = ["Detector", "Prediction", "UserError"]


def __getattr__(name: str) -> Any:
    """PyTorch is imported only when it is needed, so that `mmcdet --help` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'mmcdet' has no attribute {name!r}")
    require_detectron2()
    return getattr(importlib.import_module("mmcdet.inference.detector"), name)
