"""The teacher's attention as the student's supervision: MMC-Det Eq. 17 to 19.

Shapes: I images, T texts (text i belongs to image i), C concepts, R regions.
"""

import torch

from mmcdet.losses.grounding import grounding_loss, masked_mean


def attention_scores(similarity: torch.Tensor, attention: torch.Tensor) -> torch.Tensor:
    """The inner sum of Eq. 17. (I, C, R), (I, C, R) -> (I, C). No gradient reaches the teacher."""
    return (attention.detach() * similarity).sum(dim=-1)


def distillation_loss(
    concept_scores: torch.Tensor,
    attended_scores: torch.Tensor,
    kept: torch.Tensor,
    as_printed: bool = False,
) -> torch.Tensor:
    """Eq. 18 and 19.

    concept_scores (I, T, C) comes from `word_scores` and attended_scores (T, C) from
    `attention_scores`. kept (T, C) is False for padding and for concepts removed as noise.
    As printed, the denominators keep the matching pair's similarity-weighted score.
    """
    scores = masked_mean(concept_scores, kept)
    positives = masked_mean(attended_scores, kept)
    if not as_printed:
        scores = scores.diagonal_scatter(positives)
    return grounding_loss(scores, kept.any(dim=1), positives)
