"""Classes that are shown, and not only named."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm

from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.data.builtin.catalog import resolve_spec
from mmcdet.data.canvas import Canvas
from mmcdet.data.datasets import load_training_boxes
from mmcdet.data.files.images import IMAGE_SUFFIXES
from mmcdet.data.files.listing import files_below
from mmcdet.data.formats.upright_boxes import box_annotation
from mmcdet.data.records import Record
from mmcdet.data.samples import read_record_image
from mmcdet.data.sources import testing_sample_maker
from mmcdet.inference.inputs import Input, expand, is_one_picture, pictures_of
from mmcdet.modeling.detectors.owl import Owl
from mmcdet.modeling.detectors.owl_examples import vectors_of_examples
from mmcdet.utils.errors import UserError

Example = tuple[Input, Sequence[float] | None]  # a picture, and an xyxy box or None for all of it
Examples = Mapping[str, Sequence[Example] | None]

MOST_PICTURES = 200
TOO_MANY = f"Give at most {MOST_PICTURES} pictures as examples. `mmcdet train` takes any number."
MARGIN_COLOUR = (124, 116, 104)
LABEL_SUFFIXES = {".txt", ".xml", ".json"}


@dataclass
class ExamplePictures:
    """Each picture once, with all its boxes, by a digest of its pixels."""

    pictures: dict[str, Image.Image] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)

    @classmethod
    def of(cls, classes: Examples) -> "ExamplePictures":
        found, read = cls(), dict[Any, tuple[str, Image.Image]]()
        for name, examples in classes.items():
            for given, box in _checked(name, examples):
                source = (given if isinstance(given, str | os.PathLike) else id(given), box is None)
                if source not in read:
                    picture = next(pictures_of(next(expand(given))))[1]
                    picture = _with_margin(picture) if box is None else picture
                    digest = hashlib.sha256(picture.tobytes()).hexdigest()
                    read[source] = f"{digest}{picture.size}", picture
                found._add(name, *read[source], box)
        return found

    def _add(self, name: str, key: str, picture: Image.Image, box: np.ndarray | None) -> None:
        limits = np.array(picture.size * 2)
        corners = limits * [0.25, 0.25, 0.75, 0.75] if box is None else box.clip(0, limits)
        if not (corners[2:] > corners[:2]).all():
            raise UserError(
                f"The example box {box} of {name!r} has nothing of its {picture.width}x"
                f"{picture.height} picture. Give left, top, right and bottom, in pixels."
            )
        self.pictures[key] = picture
        record = self.records.setdefault(key, Record(id=0, file="", objects=[]))
        record["objects"].append(box_annotation(name, corners.tolist()))
        if len(self.pictures) > MOST_PICTURES:
            raise UserError(TOO_MANY)

    def vectors(self, model: TrainedModel, names: Sequence[str]) -> torch.Tensor:
        """(names, width). Examples of other classes are negatives."""
        if not isinstance(detector := model.detector, Owl):
            raise UserError(f"Only OWL takes examples. Teach {names[0]!r} with `mmcdet train`.")
        maker, keys = (
            testing_sample_maker(model.cfg),
            tqdm(self.pictures, "Examples", None, False, disable=None),
        )
        samples = (maker.of_picture(self.pictures[key], self.records[key]) for key in keys)
        canvases = (Canvas.of([sample]) for sample in samples)
        return vectors_of_examples(detector, canvases, names, model.embed(names), False)


def _checked(name: str, examples: Any) -> list[tuple[Any, np.ndarray | None]]:
    checked = []
    try:
        for picture, box in examples or ():
            corners = None if box is None else np.asarray(box, float).reshape(4)
            if not is_one_picture(picture):
                raise TypeError
            checked.append((picture, corners))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The examples of {name!r} must be a list of (picture, [left, top, right, bottom])."
        ) from error
    return checked


def _with_margin(crop: Image.Image) -> Image.Image:
    """OWL has seldom seen an object that fills the picture. This makes it the middle quarter."""
    return ImageOps.expand(crop, (crop.width // 2 or 1, crop.height // 2 or 1), MARGIN_COLOUR)


def read_examples(path: Path, images: Path | None) -> dict[str, list[Example]]:
    """From boxes in any format that training reads, or from a folder of crops for each class."""
    examples: dict[str, list[Example]] = {}
    if path.is_dir() and not images and not files_below(path, LABEL_SUFFIXES):
        for file in files_below(path, IMAGE_SUFFIXES):
            folder, *below = file.relative_to(path).parts
            if not below:
                raise UserError(
                    f"{file} has no class. Put it in a subfolder with the class's name."
                )
            examples.setdefault(folder, []).append((file, None))
        if not examples:
            raise UserError(f"{path} has no pictures. Give a folder with one for each class.")
        return examples
    images = images or (path if path.is_dir() else path.parent)
    dataset = load_training_boxes(resolve_spec({"boxes": path, "images": images}))
    if len(dataset.records) > MOST_PICTURES:
        raise UserError(TOO_MANY)
    examples = {name: [] for name in dataset.class_names}
    for record in dataset.records:
        picture = read_record_image(dataset, record)
        for box in record["objects"]:
            left, top, width, height = box["bbox"]
            if width > 0 and height > 0:
                examples[box["name"]].append((picture, (left, top, left + width, top + height)))
    return examples
