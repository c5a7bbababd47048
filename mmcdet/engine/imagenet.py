"""A ResNet's ImageNet weights, in Detectron2's .pkl layout or in torchvision's."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.utils.file_io import PathManager

from mmcdet.engine.checkpoints import read_tensors
from mmcdet.errors import UserError
from mmcdet.modeling.detector import OpenVocabularyDetector

ARRAY_GLOBALS = {
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ARRAY_GLOBALS:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def from_torchvision(key: str) -> str:
    """layer1.0.bn2.bias -> res2.0.conv2.norm.bias"""
    key = re.sub(r"^(?=conv1|bn1)", "stem.", key)
    key = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", key)
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    return key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")


def read_imagenet_weights(address: str) -> tuple[dict[str, torch.Tensor], bool] | None:
    """The weights, and whether they have Caffe2's names. None for any other kind of checkpoint."""
    if not address.endswith(".pkl"):
        content = read_tensors(address)
        weights = content.get("state_dict", content) if isinstance(content, dict) else {}
        if "layer1.0.conv1.weight" not in weights:
            return None
        return {from_torchvision(key): value for key, value in weights.items()}, False
    try:
        with Path(PathManager.get_local_path(address)).open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(
            f"MODEL.WEIGHTS: cannot read {address}: {error}. Give the path of a whole copy."
        ) from error
    from_caffe2 = "__author__" not in content
    arrays = content.get("blobs", content) if from_caffe2 else content["model"]
    return {
        k: torch.tensor(a) for k, a in arrays.items() if not k.endswith("_momentum")
    }, from_caffe2


def load_imagenet_weights(
    detector: OpenVocabularyDetector, weights: dict[str, torch.Tensor], from_caffe2: bool
) -> None:
    wanted = detector.state_dict()
    matched = align_and_update_state_dicts(wanted, weights, c2_conversion=from_caffe2)
    # Caffe2's files have the statistics folded into each norm's weight and bias.
    missing = [
        key
        for key in wanted
        if {"stem", "res2", "res3", "res4", "res5"} & set(key.split("."))
        and ".running_" not in key
        and key not in matched
    ]
    if missing or not matched.keys() & wanted.keys():
        lacking = missing[0] if missing else "weights for this backbone"
        raise UserError(f"MODEL.WEIGHTS: the file has no {lacking}. Check MODEL.BACKBONE.NAME.")
    detector.load_state_dict(wanted | {key: matched[key] for key in matched if key in wanted})
