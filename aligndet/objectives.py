"""AlignDet's losses on detection data, grounding data and image-text pairs.

Shapes: B samples and K distinct concepts of the step, S concepts of a sample, D text width.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from aligndet.atss import TextATSS
from aligndet.concepts import ClassSampler, distinct, grounding_concepts
from aligndet.proposals import AnchorRegions, ProposalSelector
from mmcdet.data.canvas import Canvas
from mmcdet.data.samples import SampleText
from mmcdet.losses.attentive import pair_scores, text_to_image_loss
from mmcdet.methods.base import Batch, Losses, Objective, Partial
from mmcdet.modeling.classifier import full_precision
from mmcdet.modeling.ops.padding import padded_ids
from mmcdet.utils.devices import send


@dataclass
class Questions:
    """Each sample's concepts. A concept that several samples have is encoded once."""

    names: list[list[str]]  # each sample's first concepts, with all that name a box of it
    vectors: torch.Tensor  # (K, D)
    ids: torch.Tensor  # (B, S) rows of `vectors`
    mask: torch.Tensor  # (B, S), False in the padding

    @classmethod
    def embed(
        cls, names: list[list[str]], embed_names: Callable[[Sequence[str]], torch.Tensor]
    ) -> "Questions":
        pool = distinct([name for own in names for name in own]) or ["object"]  # padding's row
        row_of, vectors = {name: row for row, name in enumerate(pool)}, embed_names(pool)
        rows = [[row_of[name] for name in own] for own in names]
        return cls(names, vectors, *padded_ids(rows, vectors.device))


@dataclass
class _BoxedObjective(Objective[Questions]):
    detector: TextATSS

    def _sums(
        self, canvas: Canvas, questions: Questions, selector: ProposalSelector | None
    ) -> Partial:
        """With a selector, the boxes are trusted, and also teach where objects lie."""
        detector, rows = self.detector, send(canvas.positions, self.detector.device)
        labels = [list(map(questions.names[s.position].index, s.text.box_names)) for s in canvas]
        targets = detector.targets(canvas, labels)
        cells = detector.cells(detector.images(canvas))
        positives = detector.match(cells, targets.boxes, targets.doubtful)
        vectors = F.embedding(questions.ids[rows], questions.vectors)
        sums = detector.alignment_sums(cells, positives, targets, vectors, questions.mask[rows])
        if selector is not None:
            sums |= detector.localisation_sums(cells, positives)
            if selector.is_learned:
                sums["proposal"] = selector.loss_sum(detector, cells, positives, questions.vectors)
        return Partial(sums)


@dataclass
class DetectionObjective(_BoxedObjective):
    sampler: ClassSampler
    selector: ProposalSelector
    proposal_weight: float

    def prepare(self, batch: Batch) -> Questions:
        names = list(self.sampler.label_of)
        vectors = batch.embed_names(names)
        present = [distinct(text.box_names) for text in batch.texts]
        return Questions(
            present, vectors, *self.sampler(batch.texts, vectors, batch.looked_for(names))
        )

    def encode(self, canvas: Canvas, context: Questions) -> Partial:
        return self._sums(canvas, context, self.selector)

    def losses(self, totals: Mapping[str, torch.Tensor], context: Questions) -> Losses:
        terms = self.detector.box_losses(totals)
        if "proposal" in totals:
            mean = totals["proposal"] / totals["positives"].clamp(min=1)
            terms["loss_proposal"] = self.proposal_weight * mean
        return Losses(terms)


@dataclass
class GroundingObjective(_BoxedObjective):
    num_concepts: int

    def prepare(self, batch: Batch) -> Questions:
        phrases = [name for text in batch.texts for name in text.box_names]
        dictionary = distinct(phrases + self.detector.class_names)
        names = [grounding_concepts(text, dictionary, self.num_concepts) for text in batch.texts]
        return Questions.embed(names, batch.embed_names)

    def encode(self, canvas: Canvas, context: Questions) -> Partial:
        return self._sums(canvas, context, None)

    def losses(self, totals: Mapping[str, torch.Tensor], context: Questions) -> Losses:
        return Losses({"loss_grounding": totals["align"] / totals["positives"].clamp(min=1)})


@dataclass(kw_only=True)
class PairObjective(Objective[Questions]):
    detector: TextATSS
    selector: ProposalSelector
    concepts_of: Callable[[SampleText], list[str]]
    weight: float
    matching: str
    keep_share: float
    association_temperature: float
    contrast_temperature: float

    def prepare(self, batch: Batch) -> Questions:
        names = [self.concepts_of(text) if self.weight else [] for text in batch.texts]
        return Questions.embed(names, batch.embed_names)

    def encode(self, canvas: Canvas, context: Questions) -> Partial:
        if not self.weight:  # the step stays in the schedule, so that runs with any weight compare
            return Partial(sums={"nothing": torch.zeros((), device=self.detector.device)})
        images = self.detector.images(canvas)
        cells = self.detector.cells(images)
        proposals = self.selector(self.detector, cells, images.limits, context.vectors)
        return Partial(rows={"scores": self.scores(proposals, context)})

    def operands(self, proposals: AnchorRegions, questions: Questions) -> tuple[torch.Tensor, ...]:
        """Regions and concepts whose dot product is w. One more channel adds the offsets."""
        projected = F.pad(self.detector.alignment.project(questions.vectors), (0, 1), value=1.0)
        regions = torch.cat([proposals.features, proposals.offsets[..., None]], dim=2)
        return regions, F.embedding(questions.ids, projected)

    def scores(self, proposals: AnchorRegions, questions: Questions) -> torch.Tensor:
        """(images, B)"""
        (regions, concepts), mask = self.operands(proposals, questions), proposals.mask
        if self.matching == "bbox":
            areas = (proposals.boxes[..., 2:] - proposals.boxes[..., :2]).prod(dim=2)
            largest = areas.masked_fill(~mask, -1).argmax(dim=1, keepdim=True)
            regions, mask = regions.take_along_dim(largest[..., None], dim=1), mask[:, :1]
        temperature = self.association_temperature if self.matching == "one_to_many" else None
        with full_precision(regions):
            return pair_scores(
                regions, mask, concepts, questions.mask, self.keep_share, temperature
            )

    def losses(self, totals: Mapping[str, torch.Tensor], context: Questions) -> Losses:
        if not self.weight:
            return Losses({"loss_contrastive": totals["nothing"]})
        scores, has_concepts = totals["scores"], context.mask.any(dim=1)
        loss = text_to_image_loss(scores, has_concepts, self.contrast_temperature)
        found = (scores.diagonal() >= scores.amax(dim=0)) & has_concepts
        accuracy = found.sum() / has_concepts.sum().clamp(min=1)
        return Losses({"loss_contrastive": self.weight * loss}, {"retrieval_accuracy": accuracy})
