"""The one sample type, and how a stored record becomes one."""

import dataclasses
import io
import itertools
import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image

from mmcdet.data.files.images import UnreadableImage, padded_size, read_image
from mmcdet.data.records import Annotation, Dataset, Record
from mmcdet.data.views.augmentations import Augmentations
from mmcdet.data.views.geometry import ResizeCrop, ShortSide, View
from mmcdet.data.views.shapes import StepShapes
from mmcdet.data.views.square import Square
from mmcdet.text.concepts import Mention

Polygons = list[np.ndarray]  # each is x, y, x, y, ...

_SIDES = re.compile(r"\b(left|right)(most)?\b", re.IGNORECASE)  # a flip would make these false


@dataclass(frozen=True)
class SampleText:
    """What is said about a picture. Every rank sees this for the whole step."""

    seed: int  # for all that is drawn at random for this sample
    box_names: tuple[str, ...] = ()  # one per box; a box with several names is listed for each
    caption: str = ""
    mentions: tuple[Mention, ...] = ()
    absent: tuple[str, ...] | None = None  # LVIS, Open Images: classes that were not found in it
    asked: tuple[str, ...] | None = None  # if a model made its boxes: what that looked for


def looked_for(
    texts: Sequence[SampleText], names: Sequence[str], truly_boxed: Collection[str]
) -> np.ndarray:
    """(pictures, names), False where a picture may show that class and have no box of it."""
    asked = (
        truly_boxed if text.asked is None else {*text.asked, *text.box_names} for text in texts
    )
    return np.array([[name in own for name in names] for own in asked])


@dataclass
class Sample:
    image: torch.Tensor  # (3, H, W) in 0..255, resized, in the model's channel order
    padded_size: tuple[int, int]
    text: SampleText
    boxes: torch.Tensor = field(default_factory=lambda: torch.zeros(0, 4))  # (N, 4) xyxy on `image`
    polygons: Sequence[Polygons] = ()  # per box; empty for one that has no outline
    file: str = ""
    original_size: tuple[int, int] = (0, 0)
    position: int = 0  # in its source's global batch
    extent: tuple[float, float] | None = None  # the picture's height and width, if `image` has more
    doubtful: np.ndarray | None = None  # (M, 4) if a model made the boxes: where it was unsure
    certainties: np.ndarray | None = None  # (N,) if its boxes are soft labels


@dataclass(frozen=True)
class SampleMaker:
    resize: ShortSide | ResizeCrop | Square
    channel_order: str
    pad_multiple: int
    flip: bool = False
    augmentations: Augmentations | None = None
    soft_labels: bool = False

    def __call__(
        self, dataset: Dataset, record: Record, seed: int = 0, step: StepShapes | None = None
    ) -> Sample:
        """Crop, flip and caption are drawn from `seed`. A `step` sets the size and the canvas."""
        if self.soft_labels and "asked" in record:
            record = record | {"objects": _without_doubts(record["objects"], dataset.class_names)}
        sample = self.of_picture(read_record_image(dataset, record), record, seed, step)
        sample.file = picture_name(dataset, record)
        if "verified" in record:
            absent = set(record["verified"]) - {box["name"] for box in record["objects"]}
            sample.text = dataclasses.replace(sample.text, absent=tuple(sorted(absent)))
        if "asked" in record:
            asked = dataset.class_names if record["asked"] is None else record["asked"]
            sample.text = dataclasses.replace(sample.text, asked=tuple(asked))
        return sample

    def of_picture(
        self,
        picture: Image.Image,
        record: Record | None = None,
        seed: int = 0,
        step: StepShapes | None = None,
    ) -> Sample:
        rng, record = random.Random(seed), record or Record(id=0, file="")
        objects = record.get("objects", [])
        if self.augmentations:
            picture, objects = self.augmentations(picture, objects, seed)
        view = self.resize(picture.size, rng, step or StepShapes(seed))
        text = SampleText(seed, caption=record.get("captions", [""])[0])
        if "mentions" in record:
            text = caption_text(record, rng.randrange(len(record["captions"])), seed)
        if self.flip and rng.random() < 0.5 and not _SIDES.search(text.caption):
            view = dataclasses.replace(view, flipped=True)

        corners = np.reshape([box["bbox"] for box in objects], (-1, 2, 2)).cumsum(axis=1)
        corners = np.sort(view.points(corners).reshape(-1, 2, 2), axis=1).clip(0, view.size)
        boxes = torch.tensor(corners, dtype=torch.float32).flatten(1)
        visible = ((boxes[:, 2:] - boxes[:, :2]) > 1e-5).all(dim=1)
        doubtful = None
        if "asked" in record:
            is_doubt = torch.tensor([box["crowd"] for box in objects], dtype=torch.bool)
            doubtful, visible = boxes[is_doubt].numpy(), visible & ~is_doubt
        objects = list(itertools.compress(objects, visible.tolist()))
        certainties = None
        if self.soft_labels and "asked" in record:
            certainties = np.array([box.get("certainty", 1) for box in objects], np.float32)
        image = view.pixels(picture, self.channel_order)
        canvas = self.resize.canvas(view, step) if step else (image.shape[2], image.shape[1])
        return Sample(
            image=image,
            padded_size=padded_size(canvas[::-1], self.pad_multiple),
            text=dataclasses.replace(text, box_names=tuple(box["name"] for box in objects)),
            boxes=boxes[visible],
            polygons=[_polygons(box, view) for box in objects],
            original_size=(picture.height, picture.width),
            extent=view.size[::-1],
            doubtful=doubtful,
            certainties=certainties,
        )


def _without_doubts(objects: Sequence[Annotation], names: Collection[str]) -> list[Annotation]:
    """A doubtful box is a soft label too, if it has a certainty and its class is trained."""
    return [
        box | {"crowd": False} if "certainty" in box and box["name"] in names else box
        for box in objects
    ]


def _polygons(box: Annotation, view: View) -> Polygons:
    outline = box.get("mask")
    return [view.points(part).flatten() for part in outline] if isinstance(outline, list) else []


def caption_text(record: Record, index: int, seed: int = 0) -> SampleText:
    mentions = tuple(map(Mention.from_json, record["mentions"][index]))
    return SampleText(seed, caption=record["captions"][index], mentions=mentions)


def picture_name(dataset: Dataset, record: Record) -> str:
    path = dataset.path_of(record)
    return f"{path}: {record['id']}" if "span" in record else str(path)


def picture_bytes(dataset: Dataset, record: Record) -> bytes:
    offset, length = record.get("span", (0, -1))
    with dataset.path_of(record).open("rb") as file:
        file.seek(offset)
        return file.read(length)


def read_record_image(dataset: Dataset, record: Record) -> Image.Image:
    path = dataset.path_of(record)
    file = io.BytesIO(picture_bytes(dataset, record)) if "span" in record else path
    picture = read_image(file, picture_name(dataset, record))
    height, width = record.get("size", picture.size[::-1])
    if record.get("objects") and picture.size != (width, height):
        raise UnreadableImage(
            f"{path} is {picture.width}x{picture.height} when upright, but its boxes were drawn on "
            f"{width}x{height}. Use the picture that was annotated, or correct the annotations."
        )
    return picture
