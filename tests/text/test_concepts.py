import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mmcdet.data.captions.mentions import with_mentions
from mmcdet.text import parser
from mmcdet.text.concepts import Concept, ConceptVocabulary, Mention
from mmcdet.text.names import find_name, normalize_name
from mmcdet.text.parser import parse_captions
from mmcdet.utils.errors import UserError

SHARED = Path(__file__).parents[3] / "shared"
CAPTIONS = SHARED / "data/coco-mini/coco/annotations/captions_train2017.json"
REFERENCE = SHARED / "reference/concept_mentions.json"

PIECES = "a the and of Dogs dog hot glasses wine bus MEN 's - _ ( ) , . İ ß ΟΣ 猫 🐕 3".split()  # noqa: SIM905
messy_text = st.lists(st.sampled_from([*PIECES, *[" "] * 12, "\n"]), max_size=24).map("".join)


def heads(caption):
    (mentions,) = parse_captions([caption])
    return [mention.readings[-1].name for mention in mentions]


def corpus(counts):
    """One caption per occurrence of each phrase."""
    for phrase, count in counts.items():
        starts = [0] + [i + 1 for i, char in enumerate(phrase) if char == " "]
        readings = tuple(Concept(phrase[start:], start, len(phrase)) for start in starts)
        yield from [[Mention(0, len(phrase), readings)]] * count


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Hot_Dogs", "hot dog"),
        ("  T-Shirts ", "t shirt"),
        ("people", "person"),
        ("policemen", "policeman"),
        ("knives", "knife"),
        ("olives", "olive"),
        ("bookshelves", "bookshelf"),
        ("ties", "tie"),
        ("cookies", "cookie"),
        ("puppies", "puppy"),
        ("buses", "bus"),
        ("houses", "house"),
        ("benches", "bench"),
        ("tomatoes", "tomato"),
        ("shoes", "shoe"),
        ("toes", "toe"),
        ("lenses", "lens"),
        ("skis", "ski"),
        ("wine glasses", "wine glass"),
        ("sports balls", "sports ball"),
        ("bows_(weapon)", "bow (weapon)"),
        ("fan_(sports)", "fan (sports)"),
        *[(word, word) for word in ("scissors", "glasses", "bus", "tennis", "grass", "")],
    ],
)
def test_normalize_name(name, expected):
    assert normalize_name(name) == expected


@settings(derandomize=True, max_examples=200)
@given(messy_text | st.text(max_size=12))
def test_normalize_name_is_idempotent(name):
    assert normalize_name(normalize_name(name)) == normalize_name(name)


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("Hot-Dogs, a hot  dog, a hotdog, hot dogma", "hot dog", ["Hot-Dogs", "hot  dog"]),
        ("İ: a man's MEN and a woman", "man", ["man", "MEN"]),
        ("two people and a person", "person", ["people", "person"]),
        ("a glass and two glasses", "glass", ["glass", "glasses"]),
        ("a glass and two glasses", "glasses", ["glasses"]),
        ("hot hot dogs", "hot dog", ["hot dogs"]),
        ("go go go", "go go", ["go go"]),
        ("bows (weapon)", "", []),
        ("a bow (weapon).", "bow (weapon)", ["bow (weapon)"]),
    ],
)
def test_find_name(text, name, expected):
    assert [text[start:end] for start, end in find_name(text, name)] == expected


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A DOG IN FRONT OF TWO BUSES", ["dog", "bus"]),
        ("She puts it on top of the shelves.", ["shelf"]),
        ("a bench, fire hydrant and lamp", ["bench", "hydrant", "lamp"]),
        ("a bathroom sink with a mirror", ["sink", "mirror"]),
        ("a man wearing a suit and tie", ["man", "suit", "tie"]),
        ("a giraffe standing near a brick building", ["giraffe", "building"]),
        ("an orange and white cat on a snow covered roof", ["cat", "roof"]),
        ("a couple with a couple of kites", ["couple", "kite"]),
        ("", []),
        (" \n ", []),
    ],
)
def test_head_nouns(caption, expected):
    assert heads(caption) == expected


def test_mention_has_the_phrase_and_its_readings_and_survives_json():
    (mentions,) = parse_captions(["Two brown Teddy Bears"])
    assert mentions == [Mention(0, 21, (Concept("teddy bear", 10, 21), Concept("bear", 16, 21)))]
    restored = [Mention.from_json(row) for row in json.loads(json.dumps(mentions))]
    assert restored == mentions
    assert restored[0].readings[0].name == "teddy bear"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(messy_text)
