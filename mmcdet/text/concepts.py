"""Caption concepts, and the vocabulary that decides how many words each one has."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mmcdet.text.names import normalize_name

# A phrase is a name of its own when its parts predict each other. The head share is how many of
# the head's mentions have this modifier; the modifier share is how many of the modifier's uses
# precede this head, above chance. A phrase must reach one of these pairs: the weaker one share
# is, the stronger the other has to be.
COMPOUND_SHARES = ((0.10, 0.80), (0.20, 0.45), (1 / 3, 0.10))
MIN_COMPOUND_COUNT = 3  # shares of fewer mentions say nothing
COUNTED = 50_000  # the commonest concepts keep their counts


class Concept(NamedTuple):
    """A normalised name and its half-open character span in the caption."""

    name: str
    start: int
    end: int


class Mention(NamedTuple):
    """One entity of a caption: the span of its noun phrase, and the names it may have.

    Readings are longest first and end with the bare head noun: "teddy bear", "bear".
    """

    start: int
    end: int
    readings: tuple[Concept, ...]

    @classmethod
    def from_json(cls, row: Sequence[Any]) -> "Mention":
        """The inverse of `json.loads(json.dumps(mention))`."""
        start, end, readings = row
        return cls(start, end, tuple(Concept(*reading) for reading in readings))


class ConceptVocabulary:
    """The concepts that can be targets, and the phrases that are not cut to their head noun."""

    def __init__(
        self, names: Sequence[str], compounds: Iterable[str], counts: Mapping[str, int] = {}
    ) -> None:
        self.counts = dict(counts)  # of mentions, also for concepts too rare to be targets
        self.names = list(names)
        self.compounds = frozenset(compounds)
        self.index = {name: position for position, name in enumerate(self.names)}

    @classmethod
    def from_mentions(
        cls,
        captions: Iterable[Sequence[Mention]],
        min_count: int = 5,
        extra_names: Iterable[str] = (),
    ) -> "ConceptVocabulary":
        """Keep the concepts seen `min_count` times, and `extra_names`. Reads `captions` once."""
        counts = Counter(
            tuple(reading.name for reading in mention.readings)
            for mentions in captions
            for mention in mentions
        )
        extras = {normalize_name(name) for name in extra_names} - {""}
        compounds = _find_compounds(counts, max(min_count, MIN_COMPOUND_COUNT))
        compounds.update(name for name in extras if " " in name)

        concept_counts: Counter[str] = Counter()
        for readings, count in counts.items():
            concept_counts[next((r for r in readings if r in compounds), readings[-1])] += count
        frequent = {name for name, count in concept_counts.items() if count >= min_count}
        return cls(sorted(frequent | extras), compounds, dict(concept_counts.most_common(COUNTED)))

    def as_dict(self) -> dict[str, Any]:
        """The constructor's arguments, as plain data."""
        return {"names": self.names, "compounds": sorted(self.compounds), "counts": self.counts}

    def resolve(self, mentions: Sequence[Mention]) -> list[Concept]:
        """Each mention's longest known compound, or else its head noun, however rare."""
        return [
            next((r for r in mention.readings if r.name in self.compounds), mention.readings[-1])
            for mention in mentions
        ]


def concept_of(class_name: str) -> str:
    """A caption says "bow", never "bow (weapon)"."""
    return normalize_name(class_name.partition("(")[0])


def _find_compounds(counts: Mapping[tuple[str, ...], int], min_count: int) -> set[str]:
    """The multi-word readings that are fixed phrases, given how often each mention occurs."""
    reading_counts: Counter[str] = Counter()
    word_counts: Counter[str] = Counter()
    for readings, count in counts.items():
        for reading in readings:
            reading_counts[reading] += count
        for word in readings[0].split():
            word_counts[word] += count
    total = sum(counts.values())

    compounds: set[str] = set()
    # Shortest first: a longer phrase is judged against the compound that it extends.
    for name in sorted(reading_counts, key=lambda name: name.count(" ")):
        count = reading_counts[name]
        modifier, _, rest = name.partition(" ")
        if not rest or count < min_count or (" " in rest and rest not in compounds):
            continue
        head_count = max(reading_counts[rest], count)
        head_share = count / head_count
        chance = head_count / (total + 1)
        modifier_share = (count / max(word_counts[modifier], count) - chance) / (1 - chance)
        if any(head_share >= h and modifier_share >= m for h, m in COMPOUND_SHARES):
            compounds.add(name)
    return compounds
