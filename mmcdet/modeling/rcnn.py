"""The two-stage students, Faster R-CNN and CenterNet2: proposals, named with text vectors.

Shapes: B images, R regions, D text width. Boxes are xyxy pixels on the resized image.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import ImageList

from mmcdet.data.samples import Sample
from mmcdet.modeling.centernet import HeatmapProposals
from mmcdet.modeling.clip_naming import EVERYDAY_NAMES
from mmcdet.modeling.detector import Finder, OpenVocabularyDetector, Target
from mmcdet.modeling.regions import Regions
from mmcdet.modeling.registries import build_backbone
from mmcdet.modeling.roi_heads import TextROIHeads
from mmcdet.modeling.rpn import ProposalNetwork
from mmcdet.modeling.selection import Proposals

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
        self.reference_names = EVERYDAY_NAMES if roi_heads.namer else ()

    @classmethod
    def from_config(cls, cfg: CfgNode, text_width: int) -> dict[str, Any]:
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

    def _box_sums(
        self, images: ImageList, targets: Sequence[Target], class_vectors: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        features = self.backbone(images.tensor)
        outputs = self.proposal_generator(features)
        proposals = self.proposal_generator.propose(outputs, images.image_sizes)
        sums = self.proposal_generator.sums(outputs, targets)
        return sums | self.roi_heads.sums(
            features, proposals, targets, images.image_sizes, class_vectors
        )

    def box_losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self.roi_heads.losses(totals) | self.proposal_generator.losses(totals)

    def batch_finders(self, images: ImageList) -> list[Finder]:
        features = self.backbone(images.tensor)
        proposals = self._proposals(images, features)
        return self.roi_heads.finders(features, proposals, images.image_sizes)

    @torch.no_grad()
    def _proposals(
        self, images: ImageList, features: Mapping[str, torch.Tensor], count: int | None = None
    ) -> list[Proposals]:
        outputs = self.proposal_generator(features)
        return self.proposal_generator.propose(outputs, images.image_sizes, count)

    def regions(self, samples: Sequence[Sample], count: int) -> Regions:
        """Each image's `count` best proposals and its whole-image box, in the text space."""
        order: list[int] = []
        vectors: list[torch.Tensor] = []
        fractions: list[torch.Tensor] = []
        for indices, images in self.batches(samples):
            features = self.backbone(images.tensor)
            sides = images.tensor.new_tensor([[w, h, w, h] for h, w in images.image_sizes])
            whole = sides * sides.new_tensor([0, 0, 1, 1])
            proposals = [p.boxes for p in self._proposals(images, features, count)]
            boxes = [torch.cat(pair) for pair in zip(whole[:, None], proposals, strict=True)]
            order += indices
            vectors += self.roi_heads.embed(features, boxes).split([len(b) for b in boxes])
            fractions += [(b / side).clamp(0, 1) for b, side in zip(boxes, sides, strict=True)]

        def stacked(parts: list[torch.Tensor]) -> torch.Tensor:
            by_sample = [parts[order.index(i)] for i in range(len(samples))]
            return torch.stack(
                [F.pad(part, (0, 0, 0, 1 + count - len(part))) for part in by_sample]
            )

        all_vectors, all_boxes = stacked(vectors), stacked(fractions)[:, 1:]
        return Regions(all_vectors[:, 1:], all_boxes, all_boxes[..., 2] > 0, all_vectors[:, 0])
