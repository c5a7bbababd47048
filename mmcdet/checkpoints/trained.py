"""A model rebuilt from a checkpoint alone."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from mmcdet.checkpoints.checkpoint import Checkpoint
from mmcdet.checkpoints.stored_settings import OF_ITS_WEIGHTS
from mmcdet.config import Settings, as_overrides, chosen_settings, flatten, room_for, with_overrides
from mmcdet.data.sources import testing_sample_maker
from mmcdet.methods.base import Method, build_method
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.encoders import TextEncoder, build_text_encoder
from mmcdet.text.name_vectors import NameVectors
from mmcdet.text.names import normalize_name
from mmcdet.utils.distributed import choose_device

TEACHING_MENTIONS = 5  # captions that name a class less often teach nothing of it


def testing_overrides(cfg: CfgNode) -> list[Any]:
    """The keys of a config that say how a model is run. How it was trained is its own to say."""
    wanted = ("INPUT.", "TEST.", "TEXT.", "MODEL.", "DATALOADER.")
    settings = {
        key: value
        for key, value in flatten(cfg).items()
        if key.startswith(wanted) and key not in OF_ITS_WEIGHTS
    }
    return as_overrides(settings | {"MODEL.TIMM.PRETRAINED": False})


def _captioned(saw: Mapping[str, Any]) -> set[str]:
    return {name for name, count in saw.get("mentions", {}).items() if count >= TEACHING_MENTIONS}


class TrainedModel:
    def __init__(
        self,
        source: str | Path | Checkpoint,
        overrides: Sequence[Any] = (),
        trusted: Settings | None = None,
    ) -> None:
        """The checkpoint is not trusted. `overrides` are, as are stored values in `trusted`."""
        self.checkpoint = source if isinstance(source, Checkpoint) else Checkpoint.read(source)
        content = self.checkpoint.content
        self._overrides = list(overrides)
        self._chosen = (trusted or {}) | chosen_settings(overrides)
        self.cfg = with_overrides(
            self.checkpoint.config, ["MODEL.TIMM.PRETRAINED", False, *overrides]
        )
        self.device = choose_device(self.cfg.MODEL.DEVICE)
        self.saw: dict[str, Any] = content["saw"]

        names, vectors = content["vocabulary"]["names"], content["vocabulary"]["vectors"]
        self.detector = self.checkpoint.build_detector(self.cfg, self._chosen)
        self.detector.to(self.device).eval()
        self.threshold: float = content.get("threshold") or self.detector.unfitted_threshold
        known = self.checkpoint.stored_vectors(self.cfg)
        self._vectors = NameVectors(
            lambda: self.text_encoder, self.device, dict(known), vectors.shape[1], as_typed=True
        )
        # From each name that training used, and from its plain form, to the name of its vector.
        concepts = [*self.own_names, *(self.saw["boxes_of"] or ()), *self.saw.get("mentions", ())]
        self._trained = {plain: plain for plain in map(normalize_name, concepts)}
        self._trained |= {normalize_name(name): name for name in names if name in known}
        self._exact = {
            name: name if name in known else normalize_name(name)
            for name in (*self.detector.reference_names, *names)
        }
        self.detector.set_training_vocabulary(names, self.embed)

    def spelling(self, name: str) -> str:
        """A name that matches a trained class or concept stands for it. Any other is as typed."""
        trained = self._exact.get(name) or self._trained.get(normalize_name(name))
        return trained or " ".join(name.replace("_", " ").split())

    def embed(self, names: Sequence[str]) -> torch.Tensor:
        """(names, width)"""
        return self._vectors(list(map(self.spelling, names)))

    def with_room_for(self, detections: int) -> "TrainedModel":
        """This model, or a copy whose caps allow so many boxes a picture."""
        if not (raised := room_for(self.cfg, detections)):
            return self
        return TrainedModel(self.checkpoint, self._overrides + as_overrides(raised), self._chosen)

    @cached_property
    def earlier(self) -> "TrainedModel | None":
        """The model that this was fine-tuned from, if it was kept. Overrides hold for it too."""
        if not (kept := self.checkpoint.earlier):
            return None
        stored = flatten(self.checkpoint.config)
        changes = {key: value for key, value in flatten(self.cfg).items() if value != stored[key]}
        model = TrainedModel(kept, as_overrides(changes), self._chosen)
        sees_alike = testing_sample_maker(model.cfg) == testing_sample_maker(self.cfg)
        if sees_alike and model.detector.has_trunk_of(self.detector):
            model.detector.backbone = self.detector.backbone
            model.detector.test_dtype = self.detector.test_dtype
        return model

    def answering(self, names: Sequence[str]) -> dict[str, list[str]]:
        """The names that each model answers for: `this`, `earlier`, `earlier.earlier`, ..."""
        answers = {}
        for model, rows in self.routes(names):
            path: list[str] = []
            own = self
            while own is not model and own.earlier:
                path, own = [*path, "earlier"], own.earlier
            answers[".".join(path) or "this"] = [names[row] for row in rows]
        return answers

    @property
    def own_names(self) -> list[str]:
        """The classes that its run had boxes of, or was told to learn from captions."""
        extras = map(str, self.cfg.CONCEPTS.EXTRA_NAMES)
        return [*self.checkpoint.content["vocabulary"]["names"], *extras]

    @property
    def taught_names(self) -> set[str]:
        """In their plain forms: those that it answers for, where it has kept an earlier model."""
        if self.checkpoint.taught is not None:
            return set(map(normalize_name, self.checkpoint.taught))
        kept = self.checkpoint.content["earlier"]
        boxed = map(normalize_name, kept["saw"]["boxes_of"] or kept["vocabulary"]["names"])
        captioned = _captioned(self.saw) - _captioned(kept["saw"]) - set(boxed)
        return captioned | set(map(normalize_name, self.own_names))

    @property
    def default_names(self) -> list[str]:
        spellings: dict[str, str] = {}
        for name in self.own_names + (self.earlier.default_names if self.earlier else []):
            spellings.setdefault(normalize_name(name), name)
        return list(spellings.values())

    def routes(self, names: Sequence[str]) -> list[tuple["TrainedModel", list[int]]]:
        """Which model answers for which of the names. A kept one has all that was not taught."""
        if not self.checkpoint.earlier:
            return [(self, list(range(len(names))))]
        taught = self.taught_names
        own = [row for row, name in enumerate(names) if normalize_name(name) in taught]
        rest = sorted(set(range(len(names))) - set(own))
        routes = [(self, own)] if own else []
        if rest and self.earlier:
            for model, rows in self.earlier.routes([names[row] for row in rest]):
                routes.append((model, [rest[row] for row in rows]))
        return routes

    @cached_property
    def text_encoder(self) -> TextEncoder:
        encoder = build_text_encoder(self.cfg, self.device)
        self.checkpoint.restore_text_encoder(encoder)
        return encoder

    @cached_property
    def method(self) -> Method | None:
        """With the teacher and all else that trained it, if this is a stage's last.pth."""
        training = self.checkpoint.training
        if not training:
            return None
        concepts = ConceptVocabulary(**training["concepts"])
        encoder = self.text_encoder
        with self.checkpoint.building():
            method = build_method(self.cfg, self.detector, encoder, concepts)
        for name, extra in method.extras.items():
            self.checkpoint.restore(extra, training["extras"].get(name, {}))
        return method.to(self.device).eval()
