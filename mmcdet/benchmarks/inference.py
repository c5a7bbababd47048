"""Detection through `mmcdet.Detector`, from a picture in memory to its boxes and masks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from detectron2.data.transforms import ResizeShortestEdge
from PIL import Image

from mmcdet.benchmarks.made_up import words
from mmcdet.benchmarks.stock_c4 import stock_c4
from mmcdet.benchmarks.stock_centernet2 import stock_centernet2
from mmcdet.benchmarks.stock_layers import stock_atss
from mmcdet.benchmarks.timing import race
from mmcdet.benchmarks.training import ALIGNDET, OVCOCO, OVLVIS, Bench
from mmcdet.inference.detector import Detector
from mmcdet.own_data import DEFAULT_RECIPE

CLASS_COUNTS = (10, 1203)


def _detect(
    bench: Bench, config: str, stage: str, stock_copy: Callable[[Any], Any] | None = None
) -> dict[str, float]:
    trainer = bench.trainer(config, stage, max(CLASS_COUNTS))
    trainer.save(bench.folder / "model.pth")
    detector, cfg = Detector.load(bench.folder / "model.pth", trainer.cfg.MODEL.DEVICE), trainer.cfg
    del trainer
    image, vectors = np.array(Image.open(bench.folder / "0.jpg")), detector.model.class_vectors
    resize = ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, "choice")
    found: dict[str, Any] = {}

    @torch.no_grad()
    def run_stock() -> None:
        """What Detectron2's DefaultPredictor does."""
        pixels = image[..., ::-1] if cfg.INPUT.FORMAT == "BGR" else image
        pixels = resize.get_transform(pixels).apply_image(pixels).astype("float32")
        tensor = torch.as_tensor(pixels.transpose(2, 0, 1)).contiguous()
        inputs = [{"image": tensor, "height": image.shape[0], "width": image.shape[1]}]
        found["stock"] = stock(inputs)[0]["instances"].to("cpu")

    results: dict[str, float] = {}
    for count in CLASS_COUNTS:
        names = words(count)
        runners: dict[str, Any] = {"ours": lambda n=names: found.update(ours=detector(image, n, 0))}
        if stock_copy:
            detector.model.set_vocabulary(names, vectors[:count])
            stock, runners["stock"] = stock_copy(detector.model).eval(), run_stock
        figures = race(runners, detector.model.device, bench.repeats)
        if stock_copy:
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
    """R50-C4 at 800x1067, in float32."""
    return _detect(bench, OVCOCO, "boxes", stock_c4)


def centernet2_inference(bench: Bench) -> dict[str, float]:
    """CenterNet2 with masks at 800x1067, in float32."""
    return _detect(bench, OVLVIS, "boxes", stock_centernet2)


def atss_inference(bench: Bench) -> dict[str, float]:
    """AlignDet's Swin-T ATSS at 800x1067, in float32."""
    hopeful = ["MODEL.ATSS.PRIOR_PROB", 0.04]  # or random weights would detect nothing
    bench = dataclasses.replace(bench, overrides=[*hopeful, *bench.overrides])
    return _detect(bench, ALIGNDET, "train", stock_atss)


def default_inference(bench: Bench) -> dict[str, float]:
    """The default recipe's model at 336x448, in float32. Detectron2 has no counterpart."""
    return _detect(bench, DEFAULT_RECIPE, "boxes")
