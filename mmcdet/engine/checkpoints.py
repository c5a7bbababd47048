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
from mmcdet.modeling.method import Method
from mmcdet.text.encoders import TextEncoder

FORMAT_VERSION = 1
SAME_ENCODER_COSINE = 0.999


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, path: str | Path) -> "Checkpoint":
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except OSError as error:
            if not Path(path).is_file():
                raise UserError(f"{path}: no such checkpoint. Check the path.") from error
            raise UserError(f"{path} is cut off or unreadable. Copy it again.") from error
        except pickle.UnpicklingError as error:
            raise UserError(f"{path} holds code, not only weights, and is refused.") from error
        except (RuntimeError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is cut off, or is not a checkpoint. Copy it again.") from error
        if not isinstance(content, dict) or "format_version" not in content:
            raise UserError(f"{path} was not written by mmcdet. Give a run's model_final.pth.")
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer mmcdet. Upgrade this one.")
        return cls(Path(path), content)

    @property
    def config(self) -> CfgNode:
        return config_from_settings(known_settings(self.content["config"]), str(self.path))

    def model_settings(self) -> Settings:
        """Its config, less what belonged to its run: the data, schedule, folder and device."""
        of_run = ("DATASETS.", "SOLVER.", "STAGE", "OUTPUT_DIR", "MODEL.WEIGHTS", "MODEL.DEVICE")
        return {key: v for key, v in flatten(self.config).items() if not key.startswith(of_run)}

    @property
    def training(self) -> dict[str, Any]:
        """What only a stage's last.pth has: the step, solver, concepts and teacher."""
        return self.content.get("training", {})

    def restore(self, module: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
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
                "Use the config that it was trained with."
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
        ours, theirs = encoder.fingerprint(), stored["fingerprint"]
        if ours.shape != theirs.shape or ours @ theirs < SAME_ENCODER_COSINE:
            text = self.config.TEXT
            raise UserError(
                f"{self.path} was trained with another text encoder. Set TEXT.ENCODER "
                f"{text.ENCODER} TEXT.MODEL {text.MODEL} TEXT.STATES {text.STATES}."
            )


def model_content(cfg: CfgNode, method: Method, saw: Mapping[str, Any]) -> dict[str, Any]:
    """All that detection needs. `saw` says what the model was trained on."""
    encoder, names = method.text_encoder, method.detector.class_names
    with torch.no_grad():
        vectors = encoder.encode_names(names)
    return {
        "format_version": FORMAT_VERSION,
        "model": method.detector.state_dict(),
        "config": flatten(cfg),
        "vocabulary": {"names": names, "vectors": vectors},
        "text_encoder": {
            "fingerprint": encoder.fingerprint(),
            "weights": encoder.state_dict() if cfg.TEXT.TRAINABLE else None,
        },
        "saw": dict(saw),
    }


def write_checkpoint(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        torch.save(_on_cpu(content), file)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave an empty file under the new name


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value
