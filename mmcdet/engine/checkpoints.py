"""The checkpoint format; docs/training.md describes its keys. Loading one never runs code."""

import os
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import nn

from mmcdet.config import Settings, config_from_settings, flatten, known_settings
from mmcdet.errors import UserError
from mmcdet.files import replacing
from mmcdet.modeling.detector import OpenVocabularyDetector
from mmcdet.text.encoders import ClipEncoder, TextEncoder

FORMAT_VERSION = 1
SAME_ENCODER_COSINE = 0.999


def read_tensors(path: str | Path) -> Any:
    """Any PyTorch file that holds only data."""
    if not Path(path).is_file():
        raise UserError(f"{path}: no such checkpoint. Check the path.")
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, KeyError, IndexError) as error:
        if "Unsupported global" in str(error):
            raise UserError(f"{path} holds code, not only weights, and is refused.") from error
        raise UserError(f"{path} is cut off, or is not a checkpoint. Copy it again.") from error


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, path: str | Path) -> "Checkpoint":
        content = read_tensors(path)
        if not isinstance(content, dict) or "format_version" not in content:
            raise UserError(
                f"{path} was not written by mmcdet. Give a run's model_final.pth. "
                "One of Detic's must go through `mmcdet import-detic` first."
            )
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer mmcdet. Upgrade this one.")
        return cls(Path(path), content)

    @property
    def config(self) -> CfgNode:
        # One that names no precision was scored in float32, and keeps its results.
        settings = {"TEST.DTYPE": "float32"} | known_settings(self.content["config"])
        return config_from_settings(settings, str(self.path))

    def model_settings(self) -> Settings:
        """Its config, less what belonged to its run: the data, schedule, folder and device."""
        of_run: tuple[str, ...] = ("DATASETS.", "CONCEPTS.", "SOLVER.", "STAGE", "OUTPUT_DIR")
        of_run += ("MODEL.WEIGHTS", "MODEL.KEEP_START", "MODEL.DEVICE")
        return {key: v for key, v in flatten(self.config).items() if not key.startswith(of_run)}

    @property
    def training(self) -> dict[str, Any]:
        """What only a stage's last.pth has: the step, solver, concepts and teacher."""
        return self.content.get("training", {})

    @property
    def student(self) -> dict[str, Any]:
        return {key: value for key, value in self.content.items() if key != "training"}

    def stored_vectors(self, cfg: CfgNode) -> dict[str, torch.Tensor]:
        """By class name; none if `cfg` asks for other text settings than they were made with."""
        vocabulary = self.content["vocabulary"]
        if cfg.TEXT != self.config.TEXT:
            return {}
        own = dict(zip(vocabulary["names"], vocabulary["vectors"], strict=True))
        return vocabulary.get("references", {}) | own

    def restore(
        self,
        module: nn.Module,
        weights: Mapping[str, torch.Tensor],
        advice: str = "Use the config that it was trained with.",
    ) -> None:
        """A key that does not fit is an error."""
        wanted = module.state_dict()
        faults = [f"it lacks {key}" for key in wanted if key not in weights]
        faults += [f"the model has no {key}" for key in weights if key not in wanted]
        faults += [
            f"its {key} is {list(weights[key].shape)}, not {list(wanted[key].shape)}"
            for key in wanted
            if key in weights and weights[key].shape != wanted[key].shape
        ]
        if faults:
            raise UserError(
                f"{self.path} is of another architecture: {faults[0]} ({len(faults)} such keys). "
                + advice
            )
        module.load_state_dict(weights)

    def restore_text_encoder(self, encoder: TextEncoder) -> None:
        """Load its weights if they were trained, and refuse an encoder that is another one."""
        stored = self.content["text_encoder"]
        if stored["weights"] is not None:
            if not any(weight.requires_grad for weight in encoder.parameters()):
                raise UserError(
                    f"{self.path} has a trained text encoder. Set TEXT.TRAINABLE true; "
                    "SOLVER.TEXT_LR_FACTOR 0 then keeps it as it is."
                )
            self.restore(encoder, stored["weights"])
        ours, theirs, text = encoder.fingerprint(), stored["fingerprint"], self.config.TEXT
        if theirs is None:  # imported: all that is known is that it was a CLIP of this width
            is_same = len(ours) == self.content["vocabulary"]["vectors"].shape[1]
            is_same &= isinstance(encoder, ClipEncoder)
        else:
            is_same = ours.shape == theirs.shape and bool(ours @ theirs >= SAME_ENCODER_COSINE)
        if not is_same:
            raise UserError(
                f"{self.path} was trained with another text encoder. Set TEXT.ENCODER "
                f"{text.ENCODER} TEXT.MODEL {text.MODEL} TEXT.STATES {text.STATES}."
            )


def student_content(
    cfg: CfgNode,
    detector: OpenVocabularyDetector,
    saw: Mapping[str, Any],
    encoder: TextEncoder | None = None,
) -> dict[str, Any]:
    """All that detection needs. `saw` says what the model was trained on."""
    vectors = detector.class_vectors
    if encoder is not None and cfg.TEXT.TRAINABLE:
        with torch.no_grad():
            vectors = encoder.encode_names(detector.class_names)
    references = {}
    if encoder is not None and (names := tuple(detector.reference_names)):
        references = dict(zip(names, encoder.constant_names(names).cpu(), strict=True))
    return {
        "format_version": FORMAT_VERSION,
        "model": detector.state_dict(),
        "config": flatten(cfg),
        "vocabulary": {"names": detector.class_names, "vectors": vectors, "references": references},
        "text_encoder": {
            "fingerprint": encoder and encoder.fingerprint(),
            "weights": encoder.state_dict() if encoder and cfg.TEXT.TRAINABLE else None,
        },
        "saw": dict(saw),
    }


def write_checkpoint(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        torch.save(_sharing_weights(_on_cpu(content)), file)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave an empty file under the new name


def _sharing_weights(content: dict[str, Any]) -> dict[str, Any]:
    """A tensor that a kept model has too, such as a frozen backbone's, is then stored once."""
    if earlier := content.get("earlier"):
        for key, value in _sharing_weights(earlier)["model"].items():
            if key in content["model"] and torch.equal(value, content["model"][key]):
                content["model"][key] = value
    return content


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value
