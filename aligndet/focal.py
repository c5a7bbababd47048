"""The sigmoid focal loss, for targets that are nearly all zero."""

import torch
import torch.nn.functional as F


def focal_loss_sum(
    logits: torch.Tensor, ones: tuple[torch.Tensor, ...], alpha: float, gamma: float
) -> torch.Tensor:
    """`ones` indexes the logits whose target is 1, each once. No dense target is ever made."""

    def as_negatives(logits: torch.Tensor) -> torch.Tensor:
        return (logits.sigmoid().pow(gamma) * F.softplus(logits)).sum()

    positive = logits[ones]
    negatives = as_negatives(logits) - as_negatives(positive)
    return alpha * as_negatives(-positive) + (1 - alpha) * negatives
