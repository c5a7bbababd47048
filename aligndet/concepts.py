"""Which concepts each image is asked about, for the three kinds of supervision.

Shapes: B images, S concepts of each, K names, D text width.
"""

import functools
import random
import re
from collections.abc import Collection, Sequence

import numpy as np
import torch

from mmcdet.data.samples import SampleText
from mmcdet.modeling.ops.padding import padded_ids
from mmcdet.modeling.ops.sampling import KEY_LIMIT, random_keys
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.names import WORD, normalize_name, singular
from mmcdet.utils.devices import send


def distinct(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(names))


def spellings(name: str) -> set[str]:
    """ "Monitor/TV" -> monitor, tv. Two names that share one are synonyms."""
    return {normalize_name(part) for part in re.split(r"/(?![^(]*\))", name)}


class ClassSampler:
    """For detection data: the classes present, their nearest others, and random ones.

    Where most objects have no box, as in LVIS, the nearest names are the likeliest to be in the
    picture. So the classes that its annotators found to be absent take their place.
    """

    def __init__(self, names: Sequence[str], count: int, nearest_share: float) -> None:
        self.count = count
        self.nearest_share = nearest_share
        self.label_of = {name: label for label, name in enumerate(names)}
        labels_by_spelling: dict[str, set[int]] = {}
        for label, name in enumerate(names):
            for spelling in spellings(name):
                labels_by_spelling.setdefault(spelling, set()).add(label)
        self.synonyms = [
            set().union(*map(labels_by_spelling.__getitem__, spellings(n))) for n in names
        ]

    @torch.no_grad()
    def __call__(
        self,
        texts: Sequence[SampleText],
        vectors: torch.Tensor,
        looked_for: np.ndarray | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Labels (B, S), and a mask that is False in the padding. Those present come first, in the
        order of their first boxes. `vectors` (K, D) are the classes', and stay on their device."""
        present = [[self.label_of[name] for name in distinct(text.box_names)] for text in texts]
        # Each class's fixed rank: highest if it is present, next if it is absent, and -1 if it is
        # a synonym or was not looked for.
        fixed = np.zeros((len(texts), len(vectors)), np.int64)
        if looked_for is not None:
            fixed[~looked_for] = -1
        for row, labels, text in zip(fixed, present, texts, strict=True):
            absent = [self.label_of[name] for name in text.absent or () if name in self.label_of]
            row[absent] = 2 * KEY_LIMIT + np.arange(len(absent))
            row[[other for label in labels for other in self.synonyms[label]]] = -1
            row[labels] = 3 * KEY_LIMIT - np.arange(len(labels))
        counts = [max(self.count, len(labels)) for labels in present]
        nearest = [
            round(max(self.count - len(own), 0) * self.nearest_share) * (text.absent is None)
            for own, text in zip(present, texts, strict=True)
        ]
        ranks, wanted, num_nearest, seeds = (
            send(values, vectors.device)
            for values in (fixed, counts, nearest, [text.seed for text in texts])
        )
        ids, has_id = padded_ids(present, vectors.device)
        cosines = (vectors[ids] @ vectors.T).where(has_id[..., None], -torch.inf).amax(dim=1)
        order = cosines.where(ranks == 0, -torch.inf).argsort(dim=1, descending=True, stable=True)
        is_near = (order.argsort(dim=1) < num_nearest[:, None]) & has_id[:, :1]
        priority = ranks.where(ranks != 0, random_keys(seeds, len(vectors)) + KEY_LIMIT * is_near)
        priority, chosen = priority.topk(min(max(counts), len(vectors)))
        places = torch.arange(chosen.shape[1], device=chosen.device)
        return chosen, (priority >= 0) & (places < wanted[:, None])


def grounding_concepts(text: SampleText, dictionary: Sequence[str], count: int) -> list[str]:
    """The grounded phrases, and concepts whose last word the caption does not have."""
    present = distinct(text.box_names)
    said = set(_words(" ".join([text.caption, *present])))
    absent = [name for name in dictionary if _last_word(name) not in said]
    room = min(max(count - len(present), 0), len(absent))
    return distinct(present + random.Random(f"negatives {text.seed}").sample(absent, room))


@functools.lru_cache(maxsize=2**16)  # every sample of a step asks about the same dictionary
def _last_word(name: str) -> str | None:
    words = _words(name.partition("(")[0])
    return words[-1] if words else None


def _words(text: str) -> list[str]:
    return list(map(singular, WORD.findall(text.lower())))


def caption_concepts(
    text: SampleText, kinds: Collection[str], vocabulary: ConceptVocabulary, limit: int
) -> list[str]:
    found = [text.caption] * ("caption" in kinds)
    if "phrases" in kinds:
        found += [text.caption[mention.start : mention.end] for mention in text.mentions]
    if "nouns" in kinds:
        found += [concept.name for concept in vocabulary.resolve(text.mentions)]
    return distinct([name for name in map(normalize_name, found) if name])[:limit]
