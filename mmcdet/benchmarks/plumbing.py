"""What a run spends outside its steps: starting, parsing, loading, saving and resuming."""

import dataclasses
import itertools
import random
import subprocess
import sys

from detectron2.data import DatasetMapper
from detectron2.data.transforms import RandomFlip, ResizeShortestEdge
from detectron2.structures import BoxMode, ImageList

from mmcdet.benchmarks.timing import CPU, race, seconds_of
from mmcdet.benchmarks.training import OVCOCO, Bench
from mmcdet.checkpoints.checkpoint import Checkpoint
from mmcdet.data.builtin.ovcoco import BASE, NOVEL
from mmcdet.data.captions.mentions import with_mentions
from mmcdet.data.records import Record
from mmcdet.engine.trainer import Trainer
from mmcdet.text.parser import SPACY_MODEL, parse_captions

CAPTION_COUNTS = (2_000, 20_000)
STOCK_CAPTIONS = 2_000
CAPTION_PARTS = (
    ("A", "The", "A small", "An old white", "One large"),
    BASE + NOVEL,
    ("sitting next to a", "that is under the", "in front of a red", "with a", "lying on top of a"),
    BASE + NOVEL,
    ("on a table.", "in the street.", "near some trees.", "at night.", "in a kitchen."),
)


def start_up(bench: Bench) -> dict[str, float]:
    """A new process: `mmcdet --help`, and importing Detector against Detectron2's predictor."""
    commands = {
        "--help": ["-m", "mmcdet", "--help"],
        "ours": ["-c", "from mmcdet import Detector"],
        "stock": ["-c", "from detectron2.engine import DefaultPredictor"],
    }
    runners = {
        name: lambda own=own: subprocess.run(
            [sys.executable, *own], capture_output=True, check=True
        )
        for name, own in commands.items()
    }
    return {k: v for k, v in race(runners, CPU, bench.repeats).items() if not k.endswith("GB")}


def caption_parsing(bench: Bench) -> dict[str, float]:
    """Different captions of COCO's length, a second, against a loop over sng_parser.parse."""
    from sng_parser import Parser

    distinct = list(map(" ".join, itertools.product(*CAPTION_PARTS)))
    captions = random.Random(0).sample(distinct, max(CAPTION_COUNTS))
    parser = Parser("spacy", model=SPACY_MODEL)
    list(parse_captions(captions[:1]))  # both have loaded spaCy's model when the clock starts
    seconds = seconds_of(lambda: [parser.parse(text) for text in captions[:STOCK_CAPTIONS]], CPU)
    results = {"stock /s": STOCK_CAPTIONS / seconds}
    for count in CAPTION_COUNTS:
        records = [Record(id=0, file="", captions=[text]) for text in captions[:count]]
        seconds = seconds_of(lambda own=records: list(with_mentions(own)), CPU)  # type: ignore[misc]
        results[f"{count:,}: ours /s"] = count / seconds
        results[f"{count:,}: ratio"] = count / seconds / results["stock /s"]
    return results


def loading(bench: Bench) -> dict[str, float]:
    """128 JPEGs with boxes become padded batches of two, against DatasetMapper and ImageList."""
    steps = bench.trainer(OVCOCO, "boxes", 48).steps
    source = dataclasses.replace(steps.sources[0], batch_size=2)
    pairs = [source[index] for index in range(len(source))]
    augmentations = [ResizeShortestEdge(800, 1333, "choice"), RandomFlip()]
    mapper = DatasetMapper(True, augmentations=augmentations, image_format="BGR")
    entries = [
        {
            "file_name": str(dataset.path_of(record)),
            "annotations": [
                {"bbox": box["bbox"], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0}
                for box in record["objects"]
            ],
        }
        for dataset, record in pairs
    ]
    runners = {
        "ours": lambda: [steps.share(source, batch) for batch in range(len(source) // 2)],
        "stock": lambda: [
            ImageList.from_tensors([mapper(entry)["image"] for entry in pair])
            for pair in itertools.batched(entries, 2)
        ],
    }
    return race(runners, CPU, bench.repeats)


def checkpoints(bench: Bench) -> dict[str, float]:
    """R50-C4 with its teacher and optimiser: saving, and building a trainer that resumes."""
    trainer, path = bench.trainer(OVCOCO, "stage2", 48), bench.folder / "last.pth"

    def resume() -> None:
        checkpoint = Checkpoint.read(path)
        Trainer(trainer.cfg, trainer.data, checkpoint).resume(checkpoint)

    results = race({"save": lambda: trainer.save(path), "resume": resume}, CPU, bench.repeats)
    return results | {"file GB": path.stat().st_size / 1e9}
