"""Captions to mentions: SceneGraphParser's entities, mended where spaCy misreads a caption.

Captions are mostly verbless fragments, which the dependency parser often gets wrong, so the
mending looks at neighbouring words rather than at the tree.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from mmcdet.text.concepts import Concept, Mention
from mmcdet.text.names import WORD, find_name, lower_in_place, normalize_name, singular, word_set
from mmcdet.utils.errors import UserError

if TYPE_CHECKING:
    from spacy.tokens import Doc

PARSER_VERSION = 2  # raise it whenever a caption's mentions may change: they are cached
SPACY_MODEL = "en_core_web_sm"
BATCH_SIZE = 128
MAX_NAME_WORDS = 3

_DETERMINERS = word_set("a an the his their its my your our")
_PHRASE_ENDS = (".", ",", ":", "IN", "CC", "RP", "TO")
# These describe a thing and are never part of its name.
_ATTRIBUTES = word_set(
    """red green blue yellow black white brown grey gray pink purple cyan magenta beige tan
    colorful colored covered filled shaped wooden big small large little tiny huge giant tall long
    short young younger old older other same several many few"""
)
# Nouns for a position, an amount or the framing, which nothing in a picture answers to.
_NOT_THINGS = word_set(
    """left right front middle midst center centre side rear bottom background foreground
    distance close closeup up far upside next one lot bunch variety assortment kind type sort
    pair half other each something someone somebody anything nothing everything thing"""
)
# These name things too, except in phrases such as "on top", "the end of" and "a couple of".
_PLACES = word_set("top back end edge inside outside rest part base")
_AMOUNTS = word_set("couple number")
_COLOR_NOUNS = word_set("orange silver gold cream")
_RELATIONS = word_set("left right next")
# After a noun or an adjective, any other "-ing" form of a verb is taken for that verb.
_NOUNS_IN_ING = word_set(
    """building painting drawing ceiling railing awning siding clothing bedding topping icing
    frosting dressing pudding setting crossing lighting flooring housing wedding meeting evening
    morning spring string swing opening clearing carving"""
)


class _Word(NamedTuple):
    text: str
    tag: str  # Penn Treebank
    dep: str
    is_stop: bool
    start: int
    end: int


_EDGE = _Word("", ".", "", True, 0, 0)
# The dictionary words that can be a noun, verb, adjective or adverb, by the start of that tag.
_Lexicon = Mapping[str, frozenset[str]]


def parse_captions(captions: Iterable[str]) -> Iterator[list[Mention]]:
    """Yield each caption's mentions, in order."""
    nlp, backend, lexicon = _load_models(SPACY_MODEL)
    # Capitals get tagged as proper nouns, and half an emoji (a lone surrogate) crashes spaCy.
    texts = (lower_in_place(caption).encode(errors="replace").decode() for caption in captions)
    for doc in nlp.pipe(texts, batch_size=BATCH_SIZE):
        # All that noun chunks need of the slow attribute ruler. Unmarked, pronouns get no chunk.
        for token in doc:
            if token.tag_.startswith("NN"):
                token.pos_ = "NOUN"
        yield _find_mentions(doc, backend.parse(doc)["entities"], lexicon)


@cache
def _load_models(model: str) -> tuple[Any, Any, _Lexicon]:
    """spaCy's pipeline, a SceneGraphParser that reads its output, and spaCy's dictionary."""
    from sng_parser import Parser
    from thinc.api import NumpyOps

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
    nlp.select_pipes(disable=["ner", "lemmatizer", "attribute_ruler"])
    for layer in nlp.get_pipe("tok2vec").model.walk():
        layer.ops = NumpyOps(use_blis=False)  # NumPy's matrix products are faster than thinc's own
    lookups = nlp.get_pipe("lemmatizer").lookups
    lemmas, irregular = lookups.get_table("lemma_index"), lookups.get_table("lemma_exc")
    parts = {"NN": "noun", "VB": "verb", "JJ": "adj", "RB": "adv"}
    lexicon = {tag: frozenset([*lemmas[part], *irregular[part]]) for tag, part in parts.items()}
    return nlp, backend, lexicon


def _find_mentions(
    doc: Doc, entities: Sequence[dict[str, Any]], lexicon: _Lexicon
) -> list[Mention]:
    text = doc.text
    tokens = [token for token in doc if not token.is_space]
    words = [_Word(t.text, t.tag_, t.dep_, t.is_stop, t.idx, t.idx + len(t)) for t in tokens]
    entity_starts = {}  # by the head's character offset
    for entity in entities:
        chunk = doc[slice(*entity["span_bounds"])]
        entity_starts[chunk.root.idx] = chunk.start_char

    # Two edge words let the rules look either way without bounds checks (index -1 is the end).
    words += [_EDGE, _EDGE]
    is_noun = [False] * len(words)
    for i, word in enumerate(words[:-2]):
        if not _can_name(word):
            continue
        if word.tag.startswith("NN"):  # the entities' heads, and nouns that no entity covers
            is_noun[i] = not _is_mistagged_verb(words, is_noun, i, lexicon)
        elif word.tag[:2] in ("JJ", "VB", "RB", "FW", "UH"):  # never a pronoun or a number
            is_noun[i] = _is_mistagged_noun(words, is_noun, i, lexicon)

    mentions: list[Mention] = []
    for i, word in enumerate(words):
        if not is_noun[i] or _modifies_next(words, is_noun, i) or _is_place_or_amount(words, i):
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


