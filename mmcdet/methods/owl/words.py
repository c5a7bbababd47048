"""Teaching OWL words from captions, with no box.

Each concept gets a vector of its own, which learns to say whether a picture's caption names it. At
the end, only those of words that OWL could not already find replace the text's.

Shapes: B pictures of the step, R regions, V concepts, S sampled ones, D text width.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from mmcdet.data.canvas import Canvas
from mmcdet.losses.grounding import word_scores
from mmcdet.methods.base import Batch, Losses, Objective, Partial
from mmcdet.methods.captions import CaptionBatch, read_caption
from mmcdet.modeling.classifier import full_precision
from mmcdet.modeling.detectors.owl import Owl
from mmcdet.text.concepts import ConceptVocabulary

# Where captions have a word that OWL knows, it scores one to three logits above "object". A made-up
# word scores one or two below. One that the user has asked to teach must be known more clearly.
KNOWN_LEAD, ASKED_MARGIN = 0.0, 1.0


class Words(nn.Module):
    start: torch.Tensor  # (D,)
    leads: torch.Tensor  # (V,) summed over the mentions so far
    mentions: torch.Tensor  # (V,)
    is_asked: torch.Tensor  # (V,)

    def __init__(self, is_asked: Sequence[bool], any_object: torch.Tensor) -> None:
        super().__init__()
        count = len(is_asked)
        self.register_buffer("is_asked", torch.tensor(is_asked), False)
        self.offsets = nn.Parameter(any_object.new_zeros(count, any_object.shape[1]))
        self.register_buffer("start", F.normalize(any_object.mean(dim=0), dim=0))
        self.register_buffer("leads", torch.zeros(count))
        self.register_buffer("mentions", torch.zeros(count))

    @property
    def is_new(self) -> torch.Tensor:
        """(V,)"""
        return self.leads < (KNOWN_LEAD + ASKED_MARGIN * self.is_asked) * self.mentions

    def forward(self, concepts: torch.Tensor) -> torch.Tensor:
        return self.start + self.offsets[concepts]


@dataclass
class WordContext:
    concepts: torch.Tensor  # (S,)
    named: torch.Tensor  # (S, D) the text's vectors
    is_mentioned: torch.Tensor  # (B, S)


@dataclass
class WordObjective(Objective[WordContext]):
    detector: Owl
    words: Words
    vocabulary: ConceptVocabulary
    num_regions: int
    most_concepts: int

    def prepare(self, batch: Batch) -> WordContext:
        captions = CaptionBatch.build(
            [read_caption(text, self.vocabulary) for text in batch.texts],
            self.vocabulary,
            batch.embed_names(self.vocabulary.names),
        )
        concepts = captions.sampled_concepts(self.vocabulary, self.most_concepts, batch.seed)
        is_concept = captions.concept_ids[..., None] == concepts
        is_mentioned = (is_concept & captions.concept_mask[..., None]).any(dim=1)
        return WordContext(concepts, captions.vocabulary[concepts], is_mentioned.float())

    def encode(self, canvas: Canvas, context: WordContext) -> Partial:
        detector = self.detector
        patches = detector.patches(detector.images(canvas), with_boxes=False)
        regions = detector.objects(patches, self.num_regions)
        with full_precision(regions.vectors):
            # With one more axis, OWL's logit is the plain product that MMC-Det's Eq. 4 pools.
            scaled = torch.cat([regions.vectors, regions.shifts], dim=2) * regions.scales
            mask = torch.ones_like(scaled[..., 0], dtype=torch.bool)

            def pooled(vectors: torch.Tensor) -> torch.Tensor:
                return word_scores(scaled, mask, F.pad(vectors, (0, 1), value=1)[None], 1)[:, 0]

            leads = pooled(context.named) - pooled(self.words.start[None])
            logits = pooled(self.words(context.concepts))
        return Partial(rows={"logits": logits, "leads": leads.detach()})

    def losses(self, totals: Mapping[str, torch.Tensor], context: WordContext) -> Losses:
        logits, targets = totals["logits"], context.is_mentioned
        self.words.leads.index_add_(
            0, context.concepts, (totals["leads"].detach() * targets).sum(0)
        )
        self.words.mentions.index_add_(0, context.concepts, targets.sum(dim=0))
        loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        return Losses({"loss_words": loss / len(logits)})
