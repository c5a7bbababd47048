"""A ResNet's ImageNet weights, in Detectron2's .pkl layout or in torchvision's."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.utils.file_io import PathManager

from mmcdet.checkpoints.tensor_files import read_tensors
from mmcdet.modeling.detector import OpenVocabularyDetector
from mmcdet.utils.errors import UserError
from mmcdet.utils.hub import is_pretrained

ARRAY_GLOBALS = {
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
}
STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
}
# How PyTorch's files began before they were zip files. A pickled tensor still holds such a file.
OLD_FORMAT = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
READING_ERRORS = (
    OSError, EOFError, pickle.UnpicklingError, RuntimeError, ValueError, TypeError, KeyError,
)  # fmt: skip


class _ArrayUnpickler(pickle.Unpickler):
    """Makes arrays and tensors, and calls nothing else. A storage is a flat tensor here."""

    def __init__(self, content: bytes) -> None:
        self.stream = io.BytesIO(content)
        super().__init__(self.stream, encoding="latin1")
        self.storages: dict[str, torch.Tensor] = {}
        self._bytes_left = len(content)

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda content: _read_old_format(content)  # PyTorch's own would run any code
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda flat, offset, size, stride, *_: flat.as_strided(size, stride, offset)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) not in ARRAY_GLOBALS:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)

    def persistent_load(self, pid: Any) -> torch.Tensor:
        _, dtype, key, _, count, *_ = pid
        if key not in self.storages:
            self._bytes_left -= count * getattr(dtype, "itemsize", 1)
            if self._bytes_left < 0:
                raise EOFError("it is cut off")
            self.storages[key] = torch.zeros(count, dtype=dtype)
        return self.storages[key]


def _read_old_format(content: bytes) -> Any:
    """`torch.load` reads it only with leave to run code.

    Five pickles come first: two marks, the machine's traits, the object and its storages' keys.
    Each storage then has its length in eight bytes, and its values.
    """
    unpickler = _ArrayUnpickler(content)
    *_, value, keys = (unpickler.load() for _ in range(5))
    for key in keys:
        target = unpickler.storages[key].view(torch.uint8).numpy()
        unpickler.stream.read(8)
        if unpickler.stream.readinto(target.data) < len(target):
            raise EOFError("it is cut off")
    return value


def _read_file(address: str) -> Any:
    try:
        if address.endswith(".pkl"):
            return _ArrayUnpickler(Path(PathManager.get_local_path(address)).read_bytes()).load()
        if Path(address).is_file():
            with Path(address).open("rb") as file:
                if file.read(len(OLD_FORMAT)) == OLD_FORMAT:
                    return _read_old_format(OLD_FORMAT + file.read())
    except READING_ERRORS as error:
        raise UserError(
            f"MODEL.WEIGHTS: cannot read {address}: {error}. Give the path of a whole copy."
        ) from error
    return read_tensors(address)


def from_torchvision(key: str) -> str:
    """layer1.0.bn2.bias -> res2.0.conv2.norm.bias"""
    key = re.sub(r"^(?=conv1|bn1)", "stem.", key)
    key = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", key)
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    return key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")


def read_imagenet_weights(address: str) -> tuple[dict[str, torch.Tensor], bool] | None:
    """The weights, and whether they have Caffe2's names. None for any other kind of checkpoint."""
    if is_pretrained(address):
        return None
    content = _read_file(address)
    if not address.endswith(".pkl"):
        weights = content.get("state_dict", content) if isinstance(content, dict) else {}
        if "layer1.0.conv1.weight" not in weights:
            return None
        return {from_torchvision(key): value for key, value in weights.items()}, False
    from_caffe2 = "__author__" not in content
    arrays = content.get("blobs", content) if from_caffe2 else content["model"]
    return {
        k: a if isinstance(a, torch.Tensor) else torch.tensor(a)
        for k, a in arrays.items()
        if not k.endswith("_momentum")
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
