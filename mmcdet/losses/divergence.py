"""What shapes the teacher's attention: MMC-Det Eq. 12 and 15.

Shapes: I images, each with its own caption; C concepts; R regions.
Masks are True where there is something, and False in the padding.
"""

import torch


def prefilter(
    similarity: torch.Tensor, concept_mask: torch.Tensor, region_mask: torch.Tensor, count: int
) -> torch.Tensor:
    """Eq. 12: (I, C, R), True at each concept's `count` most similar regions.

    similarity (I, C, R), concept_mask (I, C), region_mask (I, R)
    """
    exists = concept_mask[:, :, None] & region_mask[:, None, :]
    order = similarity.masked_fill(~exists, -torch.inf).argsort(dim=2, descending=True, stable=True)
    return torch.zeros_like(exists).scatter(2, order[..., :count], True) & exists


def divergence_loss(
    attention: torch.Tensor, preserved: torch.Tensor, concept_mask: torch.Tensor, threshold: float
) -> torch.Tensor:
    """Eq. 15, per image: (I,). Zero for a caption with under two concepts.

    attention (I, C, R) sums to one over regions; preserved (I, C, R) comes from `prefilter`.
    """
    attention = attention * concept_mask[..., None]
    count = concept_mask.sum(dim=1)
    # The sum over j of (A_i - A_j), without forming the pairs.
    lead = count[:, None, None] * attention - attention.sum(dim=1, keepdim=True)
    margin = (lead * preserved).sum(dim=(1, 2)) / count.clamp(min=1)
    return (threshold - margin).relu() * (count > 1)
