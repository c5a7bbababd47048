"""Detection through `mmcdet.Detector`, from a picture in memory to its boxes and masks.

It runs in float32, unless TEST.DTYPE is given.
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from detectron2.data.transforms import ResizeShortestEdge
from PIL import Image

from mmcdet.benchmarks.made_up import COCO_SIZES, words
from mmcdet.benchmarks.stock.c4 import stock_c4
from mmcdet.benchmarks.stock.centernet2 import stock_centernet2
from mmcdet.benchmarks.stock.layers import stock_atss
from mmcdet.benchmarks.timing import race
from mmcdet.benchmarks.training import ALIGNDET, OVCOCO, OVLVIS, Bench
from mmcdet.inference.detector import Detector
from mmcdet.workflows.own_data import FROZEN_CLIP_RECIPE

CLASS_COUNTS = (10, 1203)


def _detect(
    bench: Bench, config: str, stage: str, stock_copy: Callable[[Any], Any] | None = None
) -> dict[str, float]:
    trainer = bench.trainer(config, stage, max(CLASS_COUNTS), "TEST.DTYPE", "float32")
    trainer.save(bench.folder / "model.pth")
    detector, cfg = Detector.load(bench.folder / "model.pth", trainer.cfg.MODEL.DEVICE), trainer.cfg
    del trainer
    model, vectors = detector.model, detector.model.class_vectors
    chosen = random.Random(0).sample(range(len(COCO_SIZES)), min(bench.repeats, len(COCO_SIZES)))
    images = [np.array(Image.open(bench.folder / f"{index}.jpg")) for index in chosen]
    resize = ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, "choice")
    found: dict[str, Any] = {}

    @torch.no_grad()
    def run_stock(coming: Iterator[np.ndarray]) -> None:
        """What Detectron2's DefaultPredictor does, under the same autocast."""
        image = next(coming)
        pixels = image[..., ::-1] if cfg.INPUT.FORMAT == "BGR" else image
        pixels = resize.get_transform(pixels).apply_image(pixels).astype("float32")
        tensor = torch.as_tensor(pixels.transpose(2, 0, 1)).contiguous()
        inputs = [{"image": tensor, "height": image.shape[0], "width": image.shape[1]}]
        with model.precision():
            found["stock"] = stock(inputs)[0]["instances"].to("cpu")

    def run_ours(coming: Iterator[np.ndarray]) -> None:
        found["ours"] = detector(next(coming), names, 0)

    results: dict[str, float] = {}
    for count in CLASS_COUNTS:
        names, sides = words(count), {"ours": run_ours}
        if stock_copy:
            model.set_vocabulary(names, vectors[:count])
            stock, sides["stock"] = stock_copy(model).eval(), run_stock
        runners = {n: functools.partial(run, itertools.cycle(images)) for n, run in sides.items()}
        figures = race(runners, model.device, bench.repeats)
        if stock_copy and cfg.TEST.DTYPE == "float32":
            figures |= _differences(found["ours"], found["stock"])
        results |= {f"{count:,} classes: {name}": value for name, value in figures.items()}
    return results


def _differences(ours: Any, stock: Any) -> dict[str, float]:
    """Boxes are matched to their nearest, since two scores that nearly tie may change places."""
    distances = np.abs(ours.boxes[:, None] - stock.pred_boxes.tensor.numpy()).max(axis=2)
    shared = min(len(ours), len(stock))
    return {
        "distinct boxes": len(np.unique(ours.boxes, axis=0)),  # a box gets its mask only once
        "score difference": float(abs(ours.scores[:shared] - stock.scores[:shared].numpy()).max()),
        "box difference, of the side": float(distances.min(axis=1).max() / max(ours.size)),
    }


def c4_inference(bench: Bench) -> dict[str, float]:
    """R50-C4."""
    return _detect(bench, OVCOCO, "boxes", stock_c4)


def centernet2_inference(bench: Bench) -> dict[str, float]:
    """CenterNet2 with masks."""
    return _detect(bench, OVLVIS, "boxes", stock_centernet2)


def atss_inference(bench: Bench) -> dict[str, float]:
    """AlignDet's Swin-T ATSS."""
    hopeful = ["MODEL.ATSS.PRIOR_PROB", 0.04]  # or random weights would detect nothing
    bench = dataclasses.replace(bench, overrides=[*hopeful, *bench.overrides])
    return _detect(bench, ALIGNDET, "train", stock_atss)


def default_inference(bench: Bench) -> dict[str, float]:
    """The frozen-CLIP recipe's model. Detectron2 has no counterpart."""
    return _detect(bench, FROZEN_CLIP_RECIPE, "boxes")
