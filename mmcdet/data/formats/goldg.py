"""GoldG's grounding files: COCO instances with an image per caption, and spans for classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmcdet.data.captions.mentions import with_mentions
from mmcdet.data.formats import coco
from mmcdet.data.records import Annotation, Record
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.names import find_name, normalize_name
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json

Span = tuple[int, int]


def read_grounding(path: Path, novel: Sequence[str]) -> tuple[list[Record], dict[str, Any]]:
    """Each box is listed under its phrase and again under that phrase's head noun.

    A box is left out if any of its phrases names a `novel` class. The header lists the nouns.
    """
    content = read_json(path)
    grounded: dict[str, list[tuple[Annotation, Span]]] = {}
    with coco.expecting(path, "GoldG"):
        records = coco.image_records(path, content)
        captions = {str(image["id"]): image["caption"] for image in content["images"]}
        for entry in content["annotations"]:
            caption = coco.referenced(path, entry, "image_id", captions)
            spans = entry["tokens_positive"]
            if not all(0 <= start <= len(caption) and start <= end for start, end in spans):
                raise UserError(
                    f"{path}: annotation {entry.get('id')} has tokens_positive {spans}, outside "
                    "its caption. Write character spans."
                )
            phrases = _phrases(caption, spans)
            if any(find_name(caption[start:end], name) for start, end in phrases for name in novel):
                continue
            for start, end in phrases:
                box = coco.annotation(path, entry, normalize_name(caption[start:end]))
                if box["name"] and not box["crowd"]:
                    grounded.setdefault(str(entry["image_id"]), []).append((box, (start, end)))
    del content
    if not grounded:
        raise UserError(f"{path} has no box with a phrase.")

    captioned = list(
        with_mentions(records[key] | {"captions": [captions[key]]} for key in grounded)
    )
    parsed: list[Any] = [record.pop("mentions")[0] for record in captioned]
    vocabulary = ConceptVocabulary.from_mentions(parsed)
    all_heads: set[str] = set()
    for record, boxes, mentions in zip(captioned, grounded.values(), parsed, strict=True):
        nouns, objects = vocabulary.resolve(mentions), []
        for box, (start, end) in boxes:
            # The first noun heads the phrase: "a man in a hat".
            heads = [noun.name for noun in nouns if start <= noun.start and noun.end <= end][:1]
            objects += [box | {"name": name} for name in dict.fromkeys([box["name"], *heads])]
            all_heads.update(heads)
        record["objects"] = objects
    return captioned, {"nouns": sorted(all_heads)}


def _phrases(caption: str, spans: Sequence[Sequence[int]]) -> list[Span]:
    """Spans come in any order, and often one per word. Neighbours are one phrase."""
    phrases: list[Span] = []
    for start, end in sorted(map(tuple, spans)):
        if phrases and not caption[phrases[-1][1] : start].strip():
            start, end = phrases[-1][0], max(end, phrases.pop()[1])
        phrases.append((start, end))
    return phrases
