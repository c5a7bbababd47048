"""ImageNet weights in Detectron2's .pkl format, such as the paper's MSRA R-50."""

import pickle
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.utils.file_io import PathManager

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


def load_imagenet_weights(detector: OpenVocabularyDetector, address: str) -> None:
    try:
        with Path(PathManager.get_local_path(address)).open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(
            f"MODEL.WEIGHTS: cannot read {address}: {error}. Give the path of a whole copy."
        ) from error
    from_caffe2 = "__author__" not in content
    arrays = content.get("blobs", content) if from_caffe2 else content["model"]
    weights = {key: torch.tensor(a) for key, a in arrays.items() if not key.endswith("_momentum")}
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
        raise UserError(f"MODEL.WEIGHTS: {address} has no {lacking}. Check MODEL.BACKBONE.NAME.")
    detector.load_state_dict(wanted | {key: matched[key] for key in matched if key in wanted})
