"""The checkpoint format; docs/training.md describes its keys. Loading one never runs code."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
from detectron2.config import CfgNode
from torch import nn

from mmcdet.checkpoints.pretrained_owl import read_pretrained
from mmcdet.checkpoints.stored_settings import OF_ITS_MACHINE, check_harmless, stored_config
from mmcdet.checkpoints.tensor_files import read_tensors
from mmcdet.config import Settings, as_overrides, chosen_settings, flatten, with_overrides
from mmcdet.data.records import Labeller
from mmcdet.modeling.detector import OpenVocabularyDetector, build_detector
from mmcdet.text.encoders import TextEncoder
from mmcdet.text.name_vectors import NameVectors
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import replacing
from mmcdet.utils.hub import is_pretrained
from mmcdet.utils.weight_budget import Unfilled, weight_budget

FORMAT_VERSION = 1
SAME_ENCODER_COSINE = 0.999
MOST_KEPT_MODELS = 100
OWN_CONFIG_ADVICE = "Use the config that it was trained with."
# What layers make of sizes that are not meant for them.
BUILDING_ERRORS = (
    RuntimeError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AssertionError,
)


class _Vocabulary(msgspec.Struct):
    names: list[str]
    vectors: torch.Tensor
    references: dict[str, torch.Tensor] = {}
    taught: list[str] | None = None


class _TextEncoder(msgspec.Struct):
    fingerprint: torch.Tensor | None
    weights: dict[str, torch.Tensor] | None


class _Saw(msgspec.Struct):
    datasets: list[str]
    boxes_of: list[str] | None
    test_names_in_concepts: bool | None
    boxes: dict[str, int] = {}
    mentions: dict[str, int] = {}
    pretrained_detector: str | None = None
    model_labelled: list[str] = []
    labellers: list[Labeller] = []


class _Layout(msgspec.Struct):
    """Only to check a file against."""

    model: dict[str, torch.Tensor]
    config: dict[str, Any]
    vocabulary: _Vocabulary
    text_encoder: _TextEncoder
    saw: _Saw
    threshold: float | None = None
    training: dict[str, Any] = {}


def _check_layout(content: Any, path: Path) -> None:
    """Of the checkpoint, and of each that it has kept."""
    for _ in range(MOST_KEPT_MODELS):
        vocabulary = msgspec.convert(content, _Layout).vocabulary
        vectors = vocabulary.vectors
        # A tensor can have a shape that is far larger than its storage.
        is_stored = vectors.nbytes <= path.stat().st_size
        if vectors.dim() != 2 or len(vectors) != len(vocabulary.names) or not is_stored:
            raise msgspec.ValidationError("its class names and vectors do not go together")
        if any(vector.shape != vectors.shape[1:] for vector in vocabulary.references.values()):
            raise msgspec.ValidationError("its vectors differ in width")
        if (content := content.get("earlier")) is None:
            return
    raise msgspec.ValidationError("it holds too many earlier models")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    content: dict[str, Any]
    file: Path | None = None  # with the weights, if `path` is a pretrained model's name or folder

    @classmethod
    def read(cls, path: str | Path) -> "Checkpoint":
        if is_pretrained(path):
            content, file = read_pretrained(path)
            config = flatten(stored_config(content["config"], Path(path)))
            return cls(
                Path(path), content | {"format_version": FORMAT_VERSION, "config": config}, file
            )
        content = read_tensors(path)
        if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
            raise UserError(
                f"{path} was not written by mmcdet. Give a run's model_final.pth. "
                "One of Detic's must go through `mmcdet import-detic` first."
            )
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer mmcdet. Upgrade this one.")
        try:
            _check_layout(content, Path(path))
        except msgspec.ValidationError as error:
            raise UserError(f"{path} is not a whole checkpoint: {error}. Copy it again.") from error
        return cls(Path(path), content)

    @cached_property
    def config(self) -> CfgNode:
        """Less its run's paths and device. To build from it, go through `build_detector`."""
        return stored_config(self.content["config"], self.path)

    @property
    def earlier(self) -> "Checkpoint | None":
        """The one that this was fine-tuned from, if it was kept."""
        content = self.content.get("earlier")
        return Checkpoint(self.path, content) if content else None

    def model_settings(self, overrides: Sequence[Any] = ()) -> Settings:
        """To seed a fine-tuning: its config, less its run's data and schedule.

        They are checked, as are those of the models that it has kept. `overrides` are the user's.
        """
        chosen = chosen_settings(overrides)
        timm_keys = ("MODEL.TIMM.", "MODEL.CLIP_NAMING.TIMM.")
        model: Checkpoint | None = self
        while model:
            check_harmless(flatten(model.config) | chosen, chosen, self.path)
            untrained = {"MODEL.TIMM.PRETRAINED": False}
            own = {key: value for key, value in chosen.items() if key.startswith(timm_keys)}
            model._check_shapes(with_overrides(model.config, as_overrides(own | untrained)))
            model = model.earlier
        of_run = ("CONCEPTS.", "LABELLING.", "SOLVER.", "STAGE", *OF_ITS_MACHINE)
        return {key: v for key, v in flatten(self.config).items() if not key.startswith(of_run)}

    def build_detector(self, cfg: CfgNode, chosen: Settings) -> OpenVocabularyDetector:
        """With its weights, on the CPU. `cfg` is its config, but for what the user has `chosen`."""
        check_harmless(flatten(cfg), chosen, self.path)
        self._check_shapes(cfg)
        with self.building(), Unfilled():
            detector = build_detector(cfg, self._text_width)
        self.restore(detector, self.content["model"])
        return detector

    @property
    def _text_width(self) -> int:
        return self.content["vocabulary"]["vectors"].shape[1]

    def _check_shapes(self, cfg: CfgNode) -> None:
        """On a model that takes no memory. One whose layers need values has only the budget."""
        try:
            with self.building(), torch.device("meta"):
                shapes = build_detector(cfg, self._text_width)
        except UserError as error:
            if not isinstance(error.__cause__, RuntimeError):
                raise
        else:
            self._check_fit(shapes, self.content["model"])

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """For layers that are sized by its config, and are to hold its weights."""
        start = f"{self.path} is of another architecture: its config"
        message = f"{start} asks for far more weights than it holds. {OWN_CONFIG_ADVICE}"
        try:
            with weight_budget((self.file or self.path).stat().st_size, message):
                yield
        except BUILDING_ERRORS as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{start} gives no model ({cause}). {OWN_CONFIG_ADVICE}") from error

    @property
    def training(self) -> dict[str, Any]:
        """What only a stage's last.pth has: the step, solver, concepts and teacher."""
        return self.content.get("training", {})

    @property
    def student(self) -> dict[str, Any]:
        return {key: value for key, value in self.content.items() if key != "training"}

    @property
    def taught(self) -> list[str] | None:
        """The names whose vectors were learned, if that is how it was trained."""
        return self.content["vocabulary"].get("taught")

    def stored_vectors(self, cfg: CfgNode) -> dict[str, torch.Tensor]:
        """By name. Only the learned ones, if `cfg` has other text settings than made them."""
        vocabulary = self.content["vocabulary"]
        own = dict(zip(vocabulary["names"], vocabulary["vectors"], strict=True))
        stored = vocabulary.get("references", {}) | own
        if cfg.TEXT == self.config.TEXT:
            return stored
        return {name: stored[name] for name in self.taught or () if name in stored}

    def restore(
        self,
        module: nn.Module,
        weights: Mapping[str, torch.Tensor],
        advice: str = OWN_CONFIG_ADVICE,
    ) -> None:
        """A key that does not fit is an error."""
        self._check_fit(module, weights, advice)
        module.load_state_dict(weights)

    def _check_fit(
        self,
        module: nn.Module,
        weights: Mapping[str, torch.Tensor],
        advice: str = OWN_CONFIG_ADVICE,
    ) -> None:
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
        theirs, text = stored["fingerprint"], self.config.TEXT
        if theirs is None:  # imported: all that is known is its kind and width
            is_same = encoder.width == self._text_width and encoder.kind == text.ENCODER
        else:
            ours = encoder.fingerprint()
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
    taught: Mapping[str, torch.Tensor] | None = None,
) -> dict[str, Any]:
    """All that detection needs. `saw` says what the model was trained on.

    `taught` has the vectors of names that were learned, and not encoded.
    """
    vectors = detector.class_vectors
    if encoder is not None and cfg.TEXT.TRAINABLE:
        with torch.no_grad():
            vectors = encoder.encode_names(detector.class_names)
    references = {}
    if encoder is not None and (names := tuple(detector.reference_names)):
        references = dict(zip(names, NameVectors.of(encoder)(names).cpu(), strict=True))
    vocabulary = {"names": detector.class_names, "vectors": vectors, "references": references}
    if taught is not None:
        own = dict(zip(detector.class_names, vectors, strict=True))
        rows = [taught.get(name, vector) for name, vector in own.items()]
        vocabulary = {
            "names": detector.class_names,
            "vectors": torch.stack(rows) if rows else vectors,
            "references": references | {n: v.clone() for n, v in taught.items() if n not in own},
            "taught": list(taught),
        }
    return {
        "format_version": FORMAT_VERSION,
        "model": detector.state_dict(),
        "config": flatten(cfg),
        "vocabulary": vocabulary,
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
