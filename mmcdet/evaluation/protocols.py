"""Which detections count: the caps of COCO, LVIS, Fixed AP (Dave et al. 2021) and Open Images."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from detectron2.config import CfgNode

from mmcdet.config import MOST_DETECTIONS
from mmcdet.data.builtin.catalog import DEMO_NAMES, DataSpec, builtin_specs
from mmcdet.data.datasets import is_openimages
from mmcdet.data.records import Dataset
from mmcdet.evaluation.detections import Detections
from mmcdet.utils.errors import UserError

COCO_DETECTIONS = 100  # per image and class, as pycocotools counts them
LVIS_DETECTIONS = OPENIMAGES_DETECTIONS = 300
ROWS_BETWEEN_CAPS = 10_000_000
FIXED_AP_CLASSES_PER_PASS = 40  # as GLIP asks for them


@dataclass(frozen=True)
class Protocol:
    metric: str
    family: str  # coco, lvis or openimages
    per_pass: int  # detections that a model gives for an image and one group of classes
    classes_per_pass: int | None = None
    per_image: int | None = None
    per_class: int | None = None  # over the whole data set
    per_image_and_class: int = COCO_DETECTIONS  # that COCO's AP counts
    crowding: int = 0  # if not 0, the data has raised the caps, and a model's must be this high

    def cap(self, detections: Detections) -> Detections:
        if self.per_image is not None:
            detections = best_of_each(detections, detections.images, self.per_image)
        if self.per_class is not None:
            detections = best_of_each(detections, detections.classes, self.per_class)
        return detections

    def collect(self, parts: Iterable[Detections]) -> Detections:
        """The capped whole of `parts`, which is capped along the way to bound the memory."""
        held, fresh_rows = [], 0
        for part in parts:
            held.append(part)
            fresh_rows += len(part)
            if fresh_rows > ROWS_BETWEEN_CAPS:
                held, fresh_rows = [self.cap(Detections.join(held))], 0
        return self.cap(Detections.join(held))

    def describe(self) -> dict[str, int | str]:
        caps = {"cap_per_image": self.per_image, "cap_per_class": self.per_class}
        if self.family == "coco":
            caps["cap_per_image_and_class"] = self.per_image_and_class
        return {"metric": self.metric} | {
            name: cap for name, cap in caps.items() if cap is not None
        }


def follows_the_data(spec: DataSpec) -> bool:
    """A built-in data set keeps its protocol's caps, as does any whose protocol is named."""
    return not (spec.protocol or spec.name in DEMO_NAMES or spec.name in builtin_specs())


def crowded_cap(dataset: Dataset, usual: int = COCO_DETECTIONS) -> int:
    """Twice the fullest picture's boxes, to leave room for misses; 0 if the usual cap will do."""
    most = max((len(record["objects"]) for record in dataset.records), default=0)
    return min(2 * most, MOST_DETECTIONS) if most > usual else 0


def choose_protocol(cfg: CfgNode, spec: DataSpec, dataset: Dataset) -> Protocol:
    own = (
        "openimages"
        if is_openimages(spec)
        else "lvis"
        if "verified" in dataset.records[0]
        else "coco"
    )
    name = spec.protocol or own
    if name != "coco" and not name.startswith(own):
        raise UserError(f"{spec.boxes} lacks what the protocol {name} needs. Use {own}.")
    is_own_data = follows_the_data(spec)
    if name == "coco":
        crowding = crowded_cap(dataset) if is_own_data else 0
        cap = max(cfg.TEST.DETECTIONS_PER_IMAGE, crowding)
        counted = max(cap, COCO_DETECTIONS) if is_own_data else COCO_DETECTIONS
        return Protocol("COCO AP", "coco", cap, per_image_and_class=counted, crowding=crowding)
    if name != "lvis_fixed":
        metric = "LVIS AP" if name == "lvis" else "Open Images AP50"
        usual = LVIS_DETECTIONS if name == "lvis" else OPENIMAGES_DETECTIONS
        crowding = crowded_cap(dataset, usual) if is_own_data else 0
        cap = max(usual, crowding)
        counted = max(crowding, COCO_DETECTIONS)
        return Protocol(metric, name, cap, None, cap, None, counted, crowding)
    per_class = cfg.TEST.DETECTIONS_PER_CLASS
    return Protocol(
        "LVIS Fixed AP", "lvis", LVIS_DETECTIONS, FIXED_AP_CLASSES_PER_PASS, None, per_class
    )


def best_of_each(detections: Detections, groups: np.ndarray, count: int) -> Detections:
    """In their own order. Of equal scores, the earlier is kept."""
    sizes = np.bincount(groups)
    if sizes.max(initial=0) <= count:
        return detections
    kept = np.zeros(len(groups), bool)
    for rows in np.split(np.argsort(groups, kind="stable"), sizes.cumsum()[:-1]):
        kept[rows[np.argsort(-detections.scores[rows], kind="stable")[:count]]] = True
    return detections[kept]
