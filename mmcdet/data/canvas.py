"""Samples of one padded size, stacked so that a device can take them whole.

Shapes: B samples, G boxes of a sample, E edges. Boxes are xyxy pixels.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mmcdet.data.files.images import padded_size
from mmcdet.data.samples import Sample

BOX_MULTIPLE = 4  # a compiled function would take a length of 0 or 1 for a special case


@dataclass
class Canvas(Sequence[Sample]):
    samples: list[Sample]
    pixels: torch.Tensor  # (B, H, W, 3), each picture in the top left corner
    boxes: np.ndarray  # (B, G, 4), padded with zeros
    edges: np.ndarray  # (E, 4) of all outlines, box after box: x, y of the start and of the end
    edge_counts: np.ndarray  # (B, G)

    @classmethod
    def of(cls, samples: Sequence[Sample], multiple: int = 1) -> "Canvas":
        """The samples have one padded size, once that is rounded up to `multiple`."""
        size = padded_size(samples[0].padded_size, multiple)
        pixels = samples[0].image.new_zeros(len(samples), *size, 3)
        boxes = _room_for_boxes(len(samples), (len(sample.boxes) for sample in samples))
        edges, edge_counts = [np.zeros((0, 4))], np.zeros(boxes.shape[:2], np.int64)
        for row, sample in enumerate(samples):
            _, height, width = sample.image.shape
            pixels[row, :height, :width] = sample.image.permute(1, 2, 0)
            boxes[row, : len(sample.boxes)] = sample.boxes.numpy(force=True)
            for column, polygons in enumerate(sample.polygons):
                edges += map(_edges, polygons)
                edge_counts[row, column] = sum(len(polygon) // 2 for polygon in polygons)
        return cls(list(samples), pixels, boxes, np.concatenate(edges), edge_counts)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[index]

    @property
    def positions(self) -> list[int]:
        return [sample.position for sample in self.samples]

    @property
    def doubtful(self) -> np.ndarray | None:
        """(B, M, 4), padded with zeros. None unless a model has labelled some of the samples."""
        own = {row: s.doubtful for row, s in enumerate(self.samples) if s.doubtful is not None}
        if not own:
            return None
        boxes = _room_for_boxes(len(self), map(len, own.values()))
        for row, doubts in own.items():
            boxes[row, : len(doubts)] = doubts
        return boxes

    @property
    def certainties(self) -> np.ndarray | None:
        """(B, G), and 1 for a true box. None unless some of the samples have soft labels."""
        if all(sample.certainties is None for sample in self.samples):
            return None
        certainties = np.ones(self.boxes.shape[:2], np.float32)
        for row, sample in zip(certainties, self.samples, strict=True):
            if sample.certainties is not None:
                row[: len(sample.boxes)] = sample.certainties
        return certainties

    def pinned(self) -> "Canvas":
        return dataclasses.replace(self, pixels=self.pixels.pin_memory())

    def __getstate__(self) -> dict[str, Any]:
        """From a loader worker, each tensor travels as an open file, of which few are allowed."""
        bare = [vars(s) | {"image": s.image.shape[1:], "boxes": len(s.boxes)} for s in self.samples]
        return vars(self) | {"samples": bare}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, samples=[])
        for fields, pixels, boxes in zip(state["samples"], self.pixels, self.boxes, strict=True):
            height, width = fields["image"]
            fields["image"] = pixels[:height, :width].permute(2, 0, 1)
            fields["boxes"] = torch.from_numpy(boxes[: fields["boxes"]])
            self.samples.append(Sample(**fields))


def on_canvases(
    samples: Sequence[Sample], multiple: int = 1, most: int = 0
) -> Iterator[tuple[Sequence[int], Canvas]]:
    """Each canvas with its samples' indices. One holds up to `most` samples, unless that is 0."""
    by_size = defaultdict(list)
    for index, sample in enumerate(samples):
        by_size[padded_size(sample.padded_size, multiple)].append(index)
    for group in by_size.values():
        for indices in itertools.batched(group, most or len(group)):
            yield indices, Canvas.of([samples[index] for index in indices], multiple)


def _room_for_boxes(num_samples: int, counts: Iterable[int]) -> np.ndarray:
    most = max(1, *counts)
    return np.zeros((num_samples, most + -most % BOX_MULTIPLE, 4), np.float32)


def _edges(polygon: np.ndarray) -> np.ndarray:
    """All polygons are made to wind the same way, so that two that overlap do not cancel out."""
    starts = polygon.reshape(-1, 2)
    ends = np.roll(starts, -1, axis=0)
    is_clockwise = starts[:, 0] @ ends[:, 1] >= starts[:, 1] @ ends[:, 0]
    return np.hstack([starts, ends] if is_clockwise else [ends, starts])
