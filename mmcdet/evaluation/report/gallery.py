"""The report's pictures."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.data.files.images import UnreadableImage
from mmcdet.data.records import Dataset
from mmcdet.data.samples import read_record_image
from mmcdet.data.sources import held_out_caption_maker
from mmcdet.evaluation.detections import Detections
from mmcdet.evaluation.protocols import Protocol
from mmcdet.modeling.illustration import Illustration, Mark, Panel

PICTURES_WITH_DETECTIONS = 12
PICTURES_WITH_CAPTIONS = 6
LONG_SIDE = 480
MOST_MARKS = 5
LOWEST_SCORE = 0.15
NOVEL_COLOUR, BASE_COLOUR = 1, 0


@dataclass
class Picture:
    address: str  # a data: URL
    width: int
    height: int
    content: Illustration


@dataclass
class Gallery:
    title: str
    legend: str
    pictures: list[Picture]


def data_url(picture: Image.Image, kind: str) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, kind)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _embedded(picture: Image.Image, content: Illustration) -> Picture:
    width, height = (max(side * LONG_SIDE // max(picture.size), 1) for side in picture.size)
    picture.thumbnail((width, height))
    return Picture(data_url(picture, "jpeg"), width, height, content)


def detection_galleries(
    dataset: Dataset,
    detections: Detections,
    protocol: Protocol,
    result: Mapping[str, Any],
    own_threshold: float | None,
) -> list[Gallery]:
    pictures, names = [], dataset.class_names
    for index in dataset.records.evenly_spaced(PICTURES_WITH_DETECTIONS):
        try:
            picture = read_record_image(dataset, dataset.records[index])
        except UnreadableImage:  # a predictions file can be scored without the images
            continue
        found = detections[(detections.images == index) & (detections.scores >= LOWEST_SCORE)]
        found = found[np.argsort(-found.scores)[:MOST_MARKS][::-1]]  # the best is drawn on top
        corners = np.hstack([found.boxes[:, :2], found.boxes[:, :2] + found.boxes[:, 2:]])
        marks = [
            Mark(
                (box / (picture.size * 2)).tolist(),
                f"{names[label]} {score:.2f}",
                NOVEL_COLOUR if names[label] in dataset.novel else BASE_COLOUR,
            )
            for box, label, score in zip(corners, found.classes, found.scores, strict=True)
        ]
        panel = Panel(dataset.records[index]["file"], marks)
        pictures.append(_embedded(picture, Illustration("", [], [panel])))
    legend = (
        f"Evenly spaced images, each with up to {MOST_MARKS} boxes that score {LOWEST_SCORE} or "
        "more." + " Novel classes are orange." * bool(dataset.novel)
    )
    return [Gallery(f"Detections on {dataset.name}", legend, pictures)]


def caption_gallery(model: TrainedModel, dataset: Dataset) -> Gallery:
    assert model.method is not None
    make_sample, pictures = held_out_caption_maker(model.cfg), []
    for index in dataset.records.evenly_spaced(PICTURES_WITH_CAPTIONS):
        record = dataset.records[index]
        if content := model.method.illustrate(make_sample(dataset, record)):
            pictures.append(_embedded(read_record_image(dataset, record), content))
    return Gallery(
        f"Concepts and regions on {dataset.name}", model.method.illustration_legend, pictures
    )
