"""A paper's config with made-up data and random weights of the real shapes."""

import dataclasses
import json
import random
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image

from mmcdet.config import load_config, stage_config, with_overrides
from mmcdet.data.records import Annotation, Dataset, Record, RecordFile
from mmcdet.data.sources import TrainingData, make_source
from mmcdet.engine.trainer import Trainer
from mmcdet.modeling.ops.boxes import has_area
from mmcdet.modeling.ops.selection import Proposals
from mmcdet.text.concepts import ConceptVocabulary

# Width and height, in about the shares that COCO has of each shape.
COCO_SIZES = (
    *[(640, 480)] * 6, *[(640, 427)] * 6, *[(480, 640)] * 2, *[(427, 640)] * 2, (500, 375),
    (640, 360), (640, 384), (640, 288), (640, 512), (640, 457), (612, 612), (375, 500), (360, 640),
)  # fmt: skip
BOXES_PER_IMAGE = 7  # COCO's mean
POSITIVES_PER_BOX = 8
CORNERS_PER_OUTLINE = 32
CONCEPTS_PER_CAPTION = (1, 5)
NUM_CONCEPTS = 4000
BATCHES_PER_EPOCH = 8  # enough that most are of one shape group, as in a real epoch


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
    sources = []
    for name in cfg.SOLVER.SOURCES:
        batch = cfg.SOLVER.CAPTIONS_PER_BATCH if name == "captions" else cfg.SOLVER.IMS_PER_BATCH
        count = max(BATCHES_PER_EPOCH * batch, 2 * len(COCO_SIZES))
        sources.append(make_source(cfg, name, [_pictures(name, classes, count, folder)]))
    concepts = ConceptVocabulary(words(NUM_CONCEPTS), [])
    trainer = Trainer(cfg, TrainingData(sources, classes, concepts, dict.fromkeys(classes, 1)))
    if cfg.MODEL.MASK_ON:
        heads: Any = trainer.method.detector.roi_heads
        sample = heads.sample
        heads.sample = lambda found, targets: sample(as_if_trained(found, targets.boxes), targets)
    return trainer


def picture_files(folder: Path) -> list[Path]:
    """One for each of `COCO_SIZES`."""
    rng, files = random.Random(0), [folder / f"{index}.jpg" for index in range(len(COCO_SIZES))]
    for file, (width, height) in zip(files, COCO_SIZES, strict=True):
        coarse = Image.frombytes("RGB", (width // 16, height // 16), rng.randbytes(width * height))
        coarse.resize((width, height)).save(file)
    return files


def _pictures(source: str, classes: Sequence[str], count: int, folder: Path) -> Dataset:
    """Their files repeat, and their boxes and captions do not."""
    rng, vocabulary = random.Random(0), words(NUM_CONCEPTS)
    picture_files(folder)

    def record(index: int) -> Record:
        width, height = COCO_SIZES[index % len(COCO_SIZES)]
        made = Record(id=index, file=f"{index % len(COCO_SIZES)}.jpg", size=[height, width])
        if source != "captions":
            number = 1 + int(rng.expovariate(1 / (BOXES_PER_IMAGE - 0.5)))
            return made | {"objects": [_box(rng, classes, width, height) for _ in range(number)]}
        caption, mentions = "", []
        for name in rng.sample(vocabulary, rng.randint(*CONCEPTS_PER_CAPTION)):
            start = len(caption)
            caption += f"a {name} near "
            mentions.append([start, start + 5, [[name, start + 2, start + 5]]])
        return made | {"captions": [caption], "mentions": [mentions]}

    key = ["made up", source, len(classes), count]
    return Dataset(source, folder, RecordFile.cached(key, lambda: (map(record, range(count)), {})))


def _box(rng: random.Random, classes: Sequence[str], width: int, height: int) -> Annotation:
    w, h = (side * rng.uniform(0.05, 0.6) for side in (width, height))
    x, y = rng.uniform(0, width - w), rng.uniform(0, height - h)
    angles = np.linspace(0, 2 * np.pi, CORNERS_PER_OUTLINE, endpoint=False)
    ellipse = np.stack([x + w * (1 + np.cos(angles)) / 2, y + h * (1 + np.sin(angles)) / 2], axis=1)
    box = Annotation(name=rng.choice(classes), bbox=[x, y, w, h], area=w * h, crowd=False)
    return box | {"mask": [ellipse.flatten().round(2).tolist()]}


def as_if_trained(proposals: Proposals, truth: torch.Tensor) -> Proposals:
    """The first proposals become near copies of the true boxes (B, G, 4), which are padded with
    zeros. Random weights propose few positives, and so would leave a mask head idle."""
    shifts = torch.arange(1, POSITIVES_PER_BOX + 1, device=truth.device)[:, None] / 100
    sides = (truth[..., 2:] - truth[..., :2]).repeat(1, 1, 2)
    copies = (truth[:, :, None] + shifts * sides[:, :, None]).flatten(1, 2)
    copies = F.pad(copies, (0, 0, 0, proposals.boxes.shape[1] - copies.shape[1]))
    is_copy = has_area(copies) & proposals.mask
    return dataclasses.replace(proposals, boxes=copies.where(is_copy[..., None], proposals.boxes))
