"""Choosing among boxes: seeded sampling for training, and NMS. Boxes are xyxy pixels."""

from dataclasses import dataclass

import torch
from detectron2.structures import Boxes, Instances
from torchvision.ops import batched_nms, nms


@dataclass
class Proposals:
    boxes: torch.Tensor  # (N, 4), best first
    objectness: torch.Tensor  # (N,) in 0..1


def sample_positives_and_negatives(
    labels: torch.Tensor, count: int, positive_fraction: float, rng: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices of up to `count` of the labels (N,): 1 is positive, 0 negative, -1 ignored."""

    def draw(label: int, wanted: int) -> torch.Tensor:
        candidates = (labels == label).nonzero()[:, 0]
        chosen = torch.randperm(len(candidates), generator=rng)[:wanted]
        return candidates[chosen.to(labels.device)]

    positives = draw(1, int(count * positive_fraction))
    return positives, draw(0, count - len(positives))


def best_after_nms(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    threshold: float,
    count: int,
    classes: torch.Tensor | None = None,
) -> torch.Tensor:
    """Indices of the `count` best boxes that survive NMS, within each class if there are classes.

    A box is only ever suppressed by a better one, so NMS over the best few gives the start of the
    full answer. Only as many boxes as that takes are looked at.
    """
    order = scores.argsort(descending=True, stable=True)
    ranks = -torch.arange(len(order), device=scores.device, dtype=torch.float32)  # breaks ties
    length = 4 * count
    while True:
        best = order[:length]
        if classes is None:
            kept = nms(boxes[best], ranks[:length], threshold)
        else:
            kept = batched_nms(boxes[best], ranks[:length], classes[best], threshold)
        if len(kept) >= count or length >= len(order):
            return best[kept[:count]]
        length *= 3


def select_detections(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    classes: torch.Tensor,
    image_size: tuple[int, int],
    threshold: float,
    count: int,
) -> Instances:
    kept = best_after_nms(boxes, scores, threshold, count, classes)
    return Instances(
        image_size, pred_boxes=Boxes(boxes[kept]), scores=scores[kept], pred_classes=classes[kept]
    )


def clip_boxes(boxes: torch.Tensor, image_size: tuple[int, int]) -> torch.Tensor:
    height, width = image_size
    return boxes.clamp(min=0).minimum(boxes.new_tensor([width, height, width, height]))
