"""What a training method gives the engine.

A step's losses must not depend on how it is divided among ranks and micro-batches. So each source
of supervision has an `Objective` whose forward pass comes in three phases, and the engine does all
the sharing between them (see mmcdet/engine/step.py).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.registry import Registry
from torch import nn

from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.canvas import Canvas
from mmcdet.data.samples import Sample, SampleText, looked_for
from mmcdet.losses.registry import CAPTION_LOSS_REGISTRY
from mmcdet.modeling.detector import OpenVocabularyDetector
from mmcdet.modeling.illustration import Illustration
from mmcdet.modeling.registries import registered
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.encoders import TextEncoder
from mmcdet.utils.errors import UserError

METHOD_REGISTRY = Registry("METHOD")


@dataclass(frozen=True)
class Batch:
    """One source's part of a step, the same on every rank."""

    seed: int
    texts: Sequence[SampleText]  # by `Sample.position`
    embed_names: Callable[[Sequence[str]], torch.Tensor]  # -> (names, width) unit vectors
    image_counts: Mapping[str, int] = field(default_factory=dict)  # with boxes, by class
    truly_boxed: Collection[str] | None = None  # if other classes have only a model's labels

    def looked_for(self, names: Sequence[str]) -> np.ndarray | None:
        """(images, names), False where an image may show that class unlabelled. None if nowhere."""
        true = set(names if self.truly_boxed is None else self.truly_boxed)
        if true.issuperset(names) and all(text.asked is None for text in self.texts):
            return None
        return looked_for(self.texts, names, true)


@dataclass
class Partial:
    """What one micro-batch contributes. Keys and shapes must not depend on its samples."""

    sums: dict[str, torch.Tensor] = field(default_factory=dict)  # scalars, added over the batch
    rows: dict[str, torch.Tensor] = field(default_factory=dict)  # (samples, ...), stacked over it


@dataclass
class Losses:
    terms: dict[str, torch.Tensor]  # weighted; the engine minimises their sum
    diagnostics: dict[str, torch.Tensor] = field(default_factory=dict)  # only logged
    unshared: Sequence[str] = ()  # terms that are not averaged with the step's other sources

    def total(self, num_sources: int) -> torch.Tensor:
        shares = [
            term / (1 if name in self.unshared else num_sources)
            for name, term in self.terms.items()
        ]
        return torch.stack(shares).sum()


class Objective[Context](ABC):
    @abstractmethod
    def prepare(self, batch: Batch) -> Context:
        """What belongs to the whole batch: text vectors, sampled classes.

        Micro-batches share the result, so differentiable work on the vectors belongs in `encode`.
        """

    @abstractmethod
    def encode(self, canvas: Canvas, context: Context) -> Partial:
        """Run a micro-batch of one padded size. It may be run twice, in the same random state."""

    @abstractmethod
    def losses(self, totals: Mapping[str, torch.Tensor], context: Context) -> Losses:
        """From the whole batch's sums and rows. No parameter takes part here."""


class Method(nn.Module):
    """A detector with everything that only training needs.

    Subclasses are built as `cls(cfg, detector, text_encoder, concepts)`, and fill `objectives`.
    The detector's vocabulary is then the classes that have training boxes.
    """

    illustration_legend = ""  # tells the report's reader how to read `illustrate`'s pictures
    takes_caption_losses = False  # whether it adds those of CAPTION_LOSSES
    needs_concepts = False  # whether captions are of no use without a concept vocabulary

    def __init__(
        self,
        detector: OpenVocabularyDetector,
        text_encoder: TextEncoder,
        concepts: ConceptVocabulary,
    ) -> None:
        super().__init__()
        self.detector = detector
        self.text_encoder = text_encoder
        self.concepts = concepts
        self.extras = nn.ModuleDict()  # trained, but not part of the final model
        self.objectives: dict[str, Objective[Any]] = {}  # by source
        self.rate_factors: dict[nn.Module, float] = {}  # of parts that learn faster or slower
        self.weight_decays: dict[nn.Module, float] = {}  # of those parts, if not the solver's

    def train(self, mode: bool = True) -> "Method":
        super().train(mode)
        self.text_encoder.eval()  # a name keeps one vector
        return self

    def start_without(self, extras: Collection[str]) -> None:
        """The detector comes from a checkpoint that lacks these extras, so they are random."""

    def begin(self, box_pictures: Callable[[int], Iterable[Canvas]]) -> None:
        """Before a stage's first step. It may ask for some pictures, balanced over the classes."""

    def taught_vectors(self) -> dict[str, torch.Tensor] | None:
        """By name, for a method that learns names' vectors. It then answers for those alone."""
        return None

    def score_captions(self, cfg: CfgNode, spec: DataSpec) -> dict[str, Any] | None:
        """An entry of results.json for held-out captions. Every rank is asked."""
        return None

    def illustrate(self, sample: Sample) -> Illustration | None:
        """For the report: how this method reads one captioned picture."""
        return None


def method_class(cfg: CfgNode, concepts: ConceptVocabulary) -> Any:
    """The configured method, if it can train with these concepts."""
    chosen = registered(METHOD_REGISTRY, "MODEL.METHOD", cfg.MODEL.METHOD)
    if chosen.needs_concepts and "captions" in cfg.SOLVER.SOURCES and not concepts.names:
        raise UserError(
            f"No noun occurs {cfg.CONCEPTS.MIN_COUNT} times in the captions. "
            "Add English captions, or lower CONCEPTS.MIN_COUNT."
        )
    for name in added_caption_losses(cfg):
        if not chosen.takes_caption_losses:
            raise UserError(f"{cfg.MODEL.METHOD} cannot add {name}. Set MODEL.METHOD MMCDet.")
    return chosen


def added_caption_losses(cfg: CfgNode) -> dict[str, Callable[..., torch.Tensor]]:
    names = [name for name, weight in cfg.CAPTION_LOSSES.items() if weight]
    return {name: registered(CAPTION_LOSS_REGISTRY, "CAPTION_LOSSES", name) for name in names}


def build_method(
    cfg: CfgNode,
    detector: OpenVocabularyDetector,
    text_encoder: TextEncoder,
    concepts: ConceptVocabulary,
) -> Method:
    return method_class(cfg, concepts)(cfg, detector, text_encoder, concepts)
