"""The federated loss's classes: where most go unlabelled, only a sample of them are negatives."""

import itertools
from collections.abc import Sequence

import torch


def draw_counted_classes(
    labels: Sequence[Sequence[int]],
    image_counts: torch.Tensor,
    count: int,
    group_size: int,
    seed: int,
) -> torch.Tensor:
    """(images, classes), 1 where a class enters an image's loss. `labels` has each image's.

    Detic draws once per GPU. Here each `group_size` images of the step do, however it is divided.
    """
    rng, rows = torch.Generator().manual_seed(seed), []
    for group in itertools.batched(labels, group_size):
        present = sorted({label for image in group for label in image})
        # The largest of weight / Exp(1) are a weighted draw without replacement.
        priority = image_counts.sqrt() / torch.empty(len(image_counts)).exponential_(generator=rng)
        priority[present] = torch.inf
        wanted = min(max(count - 1, len(present)), len(priority))  # the background takes one place
        rows += [torch.zeros_like(priority).scatter(0, priority.topk(wanted).indices, 1)] * len(
            group
        )
    return torch.stack(rows)
