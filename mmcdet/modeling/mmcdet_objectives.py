"""MMC-Det's losses on box images (Eq. 2) and on caption images (the rest of Eq. 20 and 21).

Shapes: B captions of the step, W words, C concepts, V sampled concepts, D text width.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode

from mmcdet.data.canvas import Canvas
from mmcdet.devices import send
from mmcdet.losses.distillation import attention_scores, distillation_loss
from mmcdet.losses.divergence import divergence_loss
from mmcdet.losses.grounding import grounding_loss, image_loss, masked_mean, word_scores
from mmcdet.modeling.captions import CaptionBatch, read_caption
from mmcdet.modeling.detector import OpenVocabularyDetector
from mmcdet.modeling.federated import draw_counted_classes
from mmcdet.modeling.masked_concepts import Answers
from mmcdet.modeling.method import Batch, Losses, Objective, Partial
from mmcdet.modeling.predictor import full_precision
from mmcdet.modeling.regions import Regions
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.encoders import TextEncoder


@dataclass
class BoxContext:
    labels: list[list[int]]  # per image
    counted_classes: np.ndarray | None  # (images, classes)


@dataclass
class BoxObjective(Objective[BoxContext]):
    detector: OpenVocabularyDetector
    weight: float
    federated_classes: int  # 0: every class is a negative
    federated_group: int
    learned_vectors: torch.Tensor | None = None  # in place of the detector's own

    @classmethod
    def of(
        cls,
        cfg: CfgNode,
        detector: OpenVocabularyDetector,
        weight: float,
        learned_vectors: torch.Tensor | None = None,
    ) -> "BoxObjective":
        head = cfg.MODEL.ROI_BOX_HEAD
        classes = head.FED_LOSS_NUM_CLASSES * head.USE_FED_LOSS
        return cls(detector, weight, classes, head.FED_LOSS_GROUP, learned_vectors)

    def prepare(self, batch: Batch) -> BoxContext:
        names = self.detector.class_names
        label_of = {name: label for label, name in enumerate(names)}
        labels = [[label_of[name] for name in text.box_names] for text in batch.texts]
        counted = None
        if self.federated_classes:
            counts = np.array([batch.image_counts[name] for name in names])
            counted = draw_counted_classes(
                labels, counts, self.federated_classes, self.federated_group, batch.seed
            )
        return BoxContext(labels, counted)

    def encode(self, canvas: Canvas, context: BoxContext) -> Partial:
        detector, positions = self.detector, canvas.positions
        targets = detector.targets(canvas, [context.labels[position] for position in positions])
        if context.counted_classes is not None:
            targets.counted_classes = send(context.counted_classes[positions], detector.device)
        vectors = detector.class_vectors if self.learned_vectors is None else self.learned_vectors
        return Partial(detector.box_sums(detector.images(canvas), targets, vectors))

    def losses(self, totals: Mapping[str, torch.Tensor], context: BoxContext) -> Losses:
        terms = {
            name: self.weight * term for name, term in self.detector.box_losses(totals).items()
        }
        return Losses(terms, unshared=self.detector.unshared_losses)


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
