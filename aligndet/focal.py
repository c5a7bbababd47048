"""The sigmoid focal loss, for targets that are nearly all zero.

Shapes: B images, A anchors, P of them that may be positive, K concepts.
"""

import torch
import torch.nn.functional as F

from mmcdet.modeling.ops.boxes import take


def focal_loss_sum(
    logits: torch.Tensor, rows: torch.Tensor, ones: torch.Tensor, alpha: float, gamma: float
) -> torch.Tensor:
    """Of logits (B, A, K). Targets are 1 where `ones` (B, P, K) says so for the anchors `rows`
    (B, P), each listed once. No dense target is ever made."""

    def as_negatives(logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid().pow(gamma) * F.softplus(logits)

    own = take(logits, rows)
    corrections = alpha * as_negatives(-own) - (1 - alpha) * as_negatives(own)
    return (1 - alpha) * as_negatives(logits).sum() + (corrections * ones).sum()
