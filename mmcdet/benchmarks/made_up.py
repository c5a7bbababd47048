"""A paper's config with made-up data and random weights of the real shapes."""

import dataclasses
import json
import random
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image

from mmcdet.config import load_config, stage_config, with_overrides
from mmcdet.data.records import Annotation, Dataset, Record, RecordFile
from mmcdet.data.samples import SampleText
from mmcdet.data.sources import TrainingData, make_source
from mmcdet.data.steps import Share, Source
from mmcdet.engine.trainer import Trainer
from mmcdet.text.concepts import Concept, ConceptVocabulary, Mention

WIDTH, HEIGHT = 640, 480
BOXES_PER_IMAGE = 7  # COCO's mean
CONCEPTS_PER_CAPTION = 3
NUM_CONCEPTS = 4000
DISTINCT_PICTURES = 16


def words(count: int) -> list[str]:
    letters = string.ascii_lowercase[:18]  # no final s, which would read as a plural
    return ["".join(letters[n // 18**place % 18] for place in range(3)) for n in range(count)]


def random_text_encoder(kind: str, folder: Path) -> Path:
    """BERT-base, or CLIP ViT-B/32's text side."""
    folder = folder / kind
    if folder.exists():
        return folder
    folder.mkdir()
    torch.manual_seed(0)
    if kind == "bert":
        from transformers import BertConfig, BertModel, BertTokenizer

        names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "near", *words(NUM_CONCEPTS)]
        BertTokenizer(vocab={name: i for i, name in enumerate(names)}).save_pretrained(folder)
        BertModel(BertConfig()).save_pretrained(folder)
        return folder
    import open_clip

    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16}
    config = {"embed_dim": 512, "vision_cfg": vision, "text_cfg": {}}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    weights = open_clip.CLIP(**config).state_dict()
    safetensors.torch.save_file(weights, folder / "open_clip_model.safetensors")
    return folder


def made_up_trainer(
    config: str, stage: str, num_classes: int, folder: Path, overrides: Sequence[Any]
) -> Trainer:
    cfg = stage_config(load_config(config, overrides), stage)
    encoder = random_text_encoder(cfg.TEXT.ENCODER, folder)
    random_start = ["MODEL.WEIGHTS", "", "MODEL.TIMM.PRETRAINED", False, "TEXT.MODEL", str(encoder)]
    steady = [
        "SOLVER.BASE_LR",
        0,
        "MODEL.PIXEL_STD",
        [57, 57, 57],
        "DATALOADER.REPEAT_THRESHOLD",
        0,
    ]
    cfg = with_overrides(cfg, random_start + steady)
    classes = words(num_classes)
    sources = [
        make_source(cfg, name, [_pictures(name, classes, folder)]) for name in cfg.SOLVER.SOURCES
    ]
    concepts = ConceptVocabulary(words(NUM_CONCEPTS), [])
    return Trainer(cfg, TrainingData(sources, classes, concepts, dict.fromkeys(classes, 1)))


def _pictures(source: str, classes: Sequence[str], folder: Path) -> Dataset:
    rng, records = random.Random(0), []
    for index in range(DISTINCT_PICTURES):
        coarse = Image.frombytes("RGB", (WIDTH // 16, HEIGHT // 16), rng.randbytes(WIDTH * HEIGHT))
        coarse.resize((WIDTH, HEIGHT)).save(folder / f"{index}.jpg")
        records.append(Record(id=index, file=f"{index}.jpg", objects=[]))
        for _ in range(0 if source == "captions" else BOXES_PER_IMAGE):
            w, h = (side * rng.uniform(0.05, 0.6) for side in (WIDTH, HEIGHT))
            x, y = rng.uniform(0, WIDTH - w), rng.uniform(0, HEIGHT - h)
            box = Annotation(name=rng.choice(classes), bbox=[x, y, w, h], area=w * h, crowd=False)
            records[-1]["objects"].append(box | {"mask": [[x, y, x + w, y, x, y + h]]})
    key = ["made up", source, len(classes)]
    return Dataset(source, folder, RecordFile.cached(key, lambda: (records, {})))


def made_up_share(source: Source) -> Share:
    """A whole batch. Its pictures repeat, and its captions do not."""
    rng, vocabulary = random.Random(0), words(NUM_CONCEPTS)
    pictures = [
        source.make_sample(*source[i], i) for i in range(min(len(source), source.batch_size))
    ]
    samples = []
    for position in range(source.batch_size):
        picture = pictures[position % len(pictures)]
        caption, mentions = "", []
        for name in rng.sample(vocabulary, CONCEPTS_PER_CAPTION):
            start = len(caption)
            caption += f"a {name} near "
            mentions.append(Mention(start, start + 5, (Concept(name, start + 2, start + 5),)))
        text = SampleText(position, picture.text.box_names, caption, tuple(mentions))
        samples.append(dataclasses.replace(picture, text=text, position=position))
    return Share(source.name, 0, source.batch_size, source.micro_batch_size, samples, [])
