"""From a model's detections to training labels. docs/self-training.md explains the rules."""

import math
from collections.abc import Collection, Mapping

import torch
from torchvision.ops import box_iou

from mmcdet.data.records import Annotation
from mmcdet.inference.detector import Prediction

DOUBT_SHARE = 0.5  # of the threshold: a box that scores more may well be an object
NAMED_SHARE = 0.1  # of the threshold: what the best box of a caption's concept needs
LEAST_CERTAINTY = 0.001
SAME_OBJECT_IOU, SAME_DOUBT_IOU = 0.7, 0.5


def choose_labels(
    found: Prediction,
    thresholds: Mapping[str, float],
    allowed: Collection[str],
    named: Collection[str] = (),
) -> list[Annotation]:
    """Only `allowed` classes are labelled. A caption vouches for one object of each `named` one.

    An object gets one name. Doubtful boxes are marked as crowds, in which nothing is a negative.
    Every box of an allowed class has a certainty.
    """
    boxes, scores = torch.from_numpy(found.boxes), found.scores.tolist()
    overlaps, missing = box_iou(boxes, boxes).numpy(), set(named)
    sure: list[int] = []
    for row, (name, score) in enumerate(zip(found.labels, scores, strict=True)):
        least = thresholds[name] * (NAMED_SHARE if name in missing else 1)
        if name in allowed and score >= least and not (overlaps[row, sure] > SAME_OBJECT_IOU).any():
            sure.append(row)
            missing.discard(name)
    kept = list(sure)
    for row, (name, score) in enumerate(zip(found.labels, scores, strict=True)):
        is_likely = score >= DOUBT_SHARE * thresholds[name]
        if is_likely and not (overlaps[row, kept] > SAME_DOUBT_IOU).any():
            kept.append(row)

    def annotation(row: int) -> Annotation:
        left, top, right, bottom = boxes[row].tolist()
        box = [round(value, 2) for value in (left, top, right - left, bottom - top)]
        area, score = round(math.prod(box[2:]), 2), float(f"{scores[row]:.4g}")
        name = found.labels[row]
        label = Annotation(name=name, bbox=box, area=area, crowd=row not in sure, score=score)
        if name in allowed:
            least = 0.5 if row in sure else LEAST_CERTAINTY
            label["certainty"] = round(max(_certainty(scores[row], thresholds[name]), least), 3)
        return label

    return list(map(annotation, kept))


def _certainty(score: float, threshold: float) -> float:
    """Its odds are the square of the score's odds over the threshold's."""
    right, wrong = (score * (1 - threshold)) ** 2, (threshold * (1 - score)) ** 2
    return right and right / (right + wrong)
