"""The worst misses and false finds, each drawn beside the true boxes. Boxes are xywh."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mmcdet.data.files.images import UnreadableImage
from mmcdet.data.records import Dataset
from mmcdet.data.samples import read_record_image
from mmcdet.evaluation.crowding import overlaps
from mmcdet.evaluation.detections import Detections
from mmcdet.evaluation.report.matching import MATCH_IOU, Matching
from mmcdet.evaluation.report.pictures import Gallery, Picture, embedded
from mmcdet.modeling.illustration import Illustration, Mark, Panel

PICTURES_SHOWN, PICTURES_TRIED = 6, 18
MOST_MARKS, MOST_LABELS = 12, 4
NEAR_IOU = 0.1
VIEW_IN_BOXES, SMALLEST_VIEW = 5, 240  # a small box is shown with its surroundings alone
RIGHT_COLOUR, MISSED_COLOUR, FALSE_COLOUR = 2, 1, 6


@dataclass
class Mistakes:
    dataset: Dataset
    matching: Matching
    threshold: float
    weakest: list[str]  # classes whose misses come first

    def galleries(self) -> list[Gallery]:
        found, truth = self.matching.found, self.matching.truth
        is_shown = found.scores >= self.threshold
        missed, false = (
            truth[truth.scores < self.threshold],
            found[is_shown & ~self.matching.is_right],
        )
        is_weak = np.isin(self.dataset.class_names, self.weakest)[missed.classes]
        missed = missed[np.lexsort([-missed.boxes[:, 2:].prod(axis=1), ~is_weak])]
        at = f"At a score of {self.threshold:.2f} or more,"
        return [
            self._gallery(
                "Worst misses",
                f"{at} the model misses {len(missed):,} of {len(truth):,} true boxes.",
                "the largest, starting with the weakest classes",
                missed,
                self._why_missed,
            ),
            self._gallery(
                "Worst false finds",
                f"{at} {len(false):,} of the model's {is_shown.sum():,} finds are false.",
                "the most confident",
                false,
                self._why_false,
            ),
        ]

    def _gallery(
        self,
        title: str,
        legend: str,
        worst: str,
        mistakes: Detections,
        explain: Callable[[Detections], str],
    ) -> Gallery:
        pictures: list[Picture] = []
        fault: UnreadableImage | None = None
        for mistake in _varied(mistakes):
            try:
                picture = read_record_image(self.dataset, self.dataset.records[mistake.images[0]])
            except UnreadableImage as error:  # a predictions file can be scored without pictures
                fault = fault or error
                continue
            pictures.append(self._draw(picture, mistake, explain(mistake)))
            if len(pictures) == PICTURES_SHOWN:
                break
        if pictures:
            legend += (
                f" These are {worst}. Green boxes are matched, "
                "orange ones are missed and red ones are false. The mistake itself is bold."
            )
        elif fault:
            legend += f" The pictures are left out, because {fault}"
        return Gallery(title, legend, pictures)

    def _why_missed(self, miss: Detections) -> str:
        shown = self.matching.found[self.matching.found.scores >= self.threshold]
        own, other, other_name = self._best_overlaps(shown, miss)
        if other >= MATCH_IOU > own:
            cause = f"it was taken for {other_name}"
        elif miss.scores[0] > -np.inf:
            cause = f"its box scores only {miss.scores[0]:.3f}"
        elif own >= NEAR_IOU:
            cause = "the nearest find fits badly, or counts for another object"
        else:
            cause = "no find fits it"
        return f"Missed {self._name(miss)}: {cause}."

    def _why_false(self, find: Detections) -> str:
        own, other, other_name = self._best_overlaps(self.matching.truth, find)
        if own >= MATCH_IOU:
            cause = "the object was already found"
        elif other >= MATCH_IOU:
            cause = f"the object is labelled {other_name}"
        elif own >= NEAR_IOU:
            cause = f"the box fits badly (IoU {own:.2f})"
        else:
            cause = "no true box fits it; check whether a label is missing"
        return f"False {self._name(find)} at {find.scores[0]:.2f}: {cause}."

    def _best_overlaps(self, boxes: Detections, target: Detections) -> tuple[float, float, str]:
        """The target's best IoU with a box of its class, and with one of another, and that name."""
        boxes = boxes[boxes.images == target.images[0]]
        overlap, is_own = overlaps(boxes.boxes, target.boxes), boxes.classes == target.classes
        own, other = overlap * is_own, overlap * ~is_own
        name = self._name(boxes[other == other.max()]) if len(boxes) else ""
        return own.max(initial=0), other.max(initial=0), name

    def _name(self, box: Detections) -> str:
        return self.dataset.categories[box.classes[0]]["name"]

    def _draw(self, picture: Image.Image, mistake: Detections, explanation: str) -> Picture:
        view, image = _view(mistake.boxes[0], picture.size), mistake.images[0]
        found, truth, names = self.matching.found, self.matching.truth, self.dataset.class_names
        is_shown = (found.images == image) & (found.scores >= self.threshold)
        found, truth = found[is_shown], truth[truth.images == image]
        true_marks = _marks(
            truth,
            [names[label] for label in truth.classes],
            np.where(truth.scores >= self.threshold, RIGHT_COLOUR, MISSED_COLOUR),
            mistake,
            view,
        )
        found_marks = _marks(
            found,
            [f"{names[k]} {s:.2f}" for k, s in zip(found.classes, found.scores, strict=True)],
            np.where(self.matching.is_right[is_shown], RIGHT_COLOUR, FALSE_COLOUR),
            mistake,
            view,
        )
        detail = " (detail)" * (view != (0, 0, *picture.size))
        panels = [
            Panel(f"True boxes in {self.dataset.records[image]['file']}{detail}", true_marks),
            Panel("Found", found_marks),
        ]
        return embedded(picture.crop(view), Illustration(explanation, [], panels))


