"""The federated loss's classes: where most go unlabelled, only a sample of them are negatives."""

import itertools
from collections.abc import Sequence

import numpy as np


def draw_counted_classes(
    labels: Sequence[Sequence[int]],
    image_counts: np.ndarray,
    count: int,
    group_size: int,
    seed: int,
) -> np.ndarray:
    """(images, classes), 1 where a class enters an image's loss. `labels` has each image's.

    Detic draws once per GPU. Here each `group_size` images of the step do, however it is divided.
    """
    rng, rows = np.random.default_rng(seed), []
    for group in itertools.batched(labels, group_size):
        present = sorted({label for image in group for label in image})
        # The largest of weight / Exp(1) are a weighted draw without replacement.
        priority = np.sqrt(image_counts) / rng.exponential(size=len(image_counts))
        priority[present] = np.inf
        wanted = max(count - 1, len(present))  # the background takes one place
        rows += [(-priority).argsort().argsort() < wanted] * len(group)
    return np.array(rows, np.float32)
