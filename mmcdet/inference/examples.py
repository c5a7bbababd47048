"""Classes that are shown, and not only named."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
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
CROP_SIDE, SQUARE_SIDE, MARGIN_BLUR = 256, 768, 40  # pixels
LABEL_SUFFIXES = {".txt", ".xml", ".json"}


@dataclass
class ExamplePictures:
    """Each picture once, with all its boxes, by a digest of its pixels."""

    pictures: dict[str, Image.Image] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    crops: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, classes: Examples) -> "ExamplePictures":
        found, read = cls(), dict[Any, tuple[str, Image.Image]]()
        for name, examples in classes.items():
            for given, box in _checked(name, examples):
                source = (given if isinstance(given, str | os.PathLike) else id(given), box is None)
                if source not in read:
                    picture = next(pictures_of(next(expand(given))))[1]
                    digest = hashlib.sha256(picture.tobytes()).hexdigest()
                    read[source] = f"{digest}{picture.size}{box is None}", picture
                found._add(name, *read[source], box)
        return found

    def _add(self, name: str, key: str, picture: Image.Image, box: np.ndarray | None) -> None:
        if box is None:
            self.crops.add(key)
        corners = np.array(_place_of(picture)) if box is None else box.clip(0, picture.size * 2)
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

    def shown(self, key: str) -> Image.Image:
        """The picture that its record's boxes are on."""
        return _with_margin(self.pictures[key]) if key in self.crops else self.pictures[key]

    def vectors(self, model: TrainedModel, names: Sequence[str]) -> torch.Tensor:
        """(names, width). Examples of other classes are negatives."""
        if not isinstance(detector := model.detector, Owl):
            raise UserError(f"Only OWL takes examples. Teach {names[0]!r} with `mmcdet train`.")
        maker, keys = (
            testing_sample_maker(model.cfg),
            tqdm(self.pictures, "Examples", None, False, disable=None),
        )
        samples = (maker.of_picture(self.shown(key), self.records[key]) for key in keys)
        canvases = (Canvas.of([sample]) for sample in samples)
        are_crops = [key in self.crops for key in self.pictures]
        return vectors_of_examples(detector, canvases, names, model.embed(names), False, are_crops)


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


def _place_of(crop: Image.Image) -> tuple[int, int, int, int]:
    """Its box in the middle of the square that `_with_margin` makes."""
    width, height = (math.ceil(side * CROP_SIDE / max(crop.size)) for side in crop.size)
    left, top = (SQUARE_SIDE - width) // 2, (SQUARE_SIDE - height) // 2
    return left, top, left + width, top + height


def _with_margin(crop: Image.Image) -> Image.Image:
    """OWL has seldom seen an object that fills the picture, or one on a card. So the crop's edges
    are drawn outwards and blurred."""
    left, top, right, bottom = _place_of(crop)
    crop = crop.resize((right - left, bottom - top))
    margins = (top, SQUARE_SIDE - bottom), (left, SQUARE_SIDE - right), (0, 0)
    square = Image.fromarray(np.pad(np.asarray(crop), margins, "edge"))
    square = square.filter(ImageFilter.GaussianBlur(MARGIN_BLUR))
    square.paste(crop, (left, top))
    return square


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
