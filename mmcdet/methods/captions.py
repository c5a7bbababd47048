"""Captions as MMC-Det reads them: their concepts, and one masked copy per concept.

Shapes: T captions, C concepts, M masked copies, V vocabulary, D text width.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mmcdet.data.samples import SampleText
from mmcdet.modeling.ops.padding import padded_ids
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.encoders import TextEncoder, Tokens
from mmcdet.text.names import find_name
from mmcdet.utils.devices import send


@dataclass(frozen=True)
class Caption:
    text: str
    concepts: dict[str, list[tuple[int, int]]]  # each target's character spans, sorted and disjoint


def read_caption(text: SampleText, vocabulary: ConceptVocabulary, kind: str = "full") -> Caption:
    """`kind` is one of Table IV's: the full caption, its concepts alone, or a single one."""
    found = [c for c in vocabulary.resolve(text.mentions) if c.name in vocabulary.index]
    names = list(dict.fromkeys(concept.name for concept in found))
    if kind == "single" and names:
        names = [random.Random(f"single {text.seed}").choice(names)]
    caption, parsed = (text.caption, found) if kind == "full" else (", ".join(names), [])
    concepts = {}
    for name in names:
        # Every occurrence is masked, parsed or not: "a [MASK] and another dog" gives it away.
        spans = [(c.start, c.end) for c in parsed if c.name == name] + find_name(caption, name)
        concepts[name] = _merged(spans)
    return Caption(caption, concepts)


def _merged(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


@dataclass
class CaptionBatch:
    captions: list[Caption]
    concept_ids: torch.Tensor  # (T, C) indices into `vocabulary`
    concept_mask: torch.Tensor  # (T, C), False in the padding
    vocabulary: torch.Tensor  # (V, D) unit vectors

    @classmethod
    def build(
        cls, captions: list[Caption], concepts: ConceptVocabulary, vectors: torch.Tensor
    ) -> "CaptionBatch":
        rows = [[concepts.index[name] for name in caption.concepts] for caption in captions]
        return cls(captions, *padded_ids(rows, vectors.device), vectors)

    def __getitem__(self, rows: list[int]) -> "CaptionBatch":
        captions, own = [self.captions[row] for row in rows], send(rows, self.vocabulary.device)
        return CaptionBatch(
            captions, self.concept_ids[own], self.concept_mask[own], self.vocabulary
        )

    @property
    def places(self) -> tuple[torch.Tensor, ...]:
        """The rows (M,) and columns (M,) of `concept_mask`'s True entries, from the host."""
        pairs = [
            (row, n) for row, own in enumerate(self.captions) for n in range(len(own.concepts))
        ]
        return send(pairs, self.vocabulary.device).unbind(dim=1)

    @property
    def concept_vectors(self) -> torch.Tensor:
        """(T, C, D)"""
        return self.vocabulary[self.concept_ids]

    def sampled_concepts(self, concepts: ConceptVocabulary, count: int, seed: int) -> torch.Tensor:
        """Sorted ids of these captions' own concepts, and of random others up to `count`."""
        index = concepts.index
        present = list({index[name] for caption in self.captions for name in caption.concepts})
        priority = np.random.default_rng(seed).permutation(len(index))
        priority[present] = -1
        chosen = priority.argsort()[: max(count, len(present))]
        return send(np.sort(chosen), self.vocabulary.device)

    def masked_copies(self, encoder: TextEncoder) -> tuple[Tokens, torch.Tensor]:
        """Eq. 11, in the order of `places`, with each mask's position (M,)."""
        copies = [
            encoder.mask(caption.text, spans)
            for caption in self.captions
            for spans in caption.concepts.values()
        ]
        ids, positions = zip(*copies, strict=True)
        return encoder.encode(ids), send(positions, encoder.device)
