"""MMC-Det's losses on caption images: Eq. 20 and 21, less the detection loss.

Shapes: B captions of the step, W words, C concepts, V sampled concepts, D text width.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from mmcdet.data.canvas import Canvas
from mmcdet.losses.distillation import attention_scores, distillation_loss
from mmcdet.losses.divergence import divergence_loss
from mmcdet.losses.grounding import grounding_loss, image_loss, masked_mean, word_scores
from mmcdet.methods.base import Batch, Losses, Objective, Partial
from mmcdet.methods.captions import CaptionBatch, read_caption
from mmcdet.methods.mmc.masked_concepts import Answers
from mmcdet.modeling.classifier import full_precision
from mmcdet.modeling.regions import Regions
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.encoders import TextEncoder
from mmcdet.utils.errors import UserError


@dataclass
class CaptionContext:
    captions: CaptionBatch
    words: torch.Tensor  # (B, W, D) unit vectors that Eq. 3 averages over
    word_mask: torch.Tensor  # (B, W)
    image_vocabulary: torch.Tensor  # (V,) sorted concept ids that Eq. 8 chooses among


@dataclass(kw_only=True)
class CaptionObjective(Objective[CaptionContext]):
    find_regions: Callable[[Canvas], Regions]
    ask_teacher: Callable[[Regions, CaptionBatch], Answers] | None
    text_encoder: TextEncoder
    concepts: ConceptVocabulary
    weights: Mapping[str, float]  # by term; one that is absent is not computed
    added: Mapping[str, Callable[[Regions, CaptionBatch], torch.Tensor]] = field(
        default_factory=dict
    )
    scale: float
    caption_type: str
    ground_concepts: bool
    sigmoid_image_loss: bool
    max_image_concepts: int
    divergence_threshold: float
    noise_removal: bool
    printed_denominator: bool

    def prepare(self, batch: Batch) -> CaptionContext:
        captions = CaptionBatch.build(
            [read_caption(text, self.concepts, self.caption_type) for text in batch.texts],
            self.concepts,
            batch.embed_names(self.concepts.names),
        )
        words, word_mask = captions.concept_vectors, captions.concept_mask
        if "caption" in self.weights and not self.ground_concepts:
            tokens = self.text_encoder.encode_captions([c.text for c in captions.captions])
            words, word_mask = F.normalize(tokens.states, dim=-1), tokens.is_word
        sampled = captions.sampled_concepts(self.concepts, self.max_image_concepts, batch.seed)
        return CaptionContext(captions, words, word_mask, sampled)

    def encode(self, canvas: Canvas, context: CaptionContext) -> Partial:
        regions = self.find_regions(canvas)
        own = context.captions[canvas.positions]
        answers = self.ask_teacher(regions, own) if self.ask_teacher else None
        with full_precision(regions.vectors):
            partial = self._student_terms(regions, own, context)
            if answers is not None:
                self._add_teacher_terms(partial, answers, own.concept_mask)
        return partial

    def _student_terms(
        self, regions: Regions, own: CaptionBatch, context: CaptionContext
    ) -> Partial:
        def score(words: torch.Tensor) -> torch.Tensor:
            return word_scores(regions.vectors, regions.mask, words, self.scale)

        partial = Partial()
        if "distill" in self.weights:
            partial.rows["concept_scores"] = score(context.captions.concept_vectors)
        if "caption" in self.weights:
            scores = partial.rows.get("concept_scores") if self.ground_concepts else None
            scores = score(context.words) if scores is None else scores
            partial.rows["caption_scores"] = masked_mean(scores, context.word_mask)
        if "image" in self.weights:
            logits = self.scale * regions.whole_image @ own.vocabulary[context.image_vocabulary].T
            targets = torch.searchsorted(context.image_vocabulary, own.concept_ids)
            per_image = image_loss(logits, targets, own.concept_mask, self.sigmoid_image_loss)
            partial.sums["image"] = per_image.sum()
        for name, loss in self.added.items():
            if (per_image := loss(regions, own)).shape != regions.mask.shape[:1]:
                raise UserError(f"The caption loss {name} must give one value for each picture.")
            partial.sums[f"added_{name}"] = per_image.sum()
        return partial

    def _add_teacher_terms(self, partial: Partial, answers: Answers, exists: torch.Tensor) -> None:
        partial.sums["mlm"] = masked_mean(answers.cross_entropy, exists).sum()
        partial.sums["correct"] = answers.correct.sum().float()
        by_layer = [
            divergence_loss(attention, answers.preserved, exists, self.divergence_threshold).sum()
            for attention in answers.attention.unbind(dim=2)
        ]
        partial.sums["divergence"] = torch.stack(by_layer).mean()
        if "distill" in self.weights:
            attention = answers.attention.mean(dim=2)
            partial.rows["attended_scores"] = attention_scores(answers.similarity, attention)
            partial.rows["kept"] = (answers.correct if self.noise_removal else exists).float()

    def losses(self, totals: Mapping[str, torch.Tensor], context: CaptionContext) -> Losses:
        counts = context.captions.concept_mask.sum(dim=1)
        terms = {
            name: totals[name] / (counts >= least_concepts).sum().clamp(min=1)
            for name, least_concepts in (("image", 1), ("mlm", 1), ("divergence", 2))
            if name in self.weights
        }
        terms |= {name: totals[f"added_{name}"] / len(counts) for name in self.added}
        if "caption" in self.weights:
            terms["caption"] = grounding_loss(
                totals["caption_scores"], context.word_mask.any(dim=1)
            )
        if "distill" in self.weights:
            terms["distill"] = distillation_loss(
                totals["concept_scores"],
                totals["attended_scores"],
                totals["kept"] > 0,
                self.printed_denominator,
            )
        losses = Losses({f"loss_{name}": self.weights[name] * terms[name] for name in terms})
        if self.ask_teacher:
            losses.diagnostics["mlm_accuracy"] = totals["correct"] / counts.sum().clamp(min=1)
        return losses