@example("a dog \ud83d on a bed")
@example("ein Hund läuft über die Straße 一只狗在跑")
@example("a dog chases two cats near " * 50)
def test_any_text_gives_ordered_spans_that_find_name_finds(caption):
    (mentions,) = parse_captions([caption])
    previous_end = 0
    for mention in mentions:
        assert previous_end <= mention.start < mention.end <= len(caption)
        previous_end = mention.end
        assert " " not in mention.readings[-1].name
        for name, start, end in mention.readings:
            assert mention.start <= start < end == mention.end
            assert (start, end) in find_name(caption, name)


def test_parsing_streams():
    assert len(next(parse_captions(itertools.repeat("a dog on a bed")))) == 2


def test_missing_model_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(parser, "SPACY_MODEL", "en_absent_model")
    with pytest.raises(UserError, match="spacy download en_absent_model"):
        list(parse_captions(["a dog"]))


def test_importing_needs_neither_spacy_nor_torch():
    code = "import sys, mmcdet.text.parser; assert not {'spacy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("scale", [1, 100])
def test_compounds_depend_on_shares_not_on_corpus_size(scale):
    counts = {"teddy bear": 20, "bear": 40, "tabby cat": 6, "cat": 200, "huge teddy bear": 1}
    vocabulary = ConceptVocabulary.from_mentions(corpus({k: n * scale for k, n in counts.items()}))
    assert vocabulary.names == ["bear", "cat", "teddy bear"]
    assert vocabulary.index["cat"] == 1


def test_a_modifier_that_goes_with_every_head_makes_no_compound():
    counts = {f"{a} {b}": 50 for a in ("striped", "dotted") for b in ("star", "ring")}
    assert ConceptVocabulary.from_mentions(corpus(counts)).names == ["ring", "star"]


def test_extra_names_are_compounds_and_rare_concepts_still_resolve():
    counts = {"cat": 200, "tabby cat": 1, "lynx": 4}
    built = ConceptVocabulary.from_mentions(corpus(counts), extra_names=["Tabby_Cats", "yak"])
    vocabulary = ConceptVocabulary(built.names, sorted(built.compounds))
    assert vocabulary.names == ["cat", "tabby cat", "yak"]
    mentions = [mention for (mention,) in corpus({"tabby cat": 1, "wild lynx": 1})]
    assert vocabulary.resolve(mentions) == [Concept("tabby cat", 0, 9), Concept("lynx", 5, 9)]
    assert ConceptVocabulary.from_mentions([]).names == []


@pytest.mark.parametrize("color", ["", "red "])
def test_every_shape_is_a_concept_and_no_relation_is(color):
    shapes = ["star", "ring", "cross", "heart", "square", "triangle", "circle", "moon", "arrow"]
    shapes.append("diamond")
    relations = ["under", "above", "left of", "right of", "to the right of", "next to", "and"]
    scenes = list(itertools.product(shapes, relations, shapes[::2]))
    captions = [f"a {color}{a} {relation} a {color}{b}" for a, relation, b in scenes]
    parsed = list(parse_captions(caption.replace("a arrow", "an arrow") for caption in captions))
    vocabulary = ConceptVocabulary.from_mentions(parsed)
    assert vocabulary.names == sorted(shapes)
    found = [[concept.name for concept in vocabulary.resolve(mentions)] for mentions in parsed]
    assert found == [[a, b] for a, _, b in scenes]


@pytest.mark.skipif(
    not (CAPTIONS.exists() and REFERENCE.exists()),
    reason="needs coco-mini's captions and the reference mentions in ../shared",
)
def test_recall_on_real_captions():
    captions = {a["id"]: a["caption"] for a in json.loads(CAPTIONS.read_text())["annotations"]}
    parsed = dict(zip(captions, parse_captions(captions.values()), strict=True))
    vocabulary = ConceptVocabulary.from_mentions(parsed.values())
    found = [
        normalize_name(name) in {concept.name for concept in vocabulary.resolve(parsed[caption_id])}
        for caption_id, _, _, name in json.loads(REFERENCE.read_text())
    ]
    assert sum(found) / len(found) >= 0.97
    assert {"teddy bear", "hot dog", "fire hydrant", "tennis racket"} <= set(vocabulary.names)
    junk = {"front", "left", "it", "they", "white", "sitting", "standing", "passenger train"}
    assert not junk & set(vocabulary.names)


def test_several_processes_parse_as_one_does(monkeypatch):
    captions = ["A teddy bear on a bed.", "two dogs chase a frisbee", "", "a red bus near a tree"]
    records = [{"id": n, "captions": [text]} for n, text in enumerate(captions)]
    alone = list(with_mentions(records))
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr("mmcdet.data.captions.mentions.CAPTIONS_PER_PROCESS", 2)
    monkeypatch.setattr("mmcdet.data.captions.mentions.CAPTIONS_PER_TASK", 1)
    assert list(with_mentions(records)) == alone
    assert [len(record["mentions"][0]) for record in alone] == [2, 2, 0, 2]
