"""Attentive masking and the contrastive loss on it: AlignDet Eq. 1 to 3.

Shapes: I images, T texts (text i belongs to image i), S concepts of a text, R regions, D width.
Masks are True where there is something, and False in the padding.
"""

import math

import torch

from mmcdet.losses.grounding import masked_mean, masked_softmax, over_image_chunks


@torch.no_grad()
def attentive_mask(
    similarity: torch.Tensor, concept_mask: torch.Tensor, region_mask: torch.Tensor, keep: float
) -> torch.Tensor:
    """Eq. 1: (I, T, R), True at the share `keep` of an image's regions that best fit each text.

    similarity (I, T, S, R), concept_mask (T, S), region_mask (I, R). Every pair has its own mask:
    one made with the matching text alone would tell which text that is.
    """
    fit = similarity.masked_fill(~concept_mask[..., None], -torch.inf).amax(dim=2)
    fit.masked_fill_(~region_mask[:, None], -torch.inf)
    count = (keep * region_mask.sum(dim=1).double() - 1e-9).ceil().long().clamp(min=1)
    best = fit.topk(max(math.ceil(keep * fit.shape[2]), 1), dim=2).values
    lowest_kept = best.take_along_dim(count[:, None, None] - 1, dim=2)
    return (fit >= lowest_kept) & region_mask[:, None]


def pair_scores(
    regions: torch.Tensor,
    region_mask: torch.Tensor,
    concepts: torch.Tensor,
    concept_mask: torch.Tensor,
    keep: float,
    temperature: float | None,
) -> torch.Tensor:
    """Eq. 2 for every image and text: (I, T).

    w is the dot product of regions (I, R, D) and concepts (T, S, D). Without a `temperature`, each
    concept takes its best kept region alone.
    """

    def score(regions: torch.Tensor, region_mask: torch.Tensor) -> torch.Tensor:
        similarity = (concepts.flatten(0, 1) @ regions.mT).unflatten(1, concepts.shape[:2])
        kept = attentive_mask(similarity, concept_mask, region_mask, keep)[:, :, None]
        if temperature is None:
            best = similarity.detach().masked_fill(~kept, -torch.inf).argmax(dim=3, keepdim=True)
            return masked_mean(similarity.gather(3, best)[..., 0], concept_mask)
        weights = masked_softmax(similarity / temperature, kept)
        return masked_mean((weights * similarity).sum(dim=3), concept_mask)

    return over_image_chunks(score, regions, region_mask, concept_mask.numel())


def text_to_image_loss(
    scores: torch.Tensor, text_mask: torch.Tensor, temperature: float
) -> torch.Tensor:
    """Eq. 3: each text in text_mask (T,) picks its image from all of scores (I, T)."""
    logits = scores / temperature
    return masked_mean(logits.logsumexp(dim=0) - logits.diagonal(), text_mask)
