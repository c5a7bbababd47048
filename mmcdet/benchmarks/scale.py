"""Memory and time at the sizes of the real data. The CPU's peak is the whole process's."""

import json
from typing import Any

import numpy as np
import torch

from mmcdet.benchmarks.timing import CPU, seconds_of
from mmcdet.benchmarks.training import Bench
from mmcdet.config import load_config
from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.evaluation.detections import Detections, write_predictions
from mmcdet.evaluation.evaluate import evaluate_predictions
from mmcdet.evaluation.protocols import FIXED_AP_CLASSES_PER_PASS, LVIS_DETECTIONS, choose_protocol
from mmcdet.evaluation.scoring import score_detections
from mmcdet.losses.attentive import pair_scores, text_to_image_loss
from mmcdet.utils.distributed import choose_device
from mmcdet.utils.memory import peak_gb

MINIVAL_IMAGES, LVIS_CLASSES = 4809, 1203


def pair_loss(bench: Bench) -> dict[str, float]:
    """A rank's share of AlignDet's loss: 192 images x 100 regions, 6,144 captions x 5 concepts."""
    device = choose_device(load_config(None, bench.overrides).MODEL.DEVICE)
    regions = torch.randn(192, 100, 257, device=device).requires_grad_()
    concepts = (torch.randn(6144, 5, 257, device=device) / 16).requires_grad_()
    masks = [
        torch.ones(tensor.shape[:2], dtype=torch.bool, device=device)
        for tensor in (regions, concepts)
    ]

    def work() -> None:
        own = pair_scores(regions, masks[0], concepts, masks[1], 0.5, 0.5)
        scores = torch.cat([own, own.new_zeros(len(concepts) - len(own), len(concepts))])
        text_to_image_loss(scores, masks[1].any(dim=1), 0.5).backward()

    before = peak_gb(device)
    return {"s": seconds_of(work, device), "extra GB": peak_gb(device) - before}


def _random_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    return (rng.random((count, 4), np.float32) * 300 + 5).round(2)


def fixed_ap(bench: Bench) -> dict[str, float]:
    """Fixed AP at minival's size, from a model's 9,300 detections an image, and from their file."""
    rng = np.random.default_rng(0)
    images: list[dict[str, Any]] = [
        {
            "id": index,
            "file_name": "",
            "neg_category_ids": rng.integers(LVIS_CLASSES, size=12).tolist(),
            "not_exhaustive_category_ids": [],
        }
        for index in range(MINIVAL_IMAGES)
    ]
    annotations = [
        {"image_id": index // 10, "category_id": int(rng.integers(LVIS_CLASSES)), "bbox": box}
        for index, box in enumerate(_random_boxes(rng, 10 * MINIVAL_IMAGES).tolist())
    ]
    categories = [{"id": k, "name": str(k), "frequency": "rcf"[k % 3]} for k in range(LVIS_CLASSES)]
    path = bench.folder / "minival.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    spec, cfg = DataSpec("minival", "", str(path), protocol="lvis_fixed"), load_config()
    dataset = load_test_boxes(spec)
    protocol, predictions = choose_protocol(cfg, spec, dataset), bench.folder / "predictions.json"
    count = -(-LVIS_CLASSES // FIXED_AP_CLASSES_PER_PASS) * LVIS_DETECTIONS

    def from_model() -> None:
        found = protocol.collect(
            Detections(
                np.full(count, image, np.int32),
                rng.integers(LVIS_CLASSES, size=count, dtype=np.int32),
                _random_boxes(rng, count),
                rng.random(count, np.float32),
                np.full(count, None),
            )
            for image in range(MINIVAL_IMAGES)
        )
        write_predictions(predictions, found, dataset)
        score_detections(dataset, found, protocol.family)

    results = {"from a model s": seconds_of(from_model, CPU), "from a model GB": peak_gb(CPU)}
    seconds = seconds_of(lambda: evaluate_predictions(cfg, predictions, spec, bench.folder), CPU)
    return results | {"from the file s": seconds, "from the file GB": peak_gb(CPU)}
