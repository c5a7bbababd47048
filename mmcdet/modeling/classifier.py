"""The text classifier.

Shapes: N boxes, K classes, D text width.
"""

import torch
import torch.nn.functional as F
from torch import nn


def full_precision(like: torch.Tensor) -> torch.autocast:
    """Turns autocast off: a 16-bit cosine times a scale of 50 is too coarse for a logit."""
    return torch.autocast(like.device.type, enabled=False)


def sigmoid_(logits: torch.Tensor) -> torch.Tensor:
    """ONNX Runtime's own is only good to 1e-7, which shows in a small probability's root."""
    return 1 / (1 + (-logits).exp()) if torch.jit.is_tracing() else logits.sigmoid_()


class TextClassifier(nn.Module):
    """logit = scale x cosine(projected region, text vector), with no bias: MMC-Det Eq. 1."""

    def __init__(self, in_width: int, text_width: int, scale: float) -> None:
        super().__init__()
        self.linear = nn.Linear(in_width, text_width)
        self.scale = scale

    def embed(self, features: torch.Tensor) -> torch.Tensor:
        """(N, D) unit vectors in the text space."""
        return F.normalize(self.linear(features).float(), dim=-1)

    def compare(self, regions: torch.Tensor, class_vectors: torch.Tensor) -> torch.Tensor:
        """(N, D), (K, D) -> logits (N, K)"""
        with full_precision(regions):
            return self.scale * regions @ class_vectors.T

    def forward(self, features: torch.Tensor, class_vectors: torch.Tensor) -> torch.Tensor:
        return self.compare(self.embed(features), class_vectors)
