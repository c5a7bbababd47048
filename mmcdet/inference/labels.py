"""From a model's detections to training labels. docs/self-training.md explains the rules."""

import math
from collections.abc import Collection, Mapping

import torch
from torchvision.ops import box_iou

from mmcdet.data.records import Annotation
from mmcdet.inference.detector import Prediction

DOUBT_SHARE = 0.5  # of the threshold: a box that scores more may well be an object
NAMED_SHARE = 0.1  # of the threshold: what the best box of a caption's concept needs
ODDS_POWER = 2.5  # a box is right with odds of about (score / threshold) to this power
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
            certainty = 1 / (1 + (thresholds[name] / scores[row]) ** ODDS_POWER)
            label["certainty"] = round(max(certainty, 0.5 * (row in sure)), 3)
        return label

    return list(map(annotation, kept))
