"""All that the teacher and the caption losses know of a detector.

Shapes: B images, R regions, D text width.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass
class Regions:
    vectors: torch.Tensor  # (B, R, D) unit vectors, zero in the padding
    boxes: torch.Tensor  # (B, R, 4) xyxy, as fractions of the image's sides
    mask: torch.Tensor  # (B, R), False in the padding
    whole_image: torch.Tensor  # (B, D)

    def __getitem__(self, images: torch.Tensor) -> "Regions":
        return Regions(*(tensor[images] for tensor in vars(self).values()))

    @classmethod
    def join(cls, parts: Sequence["Regions"]) -> "Regions":
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))
