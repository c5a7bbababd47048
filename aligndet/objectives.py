"""AlignDet's losses on detection data, grounding data and image-text pairs.

Shapes: B samples and K distinct concepts of the step, S concepts of a sample, D text width.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from aligndet.atss import TextATSS
from aligndet.concepts import ClassSampler, distinct, grounding_concepts
from aligndet.proposals import Proposals, ProposalSelector
from mmcdet.data.samples import Sample, SampleText
from mmcdet.losses.attentive import pair_scores, text_to_image_loss
from mmcdet.modeling.detector import added
from mmcdet.modeling.method import Batch, Losses, Objective, Partial
from mmcdet.modeling.padding import padded_ids
from mmcdet.modeling.predictor import full_precision


@dataclass
class Questions:
    """Each sample's concepts. A concept that several samples have is encoded once."""

    names: list[list[str]]  # per sample
    vectors: torch.Tensor  # (K, D)
    ids: torch.Tensor  # (B, S) rows of `vectors`
    mask: torch.Tensor  # (B, S), False in the padding

    @classmethod
    def build(
        cls, names: list[list[str]], pool: Sequence[str], vectors: torch.Tensor
    ) -> "Questions":
        row_of = {name: row for row, name in enumerate(pool)}
        rows = [[row_of[name] for name in own] for own in names]
        return cls(names, vectors, *padded_ids(rows, vectors.device))

    @classmethod
    def embed(
        cls, names: list[list[str]], embed_names: Callable[[Sequence[str]], torch.Tensor]
    ) -> "Questions":
        pool = distinct([name for own in names for name in own]) or ["object"]  # padding's row
        return cls.build(names, pool, embed_names(pool))


@dataclass
class _BoxedObjective(Objective[Questions]):
    detector: TextATSS

    def _sums(
        self, samples: Sequence[Sample], questions: Questions, selector: ProposalSelector | None
    ) -> Partial:
        """With a selector, the boxes are trusted, and also teach where objects lie."""
        detector, parts = self.detector, []
        labels = [
            torch.tensor([questions.names[s.position].index(n) for n in s.text.box_names]).long()
            for s in samples
        ]
        targets = detector.targets(samples, labels)
        for indices, images in detector.batches(samples):
            rows = [samples[index].position for index in indices]
            cells = detector.cells(images)
            positives = detector.match(cells, [targets[index] for index in indices])
            vectors = F.embedding(questions.ids[rows], questions.vectors)
            sums = detector.alignment_sums(cells, positives, vectors, questions.mask[rows])
            if selector is not None:
                sums |= detector.localisation_sums(cells, positives)
                if selector.is_learned:
                    sums["proposal"] = selector.loss_sum(
                        detector, cells, positives, questions.vectors
                    )
            parts.append(sums)
        return Partial(sums=added(parts))


@dataclass
class DetectionObjective(_BoxedObjective):
    sampler: ClassSampler
    selector: ProposalSelector
    proposal_weight: float

    def prepare(self, batch: Batch) -> Questions:
        classes = list(self.sampler.label_of)
        vectors = batch.embed_names(classes)
        cosines = (vectors @ vectors.T).detach().cpu()
        names = [[classes[label] for label in self.sampler(text, cosines)] for text in batch.texts]
        return Questions.build(names, classes, vectors)

    def encode(self, samples: Sequence[Sample], context: Questions) -> Partial:
        return self._sums(samples, context, self.selector)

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

    def encode(self, samples: Sequence[Sample], context: Questions) -> Partial:
        return self._sums(samples, context, None)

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

    def encode(self, samples: Sequence[Sample], context: Questions) -> Partial:
        if not self.weight:  # the step stays in the schedule, so that runs with any weight compare
            return Partial(sums={"nothing": torch.zeros((), device=self.detector.device)})
        order, parts = [], []
        for indices, images in self.detector.batches(samples):
            cells = self.detector.cells(images)
            parts.append(self.selector(self.detector, cells, images.image_sizes, context.vectors))
            order += indices
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        by_sample = torch.tensor(order).argsort()
        proposals = Proposals(*(torch.cat(column)[by_sample] for column in columns))
        return Partial(rows={"scores": self.scores(proposals, context)})

    def operands(self, proposals: Proposals, questions: Questions) -> tuple[torch.Tensor, ...]:
        """Regions and concepts whose dot product is w. One more channel adds the offsets."""
        projected = F.pad(self.detector.alignment.project(questions.vectors), (0, 1), value=1.0)
        regions = torch.cat([proposals.features, proposals.offsets[..., None]], dim=2)
        return regions, F.embedding(questions.ids, projected)

    def scores(self, proposals: Proposals, questions: Questions) -> torch.Tensor:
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
