"""A model rebuilt from a checkpoint alone."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from mmcdet.config import as_overrides, flatten, with_overrides
from mmcdet.engine.checkpoints import Checkpoint
from mmcdet.engine.distributed import choose_device
from mmcdet.modeling.detector import build_detector
from mmcdet.modeling.method import Method, build_method
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.encoders import TextEncoder, build_text_encoder


def testing_overrides(cfg: CfgNode) -> list[Any]:
    """The keys of a config that say how a model is run. How it was trained is its own to say."""
    wanted = ("INPUT.", "TEST.", "TEXT.", "MODEL.", "DATALOADER.")
    settings = {key: value for key, value in flatten(cfg).items() if key.startswith(wanted)}
    return as_overrides(settings | {"MODEL.TIMM.PRETRAINED": False})


class TrainedModel:
    def __init__(self, path: str | Path, overrides: Sequence[Any] = ()) -> None:
        self.checkpoint = Checkpoint.read(path)
        content = self.checkpoint.content
        here = ["MODEL.DEVICE", "auto", "MODEL.TIMM.PRETRAINED", False]
        self.cfg = with_overrides(self.checkpoint.config, [*here, *overrides])
        self.device = choose_device(self.cfg.MODEL.DEVICE)
        self.saw: dict[str, Any] = content["saw"]

        names, vectors = content["vocabulary"]["names"], content["vocabulary"]["vectors"]
        self.detector = build_detector(self.cfg, text_width=vectors.shape[1])
        self.checkpoint.restore(self.detector, content["model"])
        self.detector.to(self.device).eval()
        self._vectors = self.checkpoint.stored_vectors(self.cfg)
        self.detector.set_vocabulary(names, self.embed(names) if names else vectors)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        encoder = build_text_encoder(self.cfg, self.device)
        self.checkpoint.restore_text_encoder(encoder)
        return encoder

    @torch.no_grad()
    def embed(self, names: Sequence[str]) -> torch.Tensor:
        """(names, width). The text encoder is loaded only for a name that is new."""
        if new := [name for name in dict.fromkeys(names) if name not in self._vectors]:
            self._vectors.update(zip(new, self.text_encoder.encode_names(new).cpu(), strict=True))
        return torch.stack([self._vectors[name] for name in names]).to(self.device)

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
