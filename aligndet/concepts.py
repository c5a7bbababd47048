"""Which concepts each image is asked about, for the three kinds of supervision.

Shapes: K names, D text width.
"""

import functools
import random
import re
from collections.abc import Collection, Sequence

import torch

from mmcdet.data.samples import SampleText
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.names import WORD, normalize_name, singular


def distinct(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(names))


def spellings(name: str) -> set[str]:
    """ "Monitor/TV" -> monitor, tv. Two names that share one are synonyms."""
    return {normalize_name(part) for part in re.split(r"/(?![^(]*\))", name)}


class ClassSampler:
    """For detection data: the classes present, their nearest others, and random ones."""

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

    def __call__(self, text: SampleText, cosines: torch.Tensor) -> list[int]:
        """Labels. `cosines` (K, K) is between the classes' text vectors."""
        present = sorted({self.label_of[name] for name in text.box_names})
        barred = set().union(*(self.synonyms[label] for label in present))
        others = [label for label in range(len(cosines)) if label not in barred]
        room = max(self.count - len(present), 0)
        if len(others) <= room:
            return present + others
        num_nearest = round(room * self.nearest_share) if present else 0
        if num_nearest:
            order = cosines[present][:, others].amax(dim=0).argsort(descending=True, stable=True)
            others = [others[index] for index in order.tolist()]
        rng = random.Random(f"negatives {text.seed}")
        return present + others[:num_nearest] + rng.sample(others[num_nearest:], room - num_nearest)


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
