"""Asking the teacher about every concept of some captions: MMC-Det Eq. 11 to 14.

Shapes: I images, each with its own caption; C concepts; R regions.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from mmcdet.losses.divergence import prefilter
from mmcdet.methods.captions import CaptionBatch
from mmcdet.methods.mmc.teacher import FusionTeacher
from mmcdet.modeling.classifier import full_precision
from mmcdet.modeling.regions import Regions
from mmcdet.text.encoders import TextEncoder


@dataclass
class Answers:
    """Apart from `similarity`, all is zero where a caption has no concept."""

    similarity: torch.Tensor  # (I, C, R) the student's logits
    preserved: torch.Tensor  # (I, C, R) Eq. 12
    attention: torch.Tensor  # (I, C, attention layers, R)
    cross_entropy: torch.Tensor  # (I, C)
    predicted: torch.Tensor  # (I, C) indices into the vocabulary
    correct: torch.Tensor  # (I, C)


def ask_teacher(
    teacher: FusionTeacher,
    encoder: TextEncoder,
    regions: Regions,
    captions: CaptionBatch,
    regions_per_concept: int,
) -> Answers:
    exists = captions.concept_mask
    with full_precision(exists):
        similarity = teacher.classifier.scale * captions.concept_vectors @ regions.vectors.mT
    preserved = prefilter(similarity, exists, regions.mask, regions_per_concept)
    cross_entropy = similarity.new_zeros(exists.shape)
    attention = similarity.new_zeros(
        *exists.shape, len(teacher.attention_layers), preserved.shape[2]
    )
    predicted = torch.zeros_like(captions.concept_ids)
    if most_concepts := max(len(caption.concepts) for caption in captions.captions):
        places = captions.places
        logits, attention[places] = teacher(
            *captions.masked_copies(encoder),
            places[0],
            regions,
            preserved.any(dim=1),
            most_concepts * regions_per_concept,
            captions.vocabulary,
        )
        targets = captions.concept_ids[places]
        cross_entropy[places] = F.cross_entropy(logits, targets, reduction="none")
        predicted[places] = logits.argmax(dim=1)
    correct = (predicted == captions.concept_ids) & exists
    return Answers(similarity, preserved, attention, cross_entropy, predicted, correct)