def _is_mistagged_noun(
    words: Sequence[_Word], is_noun: Sequence[bool], i: int, lexicon: _Lexicon
) -> bool:
    """Whether a word with an adjective's, verb's or adverb's tag is a noun after all."""
    before, word, after = words[i - 1], words[i], words[i + 1]
    stem = singular(word.text)
    if stem not in lexicon["NN"] or word.text.endswith(("ing", "ed", "est")):
        return False
    tagged_class = lexicon.get(word.tag[:2], frozenset())
    if word.text not in tagged_class and stem not in tagged_class:
        return not word.is_stop  # it cannot be what its tag says
    if word.is_stop or not (after.tag in _PHRASE_ENDS or after.text in _RELATIONS):
        return False
    previous = i - 1
    while words[previous].text in _ATTRIBUTES:
        previous -= 1
    if words[previous].text in _DETERMINERS:
        # "a square left of", but not "a square, flat box" or "an orange and white cat"
        return after.tag not in (",", "CC") or words[i + 2].tag not in ("JJ", "VBN", "NN")
    if word.tag not in ("VB", "VBP") or any(w.tag in ("VB", "VBP", "MD") for w in words[:i]):
        return False
    if before.tag in ("CC", ","):  # "a coat and hat": a list with no verb for it to join
        return is_noun[i - 2] or words[i - 2].tag == ","
    return i == 0 or _follows_singular(words, is_noun, i)  # "a door lock": a verb would take -s


def _is_mistagged_verb(
    words: Sequence[_Word], is_noun: Sequence[bool], i: int, lexicon: _Lexicon
) -> bool:
    """Whether a word with a noun's tag is the verb of the phrase before it, whose head it hides."""
    text = words[i].text
    if text.endswith("ing") and (is_noun[i - 1] or words[i - 1].tag in ("JJ", "POS")):
        stems = (text[:-3], text[:-3] + "e", text[:-4])
        return text not in _NOUNS_IN_ING and any(len(s) > 2 and s in lexicon["VB"] for s in stems)
    # In "a man rides", a plural noun would disagree with the article.
    is_verb_form = text.endswith("s") and singular(text) != text and singular(text) in lexicon["VB"]
    return is_verb_form and _follows_singular(words, is_noun, i)


def _follows_singular(words: Sequence[_Word], is_noun: Sequence[bool], i: int) -> bool:
    """Whether the words before `i` are "a", any modifiers and a noun, with no "and" before."""
    if not is_noun[i - 1] or words[i - 1].tag == "NNS":
        return False
    while is_noun[i - 1] or words[i - 1].tag == "JJ" or words[i - 1].text in _ATTRIBUTES:
        i -= 1
        if words[i].text in ("few", "couple", "dozen"):
            return False
    return words[i - 1].text in ("a", "an") and words[i - 2].tag != "CC"


def _modifies_next(words: Sequence[_Word], is_noun: Sequence[bool], i: int) -> bool:
    word, after = words[i], words[i + 1]
    if after.text == "-":
        return word.end == after.start and after.end == words[i + 2].start
    if word.text in _COLOR_NOUNS and after.tag in ("CC", ","):
        return words[i + 2].text in _ATTRIBUTES  # "an orange and white kite"
    if after.text.endswith("ed") and after.dep == "amod" and is_noun[i + 2]:
        return True  # "a snow covered hill"
    # Modifiers are singular, so a plural ends an item of a list without commas.
    return is_noun[i + 1] and (singular(word.text) == word.text or word.text in ("sports", "arts"))


def _is_place_or_amount(words: Sequence[_Word], i: int) -> bool:
    if words[i].text in _PLACES:
        return words[i + 1].text == "of" or words[i - 1].tag == "IN"
    return words[i].text in _AMOUNTS and words[i + 1].text == "of"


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
        is_adjective = word.tag == "JJ" or word.dep == "amod"
        # Adjectives in "-y", such as "cloudy" and "sandy", only describe.
        is_modifier = (
            is_noun[i] or word.dep == "compound" or (is_adjective and word.text[-1] != "y")
        )
        if not is_modifier or word.text in _ATTRIBUTES or word.start < taken:
            break
        name = normalize_name(text[word.start : end])
        # Masking relies on this, and spaCy's tokens are not always whole words.
        if (word.start, end) not in find_name(text, name) or len(readings) == MAX_NAME_WORDS:
            break
        readings.append(Concept(name, word.start, end))
    return tuple(reversed(readings))
