"""The one sample type, and how a stored record becomes one."""

import io
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image

from mmcdet.data.images import UnreadableImage, padded_size, read_image, to_model_input
from mmcdet.data.records import Dataset, Record
from mmcdet.text.concepts import Mention

_SIDES = re.compile(r"\b(left|right)(most)?\b", re.IGNORECASE)  # a flip would make these false


@dataclass(frozen=True)
class SampleText:
    """What is said about a picture. Every rank sees this for the whole step."""

    seed: int  # for all that is drawn at random for this sample
    box_names: tuple[str, ...] = ()  # one per box; a box with several names is listed for each
    caption: str = ""
    mentions: tuple[Mention, ...] = ()


@dataclass
class Sample:
    image: torch.Tensor  # (3, H, W) in 0..255, resized, in the model's channel order
    padded_size: tuple[int, int]
    text: SampleText
    boxes: torch.Tensor = field(default_factory=lambda: torch.zeros(0, 4))  # (N, 4) xyxy on `image`
    file: str = ""
    original_size: tuple[int, int] = (0, 0)
    position: int = 0  # in its source's global batch


@dataclass(frozen=True)
class SampleMaker:
    short_sides: Sequence[int]
    max_side: int
    channel_order: str
    pad_multiple: int
    flip: bool = False

    def __call__(self, dataset: Dataset, record: Record, seed: int = 0) -> Sample:
        """Size, flip and caption are drawn from `seed`."""
        rng = random.Random(seed)
        picture = read_record_image(dataset, record)
        image = to_model_input(
            picture, rng.choice(self.short_sides), self.max_side, self.channel_order
        )
        height, width = image.shape[1:]

        objects = record.get("objects", [])
        boxes = torch.tensor([annotation["bbox"] for annotation in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        boxes *= torch.tensor([width / picture.width, height / picture.height] * 2)
        boxes = boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2))
        visible = ((boxes[:, 2:] - boxes[:, :2]) > 1e-5).all(dim=1)
        names = tuple(a["name"] for a, kept in zip(objects, visible.tolist(), strict=True) if kept)
        boxes = boxes[visible]
        text = SampleText(seed, names)
        if "mentions" in record:
            text = caption_text(record, rng.randrange(len(record["captions"])), seed)
        elif "captions" in record:
            text = SampleText(seed, names, record["captions"][0])
        if self.flip and rng.random() < 0.5 and not _SIDES.search(text.caption):
            image = image.flip(2)
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        return Sample(
            image=image,
            padded_size=padded_size((height, width), self.pad_multiple),
            text=text,
            boxes=boxes,
            file=picture_name(dataset, record),
            original_size=(picture.height, picture.width),
        )


def caption_text(record: Record, index: int, seed: int = 0) -> SampleText:
    mentions = tuple(map(Mention.from_json, record["mentions"][index]))
    return SampleText(seed, caption=record["captions"][index], mentions=mentions)


def picture_name(dataset: Dataset, record: Record) -> str:
    path = dataset.path_of(record)
    return f"{path}: {record['id']}" if "span" in record else str(path)


def read_record_image(dataset: Dataset, record: Record) -> Image.Image:
    path = dataset.path_of(record)
    file: Path | io.BytesIO = path
    if "span" in record:
        with path.open("rb") as shard:
            shard.seek(record["span"][0])
            file = io.BytesIO(shard.read(record["span"][1]))
    picture = read_image(file, picture_name(dataset, record))
    height, width = record.get("size", picture.size[::-1])
    if record.get("objects") and picture.size != (width, height):
        raise UnreadableImage(
            f"{path} is {picture.width}x{picture.height} when upright, but its boxes were drawn on "
            f"{width}x{height}. Use the picture that was annotated, or correct the annotations."
        )
    return picture
