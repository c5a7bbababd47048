"""The demo's data: drawn scenes of shapes, with captions such as "a star under a ring".

Colour, size, place and tilt are drawn without regard to the class, and every shape fills a square
box, so that only its outline tells what it is.
"""

import atexit
import colorsys
import contextlib
import functools
import math
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from mmcdet.data.files.listing import names_below
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import cache_root, digest, file_digest, replacing, write_json

SCENES_VERSION = 6  # raise it when the scenes change: they are cached
CHECKSUM_FILE = ".checksum"
SIDE = 128
SMOOTHING = 3  # scenes are drawn this many times larger
SIZES = (30, 50)
MAX_TILT = math.radians(12)
SCENES_PER_SPLIT = {"boxes": 500, "grounding": 200, "captions": 900, "val": 200}

Outline = Sequence[tuple[float, float]]


def _around(radii: Sequence[float], x: float = 0, start: float = -90, end: float = 270) -> Outline:
    angles = np.radians(np.linspace(start, end, len(radii), endpoint=end - start < 360))
    return list(zip(x + radii * np.cos(angles), radii * np.sin(angles), strict=True))


def _mirrored(right_half: Outline) -> Outline:
    return [*right_half, *((-x, y) for x, y in reversed(right_half))]


_CIRCLE = _around([1.0] * 40)
_LOBE = [(0.5 + x, y - 0.4) for x, y in _around([0.5] * 16, start=-180, end=45)]
# An outline, and then the holes in it. y points down.
SHAPES: dict[str, Sequence[Outline]] = {
    "circle": [_CIRCLE],
    "square": [_mirrored([(1, -1), (1, 1)])],
    "triangle": [[(0, -1), (1, 1), (-1, 1)]],
    "diamond": [_around([1.0] * 4)],
    "cross": [_mirrored([(0.3, -1), (0.3, -0.3), (1, -0.3), (1, 0.3), (0.3, 0.3), (0.3, 1)])],
    "arrow": [_mirrored([(0, -1), (1, 0), (0.35, 0), (0.35, 1)])],
    "frame": [_mirrored([(1, -1), (1, 1)]), _mirrored([(0.55, -0.55), (0.55, 0.55)])],
    "crown": [_mirrored([(0, -1), (0.45, 0.1), (1, -1), (0.8, 1)])],
    "star": [_around([1.0, 0.42] * 5)],
    "ring": [_CIRCLE, _around([0.55] * 40)],
    "heart": [_mirrored([*_LOBE, (0, 1)])],
    "moon": [[*_around([1.0] * 24, 0, 55, 305), *_around([0.82] * 24, 0.57, 90, 270)[::-1]]],
}
NOVEL = ("star", "ring", "heart", "moon")
BASE = tuple(name for name in SHAPES if name not in NOVEL)


@dataclass
class Thing:
    name: str
    x: int
    y: int
    size: int
    tilt: float

    def outlines(self) -> list[np.ndarray]:
        """Each (points, 2), in pixels."""
        cos, sin = math.cos(self.tilt), math.sin(self.tilt)
        turned = [np.array(outline) @ [[cos, sin], [-sin, cos]] for outline in SHAPES[self.name]]
        low, extent = turned[0].min(axis=0), np.ptp(turned[0], axis=0)
        return [(outline - low) / extent * self.size + (self.x, self.y) for outline in turned]

    def polygon(self) -> list[float]:
        """COCO's polygons have no holes, so this one goes in and out again along a slit."""
        closed = [np.vstack([outline, outline[:1]]) for outline in self.outlines()]
        return np.vstack(closed).round(2).flatten().tolist()

    @property
    def phrase(self) -> str:
        return f"{'an' if self.name[0] in 'aeiou' else 'a'} {self.name}"

    def touches(self, other: "Thing") -> bool:
        return (
            -other.size - 2 < other.x - self.x < self.size + 2
            and -other.size - 2 < other.y - self.y < self.size + 2
        )


@dataclass
class Scene:
    things: list[Thing]  # in the order of painting; a true caption names the first two
    caption: str


Compose = Callable[[random.Random, str, Sequence[str]], Scene]  # for a split, of its classes


def arrange(
    rng: random.Random, names: Sequence[str], size_ranges: Sequence[tuple[int, int]]
) -> list[Thing]:
    """No two things touch."""

    def place(size: int) -> int:
        return rng.randint(1, SIDE - size - 1)

    while True:
        sizes = [rng.randint(*own) for own in size_ranges]
        things = [
            Thing(name, place(size), place(size), size, rng.uniform(-MAX_TILT, MAX_TILT))
            for name, size in zip(names, sizes, strict=True)
        ]
        if not any(a.touches(b) for i, a in enumerate(things) for b in things[:i]):
            return things


