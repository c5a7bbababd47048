"""Detectron2's `DatasetEvaluator`s, given the detections that our own protocols score."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from detectron2.utils.registry import Registry
from torchvision.ops import box_convert

from mmcdet.data.files.images import upright_size
from mmcdet.data.records import Dataset
from mmcdet.evaluation.detections import Detections
from mmcdet.modeling.registries import registered
from mmcdet.utils import distributed

# Each is called with the config and a test set's name, and gives a `DatasetEvaluator`.
EVALUATOR_REGISTRY = Registry("EVALUATOR")


def run_evaluators(
    cfg: CfgNode, given: Sequence[Any], dataset: Dataset, detections: Detections
) -> dict[str, Any]:
    """Their results together. Rank 0 has every picture; all ranks ask, as some gather."""
    builders = [registered(EVALUATOR_REGISTRY, "TEST.EVALUATORS", n) for n in cfg.TEST.EVALUATORS]
    evaluators = [*(build(cfg, dataset.name) for build in builders), *given]
    for evaluator in evaluators:
        evaluator.reset()
    if evaluators and distributed.is_main():
        order = np.argsort(detections.images, kind="stable")
        starts = detections.images[order].searchsorted(np.arange(1, len(dataset.records)))
        for record, rows in zip(dataset.records, np.split(order, starts), strict=True):
            path: Path = dataset.path_of(record)
            height, width = record.get("size") or upright_size(path)
            entry = {"file_name": str(path), "image_id": record["id"]}
            inputs = [entry | {"height": height, "width": width}]
            outputs = [{"instances": _instances(detections[rows], height, width)}]
            for evaluator in evaluators:
                evaluator.process(inputs, outputs)
    results: dict[str, Any] = {}
    for evaluator in evaluators:
        results |= _plain(evaluator.evaluate() or {})
    return results


def _instances(found: Detections, height: int, width: int) -> Instances:
    instances = Instances(
        (height, width),
        pred_boxes=Boxes(box_convert(torch.tensor(found.boxes), "xywh", "xyxy")),
        scores=torch.tensor(found.scores),
        pred_classes=torch.tensor(found.classes).long(),
    )
    if len(found) and all(found.masks):
        masks = np.asarray(hotcoco.mask.decode(list(found.masks)), bool)
        instances.pred_masks = torch.tensor(masks).permute(2, 0, 1)
    return instances


def _plain(value: Any) -> Any:
    """For JSON, which has no NaN."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
