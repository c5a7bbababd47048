"""A model rebuilt from a checkpoint alone."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from mmcdet.config import as_overrides, flatten, with_overrides
from mmcdet.engine.checkpoints import Checkpoint
from mmcdet.engine.distributed import choose_device
from mmcdet.engine.names import NameVectors
from mmcdet.modeling.detector import build_detector
from mmcdet.modeling.method import Method, build_method
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.encoders import TextEncoder, build_text_encoder
from mmcdet.text.names import normalize_name

UNFITTED_THRESHOLD = 0.5
TEACHING_MENTIONS = 5  # captions that name a class less often teach nothing of it


def testing_overrides(cfg: CfgNode) -> list[Any]:
    """The keys of a config that say how a model is run. How it was trained is its own to say."""
    wanted = ("INPUT.", "TEST.", "TEXT.", "MODEL.", "DATALOADER.")
    settings = {key: value for key, value in flatten(cfg).items() if key.startswith(wanted)}
    return as_overrides(settings | {"MODEL.TIMM.PRETRAINED": False})


def _captioned(saw: Mapping[str, Any]) -> set[str]:
    return {name for name, count in saw.get("mentions", {}).items() if count >= TEACHING_MENTIONS}


class TrainedModel:
    def __init__(self, source: str | Path | Checkpoint, overrides: Sequence[Any] = ()) -> None:
        self.checkpoint = source if isinstance(source, Checkpoint) else Checkpoint.read(source)
        content = self.checkpoint.content
        here = ["MODEL.DEVICE", "auto", "MODEL.TIMM.PRETRAINED", False]
        self.cfg = with_overrides(self.checkpoint.config, [*here, *overrides])
        self.device = choose_device(self.cfg.MODEL.DEVICE)
        self.saw: dict[str, Any] = content["saw"]
        self.threshold: float = content.get("threshold") or UNFITTED_THRESHOLD

        names, vectors = content["vocabulary"]["names"], content["vocabulary"]["vectors"]
        self.detector = build_detector(self.cfg, text_width=vectors.shape[1])
        self.checkpoint.restore(self.detector, content["model"])
        self.detector.to(self.device).eval()
        known = self.checkpoint.stored_vectors(self.cfg)
        self.embed = NameVectors(lambda: self.text_encoder, self.device, known, vectors.shape[1])
        self.detector.set_training_vocabulary(names, self.embed)

    @cached_property
    def earlier(self) -> "TrainedModel | None":
        """The model that this was fine-tuned from, if it was kept. Overrides hold for it too."""
        content, stored = self.checkpoint.content.get("earlier"), flatten(self.checkpoint.config)
        if not content:
            return None
        changes = {key: value for key, value in flatten(self.cfg).items() if value != stored[key]}
        overrides = as_overrides(changes | {"MODEL.DEVICE": self.cfg.MODEL.DEVICE})
        return TrainedModel(Checkpoint(self.checkpoint.path, content), overrides)

    @property
    def own_names(self) -> list[str]:
        """The classes that its run had boxes of, or was told to learn from captions."""
        extras = map(str, self.cfg.CONCEPTS.EXTRA_NAMES)
        return [*self.checkpoint.content["vocabulary"]["names"], *extras]

    @property
    def default_names(self) -> list[str]:
        spellings: dict[str, str] = {}
        for name in self.own_names + (self.earlier.default_names if self.earlier else []):
            spellings.setdefault(normalize_name(name), name)
        return list(spellings.values())

    def routes(self, names: Sequence[str]) -> list[tuple["TrainedModel", list[int]]]:
        """Which model answers for which of the names. A kept one has all that was not taught."""
        kept = self.checkpoint.content.get("earlier")
        if not kept:
            return [(self, list(range(len(names))))]
        captioned = _captioned(self.saw) - _captioned(kept["saw"])
        captioned -= set(
            map(normalize_name, kept["saw"]["boxes_of"] or kept["vocabulary"]["names"])
        )
        taught = captioned | set(map(normalize_name, self.own_names))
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
        method = build_method(self.cfg, self.detector, self.text_encoder, concepts)
        for name, extra in method.extras.items():
            self.checkpoint.restore(extra, training["extras"].get(name, {}))
        return method.to(self.device).eval()
