"""AlignDet: what trains `TextATSS`, and its pictures for the report."""

import functools

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode

from aligndet.atss import TextATSS
from aligndet.concepts import ClassSampler, caption_concepts
from aligndet.head import Cells
from aligndet.objectives import DetectionObjective, GroundingObjective, PairObjective, Questions
from aligndet.proposals import ProposalSelector
from mmcdet.data.canvas import Canvas
from mmcdet.data.samples import Sample
from mmcdet.losses.attentive import attentive_mask
from mmcdet.methods.base import METHOD_REGISTRY, Method
from mmcdet.modeling.detector import OpenVocabularyDetector
from mmcdet.modeling.illustration import Illustration, Mark, Panel, Tag
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.encoders import TextEncoder
from mmcdet.text.names import normalize_name
from mmcdet.utils.errors import UserError

CONCEPT_KINDS = ("caption", "phrases", "nouns")
HEAT_MAPS_SHOWN = 4


@METHOD_REGISTRY.register()
class AlignDet(Method):
    detector: TextATSS
    illustration_legend = (
        "Each phrase's best region; the proposals that attentive masking keeps for this caption "
        "(green) and masks (red); and each phrase's score over the picture, scaled to its peak."
    )

    def __init__(
        self,
        cfg: CfgNode,
        detector: OpenVocabularyDetector,
        text_encoder: TextEncoder,
        concepts: ConceptVocabulary,
    ) -> None:
        settings = cfg.ALIGNDET
        kinds, proposals = settings.CAPTIONS.CONCEPTS, settings.PROPOSALS
        if not isinstance(detector, TextATSS):
            raise UserError("AlignDet needs MODEL.META_ARCHITECTURE TextATSS.")
        if not kinds or not set(kinds) <= set(CONCEPT_KINDS):
            raise UserError(
                f"ALIGNDET.CAPTIONS.CONCEPTS takes some of: {', '.join(CONCEPT_KINDS)}."
            )
        if not 0 < settings.KEEP_SHARE <= 1:
            raise UserError("ALIGNDET.KEEP_SHARE must be above 0, and at most 1.")
        super().__init__(detector, text_encoder, concepts)
        selector = self.extras[f"{proposals.SCORE}_score"] = ProposalSelector(
            proposals.SCORE,
            detector.head.geometry.in_channels,
            text_encoder.width,
            proposals.BIAS,
            proposals.COUNT,
            proposals.NMS_THRESH,
        )
        sampler = ClassSampler(
            detector.class_names, settings.DETECTION.NUM_CONCEPTS, settings.DETECTION.NEAREST_SHARE
        )
        self.pairs = PairObjective(
            detector=detector,
            selector=selector,
            concepts_of=functools.partial(
                caption_concepts,
                kinds=kinds,
                vocabulary=concepts,
                limit=settings.CAPTIONS.MAX_CONCEPTS,
            ),
            weight=settings.WEIGHTS.CONTRASTIVE,
            matching=settings.MATCHING,
            keep_share=settings.KEEP_SHARE,
            association_temperature=settings.ASSOCIATION_TEMPERATURE,
            contrast_temperature=settings.CONTRAST_TEMPERATURE,
        )
        self.objectives = {
            "boxes": DetectionObjective(detector, sampler, selector, settings.WEIGHTS.PROPOSAL),
            "grounding": GroundingObjective(detector, settings.GROUNDING.NUM_CONCEPTS),
            "captions": self.pairs,
        }

    @torch.no_grad()
    def illustrate(self, sample: Sample) -> Illustration | None:
        """The paper's Fig. 1 and Fig. 3."""
        names = self.pairs.concepts_of(sample.text)
        shown = [i for i, name in enumerate(names) if name != normalize_name(sample.text.caption)]
        if not shown:
            return None
        questions = Questions.embed([names], self.text_encoder.encode_names)
        images = self.detector.images(Canvas.of([sample]))
        cells = self.detector.cells(images)
        proposals = self.pairs.selector(self.detector, cells, images.limits, questions.vectors)
        regions, concepts = self.pairs.operands(proposals, questions)
        similarity = concepts @ regions.mT  # (1, concepts, regions)
        kept = attentive_mask(
            similarity[None], questions.mask, proposals.mask, self.pairs.keep_share
        )
        best = similarity.masked_fill(~kept, -torch.inf)[0].argmax(dim=1)

        height, width = images.image_sizes[0]
        boxes = (proposals.boxes[0].cpu() / torch.tensor([width, height] * 2)).tolist()
        masking = [
            Mark(box, colour=2, style="thin") if is_kept else Mark(box, colour=6, style="dashed")
            for box, is_kept, exists in zip(boxes, kept[0, 0], proposals.mask[0], strict=True)
            if exists
        ]
        heat = self._heat(cells, questions.vectors, images.tensor.shape[2:])[:, :height, :width]
        panels = [
            Panel("Best regions", [Mark(boxes[best[i]], names[i], n) for n, i in enumerate(shown)]),
            Panel("Kept and masked regions", masking),
            *(
                Panel(names[i], heat=heat[i, ::4, ::4] / heat[i].max())
                for i in shown[:HEAT_MAPS_SHOWN]
            ),
        ]
        return Illustration(sample.text.caption, [Tag(names[i]) for i in shown], panels)

    def _heat(self, cells: Cells, vectors: torch.Tensor, size: torch.Size) -> torch.Tensor:
        """(concepts, H, W): the highest probability that any level gives each pixel."""
        levels = self.detector.alignment(cells.naming_features[0], vectors).sigmoid().T
        maps = []
        for level, map_size, stride in zip(
            levels.split(cells.level_sizes, dim=1),
            cells.map_sizes,
            self.detector.strides.values(),
            strict=True,
        ):
            grown = F.interpolate(level.view(1, -1, *map_size), None, stride, "bilinear")
            maps.append(grown[0, :, : size[0], : size[1]])
        return torch.stack(maps).amax(dim=0).clamp(min=1e-12)