def _varied(mistakes: Detections) -> Iterator[Detections]:
    """One at a time and one of each picture, with every class's worst before any second worst."""
    mistakes = mistakes[np.sort(np.unique(mistakes.images, return_index=True)[1])]
    is_repeat = np.ones(len(mistakes), bool)
    is_repeat[np.unique(mistakes.classes, return_index=True)[1]] = False
    for row in np.argsort(is_repeat, kind="stable")[:PICTURES_TRIED]:
        yield mistakes[row : row + 1]


def _view(box: np.ndarray, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """xyxy: the part of the picture that is shown."""
    sides = np.minimum(max(VIEW_IN_BOXES * float(box[2:].max()), SMALLEST_VIEW), size).astype(int)
    left, top = (box[:2] + (box[2:] - sides) / 2).clip(0, size - sides).astype(int).tolist()
    return left, top, left + int(sides[0]), top + int(sides[1])


def _marks(
    boxes: Detections,
    labels: list[str],
    colours: np.ndarray,
    mistake: Detections,
    view: tuple[int, int, int, int],
) -> list[Mark]:
    """Those nearest to the mistake come first, since a crowded picture cannot show them all."""
    corners = np.hstack([boxes.boxes[:, :2], boxes.boxes[:, :2] + boxes.boxes[:, 2:]])
    corners = ((corners - view[:2] * 2) / np.tile(np.subtract(view[2:], view[:2]), 2)).clip(0, 1)
    distance = abs(boxes.boxes - mistake.boxes).sum(axis=1)
    is_mistake = (distance == 0) & (boxes.scores == mistake.scores)
    order = np.lexsort([distance, ~is_mistake])
    order = order[(corners[order, 2:] > corners[order, :2]).all(axis=1)]
    return [
        Mark(
            corners[row].tolist(),
            labels[row] if rank < MOST_LABELS else "",
            int(colours[row]),
            "bold" if is_mistake[row] else "thin",
        )
        for rank, row in enumerate(order[:MOST_MARKS])
    ]
