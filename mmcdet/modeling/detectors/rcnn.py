"""The two-stage students, Faster R-CNN and CenterNet2: proposals, named with text vectors.

Shapes: B images, R regions, D text width. Boxes are xyxy pixels on the resized image.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY

from mmcdet.data.canvas import Canvas
from mmcdet.modeling.detector import Finder, Images, OpenVocabularyDetector, Targets, text_width_of
from mmcdet.modeling.detectors.region_finder import region_finders
from mmcdet.modeling.ops.boxes import has_area
from mmcdet.modeling.ops.selection import Proposals
from mmcdet.modeling.proposals.centernet import HeatmapProposals
from mmcdet.modeling.proposals.rpn import ProposalNetwork
from mmcdet.modeling.regions import Regions
from mmcdet.modeling.registries import build_backbone
from mmcdet.modeling.roi_heads.heads import TextROIHeads

PROPOSAL_GENERATORS = {"RPN": ProposalNetwork, "CenterNet": HeatmapProposals}


@META_ARCH_REGISTRY.register()
class TextRCNN(OpenVocabularyDetector):
    @configurable
    def __init__(
        self,
        *,
        proposal_generator: ProposalNetwork | HeatmapProposals,
        roi_heads: TextROIHeads,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.proposal_generator: Any = proposal_generator
        self.unshared_losses = proposal_generator.unshared_losses
        self.roi_heads = roi_heads
        self.reference_names = roi_heads.namer.reference_names if roi_heads.namer else ()

    @classmethod
    def from_config(cls, cfg: CfgNode, text_width: int = 0) -> dict[str, Any]:
        text_width = text_width or text_width_of(cfg)
        backbone = build_backbone(cfg)
        generator = PROPOSAL_GENERATORS[cfg.MODEL.PROPOSAL_GENERATOR.NAME]
        return {
            "backbone": backbone,
            "proposal_generator": generator(cfg, backbone.output_shape()),
            "roi_heads": TextROIHeads(cfg, backbone.output_shape(), text_width),
            **cls.shared_config(cfg),
        }

    def set_training_vocabulary(
        self, names: Sequence[str], embed: Callable[[Sequence[str]], torch.Tensor]
    ) -> None:
        super().set_training_vocabulary(names, embed)
        if self.roi_heads.namer:
            self.roi_heads.namer.set_references(self.class_vectors, embed(self.reference_names))

    def box_sums(
        self, images: Images, targets: Targets, class_vectors: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        features = self.features(images.tensor)
        outputs = self.proposal_generator(features)
        proposals = self.proposal_generator.propose(outputs, images.limits)
        sums = self.roi_heads.sums(features, proposals, targets, images.limits, class_vectors)
        return sums | self.proposal_generator.sums(
            outputs, targets.boxes, targets.seeds, targets.doubtful, targets.certainties
        )

    def box_losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self.roi_heads.losses(totals) | self.proposal_generator.losses(totals)

    def batch_finders(self, images: Images) -> list[Finder]:
        features = self.features(images.tensor)
        proposals = self._proposals(images, features).trimmed()
        if (namer := self.roi_heads.namer) and namer.trunk:
            features = features | namer.trunk(images.tensor)
        return region_finders(self.roi_heads, features, proposals, images, self.precision)

    @torch.no_grad()
    def _proposals(
        self, images: Images, features: Mapping[str, torch.Tensor], count: int | None = None
    ) -> Proposals:
        outputs = self.proposal_generator(features)
        return self.proposal_generator.propose(outputs, images.limits, count)

    def regions(self, canvas: Canvas, count: int) -> Regions:
        """Each image's `count` best proposals and its whole-image box, in the text space."""
        images = self.images(canvas)
        features = self.features(images.tensor)
        proposals = self._proposals(images, features, count)
        missing = count - proposals.mask.shape[1]
        boxes = F.pad(proposals.boxes, (0, 0, 0, missing))
        whole = F.pad(images.limits[..., :2], (2, 0))
        vectors = self.roi_heads.embed(features, torch.cat([whole, boxes], dim=1))
        fractions = (boxes / images.limits).clamp(0, 1)
        # CenterNet's boxes are not clipped, and may lie wholly in the padding.
        mask = F.pad(proposals.mask, (0, missing)) & has_area(fractions)
        return Regions(vectors[:, 1:] * mask[..., None], fractions, mask, vectors[:, 0])
