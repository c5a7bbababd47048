"""Captions to mentions: SceneGraphParser's entities, mended where spaCy misreads a caption.

Captions are mostly verbless fragments, which the dependency parser often gets wrong, so the
mending looks at neighbouring words rather than at the tree.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from mmcdet.errors import UserError
from mmcdet.text.concepts import Concept, Mention
from mmcdet.text.names import WORD, find_name, lower_in_place, normalize_name, singular, word_set

if TYPE_CHECKING:
    from spacy.tokens import Doc

PARSER_VERSION = 1  # raise it whenever a caption's mentions may change: they are cached
SPACY_MODEL = "en_core_web_sm"
BATCH_SIZE = 128
MAX_NAME_WORDS = 3

_ARTICLES = word_set("a an the")
_DETERMINERS = _ARTICLES | word_set("his their its my your our")
# These describe a thing and are never part of its name.
_ATTRIBUTES = word_set(
    """red green blue yellow black white brown grey gray pink purple beige tan colorful colored
    big small large little tiny huge giant tall long short young old other same several many few"""
)
# Nouns for a position, an amount or the framing, which nothing in a picture answers to.
_NOT_THINGS = word_set(
    """left right front middle midst center centre side rear bottom background foreground
    distance close closeup up next one lot couple bunch number variety assortment kind type sort
    pair half other each something someone somebody anything nothing everything thing"""
)
# These name things too, except in phrases such as "on top of" and "at the back".
_PLACES = word_set("top back end edge inside outside rest part base")


class _Word(NamedTuple):
    text: str
    tag: str  # Penn Treebank
    dep: str
    start: int
    end: int


_EDGE = _Word("", ".", "", 0, 0)


def parse_captions(captions: Iterable[str], total: int | None = None) -> Iterator[list[Mention]]:
    """Yield each caption's mentions, in order. `total` only sizes the progress bar."""
    nlp, backend, nouns = _load_models(SPACY_MODEL)
    # In capitals, most words would be tagged as proper nouns.
    docs = nlp.pipe(map(lower_in_place, captions), batch_size=BATCH_SIZE)
    for doc in tqdm(docs, total=total, desc="Parsing captions", unit="caption", disable=None):
        yield _find_mentions(doc, backend.parse(doc)["entities"], nouns)


@cache
def _load_models(model: str) -> tuple[Any, Any, frozenset[str]]:
    """spaCy's pipeline, a SceneGraphParser that reads its output, and the known English nouns."""
    from sng_parser import Parser

    try:
        backend = Parser("spacy", model=model).unwrapped
    except ImportError as error:
        raise UserError(
            f"spaCy's model {model} is not installed, and captions cannot be parsed without it. "
            f"Run `python -m spacy download {model}`, or install spacy-model-{model} "
            "from conda-forge."
        ) from error
    # The library has no batched call. With its pipeline taken out, our instance accepts Docs.
    nlp, backend.nlp = backend.nlp, lambda doc: doc
    nlp.select_pipes(disable=["ner", "lemmatizer"])
    nouns = nlp.get_pipe("lemmatizer").lookups.get_table("lemma_index")["noun"]
    return nlp, backend, frozenset(nouns)


def _find_mentions(
    doc: Doc, entities: Sequence[dict[str, Any]], nouns: Container[str]
) -> list[Mention]:
    text = doc.text
    tokens = [token for token in doc if not token.is_space]
    words = [_Word(t.text, t.tag_, t.dep_, t.idx, t.idx + len(t)) for t in tokens]
    entity_starts = {}  # by the head's character offset
    for entity in entities:
        chunk = doc[slice(*entity["span_bounds"])]
        entity_starts[chunk.root.idx] = chunk.start_char

    # Two edge words let the rules look either way without bounds checks (index -1 is the end).
    words += [_EDGE, _EDGE]
    is_noun = [False] * len(words)
    for i, word in enumerate(words[:-2]):
        is_noun[i] = _can_name(word) and (
            word.tag.startswith("NN")
            or (word.start in entity_starts and word.tag[:2] not in ("PR", "WP", "WD", "DT", "CD"))
            or (singular(word.text) in nouns and _is_mistagged_noun(words, is_noun, i))
        )

    mentions: list[Mention] = []
    for i, word in enumerate(words):
        if not is_noun[i] or _modifies_next(words, is_noun, i) or _is_place(words, i):
            continue
        taken = mentions[-1].end if mentions else 0
        if readings := _readings(text, words, is_noun, i, taken):
            start = entity_starts.get(word.start, -1)
            if start < taken:
                start = _phrase_start(words, is_noun, i, taken)
            mentions.append(Mention(min(start, readings[0].start), word.end, readings))
    return mentions


def _can_name(word: _Word) -> bool:
    return (
        len(word.text) > 1
        and word.text[0].isalpha()
        and WORD.fullmatch(word.text) is not None
        and word.text not in _ATTRIBUTES
        and singular(word.text) not in _NOT_THINGS
    )


def _is_mistagged_noun(words: Sequence[_Word], is_noun: Sequence[bool], i: int) -> bool:
    """Whether a word that can be a noun, but was not tagged as one, stands where one must."""
    before, word, after = words[i - 1], words[i], words[i + 1]
    if word.tag[:2] not in ("JJ", "VB", "FW", "UH", "RB") or word.text.endswith("ing"):
        return False
    return before.text in _DETERMINERS and after.tag in (".", "IN")


def _modifies_next(words: Sequence[_Word], is_noun: Sequence[bool], i: int) -> bool:
    return is_noun[i + 1] or words[i + 1].tag == "HYPH"


def _is_place(words: Sequence[_Word], i: int) -> bool:
    return words[i].text in _PLACES and (words[i + 1].text == "of" or words[i - 1].tag == "IN")


def _phrase_start(words: Sequence[_Word], is_noun: Sequence[bool], head: int, taken: int) -> int:
    """Where the noun phrase of a head that SceneGraphParser missed begins."""
    i = head
    while i > 0 and words[i - 1].start >= taken and words[i].text not in _DETERMINERS:
        if not (is_noun[i - 1] or words[i - 1].tag in ("JJ", "CD", "DT", "PRP$", "HYPH")):
            break
        i -= 1
    return words[i].start


def _readings(
    text: str, words: Sequence[_Word], is_noun: Sequence[bool], head: int, taken: int
) -> tuple[Concept, ...]:
    """The head with ever fewer of the modifiers before it, none of them before `taken`."""
    readings: list[Concept] = []
    end = words[head].end
    for i in range(head, -1, -1):
        word = words[i]
        if word.text == "-":
            continue
        is_modifier = is_noun[i] or word.tag == "JJ" or word.dep in ("amod", "compound")
        if not is_modifier or word.text in _ATTRIBUTES or word.start < taken:
            break
        name = normalize_name(text[word.start : end])
        # Masking relies on this, and spaCy's tokens are not always whole words.
        if (word.start, end) not in find_name(text, name) or len(readings) == MAX_NAME_WORDS:
            break
        readings.append(Concept(name, word.start, end))
    return tuple(reversed(readings))
