"""A data set's detections, as columns and as a COCO results file."""

import itertools
import json
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hotcoco
import msgspec
import numpy as np
from detectron2.structures import Instances

from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.data.records import Dataset
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_text, replacing

ROWS_PER_WRITE = 100_000


def encode_masks(masks: np.ndarray) -> list[dict[str, Any]]:
    """(N, H, W) bool -> COCO's RLE, ready for JSON"""
    encoded: Any = hotcoco.mask.encode(np.asfortranarray(masks.transpose(1, 2, 0), np.uint8))
    return [rle | {"counts": rle["counts"].decode()} for rle in encoded]


@dataclass
class Detections:
    images: np.ndarray  # (N,) indices into the data set's records
    classes: np.ndarray  # (N,) indices into its categories
    boxes: np.ndarray  # (N, 4) x, y, width, height in the original pixels
    scores: np.ndarray  # (N,)
    masks: np.ndarray  # (N,) objects: COCO's RLE dicts, or None

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice) -> "Detections":
        return Detections(*(column[rows] for column in vars(self).values()))

    @classmethod
    def from_instances(cls, image: int, instances: Instances) -> "Detections":
        instances = instances.to("cpu")
        boxes = instances.pred_boxes.tensor.numpy().copy()
        boxes[:, 2:] -= boxes[:, :2]
        classes = instances.pred_classes.int().numpy()
        masks = np.full(len(instances), None)
        if instances.has("pred_masks") and len(instances):
            masks[:] = encode_masks(instances.pred_masks.numpy())
        return cls(np.full_like(classes, image), classes, boxes, instances.scores.numpy(), masks)

    @classmethod
    def join(cls, parts: Sequence["Detections"]) -> "Detections":
        indices, numbers = np.zeros(0, np.int32), np.zeros((0, 4), np.float32)
        nothing = cls(indices, indices, numbers, numbers[:, 0], np.full(0, None))
        columns = zip(*(vars(part).values() for part in [nothing, *parts]), strict=True)
        return cls(*map(np.concatenate, columns))


def write_predictions(path: Path, detections: Detections, dataset: Dataset) -> None:
    """With the data's own ids."""
    image_ids = [json.dumps(record["id"]) for record in dataset.records]
    category_ids = [json.dumps(category["id"]) for category in dataset.categories]
    # Nine digits give a float32 back exactly, so the file scores as the model did.
    row = '{"image_id":%s,"category_id":%s,"bbox":[%.9g,%.9g,%.9g,%.9g],"score":%.9g%s}'
    with replacing(path) as scratch, scratch.open("w") as file:
        file.write("[")
        for start in range(0, len(detections), ROWS_PER_WRITE):
            columns = vars(detections[start : start + ROWS_PER_WRITE]).values()
            rows = (
                row % (image_ids[image], category_ids[label], *box, score, _mask_field(mask))
                for image, label, box, score, mask in zip(
                    *(c.tolist() for c in columns), strict=True
                )
            )
            file.write(("," if start else "") + ",\n".join(rows))
        file.write("]\n")


def _mask_field(mask: dict[str, Any] | None) -> str:
    return "" if mask is None else ',"segmentation":' + json.dumps(mask)


class _Row(msgspec.Struct, gc=False):
    """Millions of dicts would take longer to make than to score."""

    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, float, float, float]
    score: float
    segmentation: dict[str, Any] | list[Any] | None = None


def read_predictions(path: Path, spec: DataSpec) -> tuple[Dataset, Detections]:
    """Rows for images and classes that the data set leaves out are dropped; others are an error."""
    try:
        rows = msgspec.json.decode(read_text(path), type=list[_Row])
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not in the COCO results format: {error}.") from error
    except msgspec.DecodeError as error:
        raise UserError(
            f"{path} is cut off, or has a value that is not a number: {error}."
        ) from error
    masks = [row.segmentation if type(row.segmentation) is dict else None for row in rows]
    dataset = load_test_boxes(spec, with_masks=bool(masks) and all(masks))

    def indices(key: str, entries: Iterable[Any]) -> np.ndarray:
        """-1 where the data set leaves the id out. Some tools write 7, and others "7"."""
        index_of = dict.fromkeys(map(str, dataset.records.header["left_out"][key]), -1)
        index_of |= {str(entry["id"]): index for index, entry in enumerate(entries)}
        ids = list(map(operator.attrgetter(key), rows))
        known = {given: index_of.get(str(given)) for given in dict.fromkeys(ids)}
        if unknown := [given for given, index in known.items() if index is None]:
            raise UserError(
                f"{path} has the {key} {unknown[0]!r}, which {dataset.name} lacks. "
                "Use the ids of the annotation file."
            )
        return np.fromiter(map(known.__getitem__, ids), np.int32, len(rows))

    corners = itertools.chain.from_iterable([row.bbox for row in rows])
    found = Detections(
        indices("image_id", dataset.records),
        indices("category_id", dataset.categories),
        np.fromiter(corners, float, 4 * len(rows)).reshape(-1, 4),
        np.array([row.score for row in rows], float),
        np.fromiter(masks, object, len(rows)),
    )
    is_kept = (found.images >= 0) & (found.classes >= 0)
    return dataset, found if is_kept.all() else found[is_kept]
