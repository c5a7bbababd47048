"""The spelling that class names and caption concepts share, and finding a name in a text."""

import re
from functools import lru_cache


def word_set(words: str) -> frozenset[str]:
    """A word list written as running text."""
    return frozenset(words.split())


_IRREGULAR_PLURALS = {
    "people": "person",
    "children": "child",
    "grandchildren": "grandchild",
    "feet": "foot",
    "teeth": "tooth",
    "geese": "goose",
    "mice": "mouse",
    "oxen": "ox",
    "cacti": "cactus",
    "fungi": "fungus",
    "octopi": "octopus",
    "busses": "bus",
    "quizzes": "quiz",
    "leaves": "leaf",
    "elves": "elf",
}
# Words that look plural but have no singular, or one that names something else.
_INVARIANT = word_set(
    """scissors glasses sunglasses eyeglasses goggles binoculars pliers tongs tweezers shears
    pants sweatpants underpants jeans shorts trousers slacks leggings tights overalls pajamas
    pyjamas clothes series species news electronics gymnastics athletics physics politics
    outdoors indoors outskirts surroundings headquarters billiards christmas texas vegas
    mercedes angeles amen omen abdomen specimen ramen stamen regimen yemen"""
)
_SINGULARS_IN_S = word_set(
    "gas lens canvas atlas alias pancreas thermos cosmos chaos rhinoceros asbestos"
)
# Endings in "-us" and "-is" are singular, apart from the plurals of these.
_NOUNS_IN_I_OR_U = word_set(
    """ski jetski taxi kiwi deli bikini martini zucchini broccoli salami pepperoni panini safari
    semi khaki graffiti wii chili daiquiri rabbi corgi menu emu gnu tutu guru tofu bayou caribou"""
)
# Nouns that keep the "e" which the suffix rules would take off.
_NOUNS_IN_E = word_set(
    """necktie bowtie cookie brownie movie smoothie veggie selfie hoodie beanie collie zombie
    goalie birdie magpie potpie hoagie prairie calorie rookie hippie goodie bootie barbie onesie
    lingerie rotisserie quiche niche brioche mustache moustache headache ganache avalanche cache
    cliche porsche mousse axe pickaxe shoe horseshoe snowshoe canoe oboe aloe tiptoe mistletoe"""
)
_PLURAL_SUFFIXES = (
    (re.compile(r"(kni|wi|\bli)ves$"), r"\1fe"),
    (re.compile(r"(shel|cal|hal|wol|loa|scar|hoo|thie|dwar|whar)ves$"), r"\1f"),
    (re.compile(r"(?<=..)ies$"), "y"),
    (re.compile(r"(ss|sh|ch|x|zz|..o)es$"), r"\1"),
    (re.compile(r"(bus|ctus|opus|rus|cus|mpus|otus|amus|iris|ellis)es$"), r"\1"),
)
# "Glasses" are spectacles when bare or after one of these, and vessels after any other word.
_EYEWEAR = word_set("eye sun reading safety dark prescription")

_SEPARATORS = re.compile(r"[\s_\-\u2010-\u2015]+")
WORD = re.compile(r"[^\W_]+")
_LAST_WORD = re.compile(r"[^\W_]+$")


@lru_cache(maxsize=2**16)
def singular(word: str) -> str:
    """The singular of a lower-case noun; any other word comes back as it is."""
    stem = _strip_plural(word)
    # "mens" and "peoples" are plural twice over.
    return word if stem == word else singular(stem)


def _strip_plural(word: str) -> str:
    if word in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[word]
    if word in _INVARIANT or word in _SINGULARS_IN_S or not word.isalpha():
        return word
    if word.endswith("men"):
        return word[:-3] + "man"
    if not word.endswith("s") or len(word) < 3:
        return word
    if word[:-1] in _NOUNS_IN_E or word[:-1] in _NOUNS_IN_I_OR_U:
        return word[:-1]
    if word.endswith(("ss", "us", "is")):
        return word
    if word.endswith("es") and word[:-2] in _SINGULARS_IN_S:
        return word[:-2]
    for suffix, replacement in _PLURAL_SUFFIXES:
        if suffix.search(word):
            return suffix.sub(replacement, word)
    return word[:-1]


def lower_in_place(text: str) -> str:
    """Lower case that moves no character, so spans carry over ("İ" would become two)."""
    return text.replace("İ", "i").lower()


@lru_cache(maxsize=2**16)
def normalize_name(name: str) -> str:
    """Lower case, single spaces, last word singular: "Hot_Dogs" -> "hot dog".

    A qualifier in parentheses is kept as it is: "bows_(weapon)" -> "bow (weapon)".
    """
    spaced = _SEPARATORS.sub(" ", lower_in_place(name)).strip()
    noun_phrase, bracket, qualifier = spaced.partition(" (")
    *modifiers, head = noun_phrase.split(" ")
    if head == "glasses" and modifiers and modifiers[-1] not in _EYEWEAR:
        head = "glass"
    return " ".join([*modifiers, singular(head)]) + bracket + qualifier


@lru_cache(maxsize=2**16)
def _candidate_pattern(prefix: str, ends_in_word: bool) -> re.Pattern[str]:
    """Matches the fixed start of a name, then any word in the place of its last."""
    pattern = _SEPARATORS.pattern.join(map(re.escape, prefix.split(" ")))
    if ends_in_word:
        pattern += WORD.pattern
    # A lookahead, so that a rejected candidate does not hide one that starts inside it.
    return re.compile(rf"(?<![^\W_])(?=({pattern})(?![^\W_]))")


def find_name(text: str, name: str) -> list[tuple[int, int]]:
    """Sorted, disjoint, half-open spans of the whole-word occurrences of `name`, plural or not."""
    name = normalize_name(name)
    if not name:
        return []
    prefix = _LAST_WORD.sub("", name)
    spans: list[tuple[int, int]] = []
    for match in _candidate_pattern(prefix, prefix != name).finditer(lower_in_place(text)):
        start, end = match.span(1)
        # The second test lets "glass" find "glasses", which is also a name of its own.
        is_name = normalize_name(match[1]) == name or (name, match[1]) == ("glass", "glasses")
        if is_name and (not spans or start >= spans[-1][1]):
            spans.append((start, end))
    return spans