def describe(first: Thing, second: Thing) -> str:
    right, down = (
        (a + first.size / 2) - (b + second.size / 2)
        for a, b in ((first.x, second.x), (first.y, second.y))
    )
    relation = "beside" if abs(right) > abs(down) else "under" if down > 0 else "above"
    return f"{first.phrase} {relation} {second.phrase}"


def compose_plain(rng: random.Random, split: str, classes: Sequence[str]) -> Scene:
    """A third thing in the scene goes unmentioned, as in real captions."""
    names = rng.sample(classes, rng.choice([2, 3]))
    things = arrange(rng, names, [SIZES] * len(names))
    return Scene(things, describe(*things[:2]))


def paint(rng: random.Random, things: Sequence[Thing]) -> Image.Image:
    def colour(saturation: tuple[float, float], value: tuple[float, float]) -> tuple[int, ...]:
        channels = colorsys.hsv_to_rgb(rng.random(), rng.uniform(*saturation), rng.uniform(*value))
        return tuple(round(255 * channel) for channel in channels)

    background = colour((0, 0.2), (0.85, 1))
    canvas = Image.new("RGB", (SIDE * SMOOTHING,) * 2, background)
    pen = ImageDraw.Draw(canvas)
    for thing in things:
        fill = colour((0.5, 1), (0.3, 0.8))
        for index, outline in enumerate(thing.outlines()):
            pen.polygon((outline * SMOOTHING).flatten().tolist(), background if index else fill)
    return canvas.reduce(SMOOTHING)


def write_scenes(
    folder: Path, counts: Mapping[str, int] = SCENES_PER_SPLIT, *, compose: Compose = compose_plain
) -> None:
    """Writes a folder of pictures per split, and their COCO and GoldG files in annotations/.

    Scenes with training boxes show base classes only. Caption scenes show all, and have no boxes.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose another.")
    for split, count in counts.items():
        (folder / split).mkdir(parents=True)
        classes = BASE if split in ("boxes", "grounding") else BASE + NOVEL
        scenes = []
        for image_id in range(1, count + 1):
            rng = random.Random(f"{split} {image_id}")
            scene = compose(rng, split, classes)
            if split == "grounding":  # each thing has its phrase
                del scene.things[2:]
            paint(rng, scene.things).save(folder / split / f"{image_id:04d}.png", compress_level=1)
            scenes.append(scene)
        for name, content in _annotation_files(split, scenes, classes):
            write_json(folder / "annotations" / f"{name}.json", {"info": {}} | content)


def _annotation_files(
    split: str, scenes: Sequence[Scene], classes: Sequence[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    images: list[dict[str, Any]] = []
    boxes: list[dict[str, Any]] = []
    captions = []
    for image_id, scene in enumerate(scenes, start=1):
        caption = scene.caption
        images.append(
            {"id": image_id, "file_name": f"{image_id:04d}.png", "height": SIDE, "width": SIDE}
        )
        captions.append({"id": image_id, "image_id": image_id, "caption": caption})
        for thing in scene.things:
            box = {
                "id": len(boxes) + 1,
                "image_id": image_id,
                "category_id": classes.index(thing.name) + 1,
                "bbox": [thing.x, thing.y, thing.size, thing.size],
                "area": thing.size**2,
                "iscrowd": 0,
                "segmentation": [thing.polygon()],
            }
            if split == "grounding":
                images[-1]["caption"], start = caption, caption.index(thing.phrase)
                box["tokens_positive"] = [[start, start + len(thing.phrase)]]
            boxes.append(box)
    categories = [{"id": i, "name": name} for i, name in enumerate(classes, start=1)]
    if split != "captions":
        name = "grounding" if split == "grounding" else f"instances_{split}"
        yield name, {"images": images, "annotations": boxes, "categories": categories}
    if split in ("captions", "val"):
        yield f"captions_{split}", {"images": images, "annotations": captions}


def cached_scenes(name: str = "scenes", compose: Compose = compose_plain) -> Path:
    return _whole_scenes(cache_root() / f"{name}-{SCENES_VERSION}", compose)


@functools.cache
def _whole_scenes(folder: Path, compose: Compose) -> Path:
    """Damaged ones are drawn again, and in a temporary folder if the cache cannot take them."""
    if _is_whole(folder):
        return folder
    try:
        with replacing(folder) as scratch:
            write_scenes(scratch, compose=compose)
            (scratch / CHECKSUM_FILE).write_text(_checksum(scratch), encoding="ascii")
            if not _is_whole(folder):  # otherwise, another process was quicker
                shutil.rmtree(folder, ignore_errors=True)
    except OSError:
        if not _is_whole(folder):
            folder = Path(tempfile.mkdtemp(prefix="mmcdet-scenes-"))
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            write_scenes(folder, compose=compose)
    return folder


def _checksum(folder: Path) -> str:
    return digest([(n, file_digest(folder / n)) for n in names_below(folder, {".png", ".json"})])


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return (folder / CHECKSUM_FILE).read_bytes() == _checksum(folder).encode()
    return False
