"""What an evaluation keeps for its report."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.data.records import Dataset
from mmcdet.data.samples import read_record_image
from mmcdet.data.sources import held_out_caption_maker
from mmcdet.evaluation.detections import Detections
from mmcdet.evaluation.protocols import Protocol
from mmcdet.evaluation.report import pictures

PICTURES_WITH_CAPTIONS = 6


@dataclasses.dataclass
class Findings:
    """Matched and drawn only when a report is written, since most evaluations get none."""

    dataset: Dataset
    detections: Detections
    protocol: Protocol
    threshold: float | None
    threshold_origin: str


type Gallery = Findings | pictures.Gallery


def detection_galleries(
    dataset: Dataset,
    detections: Detections,
    protocol: Protocol,
    result: Mapping[str, Any],
    own_threshold: float | None,
) -> list[Gallery]:
    threshold, origin = own_threshold, "the model's own"
    if threshold is None and result.get("threshold"):
        threshold, origin = result["threshold"]["score"], "fitted to this data"
    without_masks = dataclasses.replace(detections, masks=np.full(len(detections), None))
    return [Findings(dataset, without_masks, protocol, threshold, origin)]


def caption_gallery(model: TrainedModel, dataset: Dataset) -> Gallery:
    assert model.method is not None
    make_sample, shown = held_out_caption_maker(model.cfg), []
    for index in dataset.records.evenly_spaced(PICTURES_WITH_CAPTIONS):
        record = dataset.records[index]
        if content := model.method.illustrate(make_sample(dataset, record)):
            shown.append(pictures.embedded(read_record_image(dataset, record), content))
    return pictures.Gallery(
        f"Concepts and regions on {dataset.name}", model.method.illustration_legend, shown
    )
