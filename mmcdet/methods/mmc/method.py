"""MMC-Det: a two-stage student, taught by captions and by a fusion transformer's attention."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode

from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.canvas import Canvas
from mmcdet.data.samples import Sample, SampleText
from mmcdet.methods.base import METHOD_REGISTRY, Method, added_caption_losses
from mmcdet.methods.boxes import BoxObjective
from mmcdet.methods.captions import CaptionBatch, read_caption
from mmcdet.methods.mmc.masked_concepts import Answers, ask_teacher
from mmcdet.methods.mmc.objectives import CaptionObjective
from mmcdet.methods.mmc.scoring import score_teacher
from mmcdet.methods.mmc.teacher import FusionTeacher
from mmcdet.modeling.detector import OpenVocabularyDetector
from mmcdet.modeling.illustration import Illustration, Mark, Panel, Tag
from mmcdet.modeling.regions import Regions
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.encoders import TextEncoder
from mmcdet.text.name_vectors import NameVectors
from mmcdet.utils.errors import UserError

logger = logging.getLogger(__name__)

REGIONS_SHOWN = 3


@METHOD_REGISTRY.register()
class MMCDet(Method):
    needs_concepts = takes_caption_losses = True
    illustration_legend = (
        "Each concept's three best regions, the best in bold: by the student's similarity, and by "
        "the teacher's attention while that concept is masked. A concept that the teacher "
        "mispredicts is struck through, and distillation treats it as noise."
    )

    def __init__(
        self,
        cfg: CfgNode,
        detector: OpenVocabularyDetector,
        text_encoder: TextEncoder,
        concepts: ConceptVocabulary,
    ) -> None:
        if cfg.TEXT.TRAINABLE:
            raise UserError("MMCDet needs TEXT.TRAINABLE false.")
        super().__init__(detector, text_encoder, concepts)
        settings = cfg.MMCDET
        self.num_regions = settings.NUM_REGIONS
        self.regions_per_concept = settings.TEACHER.REGIONS_PER_CONCEPT
        self._embed = NameVectors.of(text_encoder)
        self.caption_type = settings.CAPTION_TYPE

        weights = {name.lower(): weight for name, weight in settings.WEIGHTS.items() if weight}
        self.objectives["boxes"] = BoxObjective.of(cfg, detector, weights.pop("detection", 0.0))
        if "captions" not in cfg.SOLVER.SOURCES:
            return
        if not settings.DISTILL.ENABLED:
            weights.pop("distill", None)
        added = added_caption_losses(cfg)
        if taken := added.keys() & {name.lower() for name in settings.WEIGHTS}:
            raise UserError(f"CAPTION_LOSSES: {min(taken)} is one of MMC-Det's own. Rename it.")
        weights |= {name: cfg.CAPTION_LOSSES[name] for name in added}
        if not weights:
            raise UserError("Every caption loss has weight 0. Take captions out of SOLVER.SOURCES.")
        if weights.keys() & {"mlm", "divergence", "distill"}:
            self.extras["teacher"] = FusionTeacher(cfg, text_encoder.width)
        self.objectives["captions"] = CaptionObjective(
            find_regions=self.find_regions,
            ask_teacher=self.ask_teacher if self.has_teacher else None,
            text_encoder=text_encoder,
            concepts=concepts,
            weights=weights,
            added=added,
            scale=cfg.MODEL.CLASSIFIER.SCALE,
            caption_type=self.caption_type,
            ground_concepts=settings.GROUNDING_ON == "concepts",
            sigmoid_image_loss=settings.IMAGE_LOSS.TYPE == "sigmoid",
            max_image_concepts=settings.IMAGE_LOSS.MAX_CONCEPTS,
            divergence_threshold=settings.TEACHER.DIVERGENCE_THRESHOLD,
            noise_removal=settings.DISTILL.NOISE_REMOVAL,
            printed_denominator=settings.DISTILL.DENOMINATOR == "printed",
        )

    @property
    def has_teacher(self) -> bool:
        return "teacher" in self.extras

    def start_without(self, extras: Collection[str]) -> None:
        captions = self.objectives.get("captions")
        if "teacher" not in extras or not isinstance(captions, CaptionObjective):
            return
        if "distill" in captions.weights:
            captions.weights = {k: w for k, w in captions.weights.items() if k != "distill"}
            if not captions.weights.keys() & {"mlm", "divergence"}:
                raise UserError("There is no teacher to distil. Start from a stage's last.pth.")
            logger.info(
                "The weights came with no teacher, so this stage trains one, as stage 1 does."
            )

    def score_captions(self, cfg: CfgNode, spec: DataSpec) -> dict[str, Any] | None:
        return score_teacher(self, cfg, spec) if self.has_teacher else None

    def find_regions(self, canvas: Canvas) -> Regions:
        return self.detector.regions(canvas, self.num_regions)

    def ask_teacher(self, regions: Regions, captions: CaptionBatch) -> Answers:
        teacher = self.extras["teacher"]
        assert isinstance(teacher, FusionTeacher)
        return ask_teacher(teacher, self.text_encoder, regions, captions, self.regions_per_concept)

    def read_captions(self, texts: Sequence[SampleText]) -> CaptionBatch:
        captions = [read_caption(text, self.concepts, self.caption_type) for text in texts]
        return CaptionBatch.build(captions, self.concepts, self._embed(self.concepts.names))

    @torch.no_grad()
    def illustrate(self, sample: Sample) -> Illustration | None:
        """The paper's Fig. 5."""
        if not self.has_teacher:
            return None
        regions = self.find_regions(Canvas.of([sample]))
        captions = self.read_captions([sample.text])
        (caption,) = captions.captions
        if not caption.concepts:
            return None
        answers = self.ask_teacher(regions, captions)
        guesses = [self.concepts.names[index] for index in answers.predicted[0].tolist()]
        tags = [
            Tag(name, "" if guess == name else guess)
            for name, guess in zip(caption.concepts, guesses, strict=True)
        ]

        def panel(title: str, scores: torch.Tensor, allowed: torch.Tensor) -> Panel:
            """scores (concepts, regions), allowed (regions,)"""
            best = scores[:, allowed].argsort(dim=1, descending=True)[:, :REGIONS_SHOWN]
            marks = [
                Mark(box, "", colour, "thin") if rank else Mark(box, tags[colour].text, colour)
                for colour, boxes in enumerate(regions.boxes[0, allowed][best].tolist())
                for rank, box in enumerate(boxes)
            ]
            return Panel(title, marks)

        seen = answers.preserved[0].any(dim=0)
        panels = [
            panel("Student's similarity", answers.similarity[0], regions.mask[0]),
            panel("Teacher's attention", answers.attention[0].mean(dim=1), seen),
        ]
        return Illustration(caption.text, tags, panels)
