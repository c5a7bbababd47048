"""Augmentations of Detectron2 or torchvision, listed in a config and seeded by the sample."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms as detectron2_transforms
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from mmcdet.data.records import Annotation
from mmcdet.utils.errors import UserError

LIBRARIES = {
    "detectron2": (detectron2_transforms, detectron2_transforms.Augmentation),
    "torchvision": (v2, v2.Transform),
}
TRIALS, TRIAL_SIZE = 16, (96, 64)

# A picture, its boxes (N, 4) in xyxy pixels, and its outlines' points (M, 2).
Scene = tuple[Image.Image, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Augmentations:
    steps: Sequence[Any]

    @classmethod
    def of(cls, key: str, entries: Sequence[Any]) -> "Augmentations":
        """Each entry is `library.Name`, or a mapping from that to its arguments. All are tried."""
        try:
            made = cls([_build(entry) for entry in entries])
            made.changes_shapes  # noqa: B018
        except Exception as error:  # each library checks its arguments in ways of its own
            raise UserError(
                f"{key}: {error}\nList entries like `torchvision.ColorJitter: {{hue: 0.1}}` or "
                "`detectron2.RandomFlip`, which keep a picture a picture, and all of its boxes."
            ) from error
        return made

    @cached_property
    def changes_shapes(self) -> bool:
        box = Annotation(name="", bbox=[20, 20, 50, 30], area=1500, crowd=False)
        tried = (self(Image.new("RGB", TRIAL_SIZE), [box], seed)[0] for seed in range(TRIALS))
        return {picture.size for picture in tried} != {TRIAL_SIZE}

    def __call__(
        self, picture: Image.Image, objects: Sequence[Annotation], seed: int
    ) -> tuple[Image.Image, list[Annotation]]:
        objects = copy.deepcopy(list(objects))
        outlines = [box["mask"] for box in objects if "mask" in box]
        polygons = [part for own in outlines if isinstance(own, list) for part in own]
        boxes = np.reshape([box["bbox"] for box in objects], (-1, 2, 2)).cumsum(axis=1)
        points = np.concatenate([[], *polygons]).reshape(-1, 2)
        scene: Scene = picture, boxes.reshape(-1, 4).astype(float), points
        with _seeded(seed):
            for step in self.steps:
                scene = _applier(step)(step, *scene)
        for box, (left, top, right, bottom) in zip(objects, scene[1].tolist(), strict=True):
            box["bbox"] = [left, top, right - left, bottom - top]
        values = iter(scene[2].flatten().tolist())
        for polygon in polygons:
            polygon[:] = [next(values) for _ in polygon]
        return scene[0].convert("RGB"), objects


def _build(entry: Any) -> Any:
    ((name, arguments),) = entry.items() if isinstance(entry, dict) else [(entry, None)]
    library, _, class_name = str(name).partition(".")
    module, base = LIBRARIES.get(library, (None, object))
    chosen = getattr(module, class_name, None)
    if not (isinstance(chosen, type) and issubclass(chosen, base)):
        raise ValueError(f"there is no augmentation {name!r}.")
    return chosen(**arguments or {})


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Both libraries draw from global generators, which no other thread here does."""
    before = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            np.random.set_state(before)


def _applier(step: Any) -> Callable[..., Scene]:
    return _with_torchvision if isinstance(step, v2.Transform) else _with_detectron2


def _with_detectron2(step: Any, picture: Image.Image, boxes: Any, points: Any) -> Scene:
    given = detectron2_transforms.AugInput(np.array(picture), boxes=boxes)
    transform = step(given)
    pixels = np.ascontiguousarray(given.image)
    return Image.fromarray(pixels), given.boxes, transform.apply_coords(points)


def _with_torchvision(step: Any, picture: Image.Image, boxes: Any, points: Any) -> Scene:
    size = picture.height, picture.width
    image, boxes, points = step(
        tv_tensors.Image(picture),
        tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size, dtype=torch.float32),
        tv_tensors.KeyPoints(points, canvas_size=size, dtype=torch.float32),
    )
    if image.dtype != torch.uint8:
        raise ValueError(f"{type(step).__name__} turns the pixels into {image.dtype}.")
    return v2.functional.to_pil_image(image), boxes.numpy(), points.numpy()
