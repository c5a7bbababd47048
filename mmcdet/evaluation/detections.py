"""A data set's detections, as columns and as a COCO results file."""

import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np
from detectron2.structures import Instances

from mmcdet.data.coco import expecting
from mmcdet.data.records import Dataset
from mmcdet.errors import UserError
from mmcdet.files import read_json, replacing

ROWS_PER_WRITE = 100_000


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
            pixels = np.asfortranarray(instances.pred_masks.permute(1, 2, 0).byte().numpy())
            encoded: Any = hotcoco.mask.encode(pixels)
            masks[:] = [rle | {"counts": rle["counts"].decode()} for rle in encoded]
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


def read_predictions(path: Path, dataset: Dataset) -> Detections:
    """Rows for images and classes that the data set leaves out are dropped; others are an error."""
    left_out = dataset.records.header["left_out"]
    known: dict[str, Iterable[Any]] = {
        "image_id": dataset.records,
        "category_id": dataset.categories,
    }
    index_of = {
        key: dict.fromkeys(map(str, left_out[key]), -1)
        | {str(entry["id"]): index for index, entry in enumerate(entries)}
        for key, entries in known.items()
    }
    indices, numbers = array("i"), array("d")
    masks: list[Any] = []

    def add_row(row: dict[str, Any]) -> Any:
        """As the parser meets it: millions of dicts would not fit in memory."""
        if "counts" in row:  # a row's mask
            return row
        for key, index in index_of.items():
            if str(row[key]) not in index:
                raise UserError(
                    f"{path} has the {key} {row[key]!r}, which {dataset.name} lacks. "
                    "Use the ids of the annotation file."
                )
            indices.append(index[str(row[key])])
        mask = row.get("segmentation")
        masks.append(mask if isinstance(mask, dict) else None)
        x, y, width, height = row["bbox"]
        numbers.extend((x, y, width, height, row["score"]))
        return None

    with expecting(path, "COCO results"):
        if not isinstance(read_json(path, add_row), list):
            raise TypeError("it is not a list")
    (images, classes), values = np.asarray(indices).reshape(-1, 2).T, np.reshape(numbers, (-1, 5))
    if not np.isfinite(values).all():
        raise UserError(f"{path} has a box or a score that is not a number. Remove that row.")
    found = Detections(images, classes, values[:, :4], values[:, 4], np.fromiter(masks, object))
    return found[(images >= 0) & (classes >= 0)]
