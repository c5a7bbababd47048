"""Region-word grounding and the losses on it: MMC-Det Eq. 3 to 8.

Shapes: I images, T texts, R regions, W words or concepts, V vocabulary, D width.
Masks are True where there is something, and False in the padding.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

CHUNK_ELEMENTS = 2**24  # of one (images, texts, words, regions) block


def masked_softmax(logits: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Over the last axis. A row with nothing in it gives zeros, with finite gradients."""
    return logits.masked_fill(~mask, torch.finfo(logits.dtype).min).softmax(dim=-1) * mask


def masked_mean(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Over the last axis. A row with nothing in it gives zero."""
    return (values * mask).sum(dim=-1) / mask.sum(dim=-1).clamp(min=1)


def over_image_chunks(
    score: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    regions: torch.Tensor,
    region_mask: torch.Tensor,
    num_words: int,
) -> torch.Tensor:
    """`score(regions, region_mask)`, a few images at a time and recomputed for the backward pass,
    so that the similarities of all regions to all `num_words` words never exist at once."""
    images_per_chunk = max(CHUNK_ELEMENTS // max(regions.shape[1] * num_words, 1), 1)
    if images_per_chunk >= len(regions):
        return score(regions, region_mask)
    chunks = zip(regions.split(images_per_chunk), region_mask.split(images_per_chunk), strict=True)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])


def word_scores(
    regions: torch.Tensor, region_mask: torch.Tensor, words: torch.Tensor, scale: float
) -> torch.Tensor:
    """Eq. 4 and the inner sum of Eq. 3: how well each image shows each word of each text.

    regions (I, R, D) and words (T, W, D) are unit vectors; region_mask (I, R) -> (I, T, W)
    """

    def score(regions: torch.Tensor, region_mask: torch.Tensor) -> torch.Tensor:
        similarity = scale * torch.einsum("ird,twd->itwr", regions, words)
        return (masked_softmax(similarity, region_mask[:, None, None]) * similarity).sum(dim=-1)

    return over_image_chunks(score, regions, region_mask, words.shape[0] * words.shape[1])


def grounding_loss(
    scores: torch.Tensor, text_mask: torch.Tensor, positives: torch.Tensor | None = None
) -> torch.Tensor:
    """Eq. 5 to 7: each image picks its text and each text its image, averaged over the pairs.

    scores (I, T) holds matching pairs on its diagonal. A text outside text_mask (T,) is neither a
    target nor a negative; its image remains a negative. `positives` (T,) replaces the numerators.
    """
    positives = scores.diagonal() if positives is None else positives
    over_texts = scores.masked_fill(~text_mask, torch.finfo(scores.dtype).min).logsumexp(dim=1)
    over_images = scores.logsumexp(dim=0)
    return masked_mean(
        torch.where(text_mask, over_texts + over_images - 2 * positives, 0), text_mask
    )


def image_loss(
    logits: torch.Tensor, concepts: torch.Tensor, concept_mask: torch.Tensor, use_sigmoid: bool
) -> torch.Tensor:
    """Eq. 8, per image. logits (I, V) of the whole-image box; concepts (I, W) index them -> (I,)

    Against a one-hot target, either cross-entropy is a term that all concepts share, less the
    target's logit.
    """
    shared = F.softplus(logits).sum(dim=1) if use_sigmoid else logits.logsumexp(dim=1)
    return masked_mean(shared[:, None] - logits.gather(1, concepts), concept_mask)
