"""A two-stage detector's second stage: one box stage or a cascade, and perhaps masks.

Shapes: B images, N boxes of each, K classes, D text width. Boxes are xyxy pixels.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import nn

from mmcdet.modeling.classifier import TextClassifier
from mmcdet.modeling.detector import Targets
from mmcdet.modeling.ops import sampling
from mmcdet.modeling.ops.boxes import best_matches, clip_boxes, has_area, take
from mmcdet.modeling.ops.selection import Proposals
from mmcdet.modeling.roi_heads.box_heads import Features
from mmcdet.modeling.roi_heads.box_stage import BoxStage
from mmcdet.modeling.roi_heads.clip_naming import ClipNamer
from mmcdet.modeling.roi_heads.mask_head import MaskHead
from mmcdet.modeling.roi_heads.stock_heads import build_box_head
from mmcdet.utils.errors import UserError


class TextROIHeads(nn.Module):
    compiled_methods = ("sample",)

    @configurable
    def __init__(
        self,
        *,
        stages: Sequence[BoxStage],
        mask_head: MaskHead | None,
        namer: ClipNamer | None,
        rois_per_image: int,
        positive_fraction: float,
        score_threshold: float,
        nms_threshold: float,
        use_objectness: bool,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.box_stages = list(stages)
        self.suffixes = [f"_stage{n}" for n in range(len(stages))] if len(stages) > 1 else [""]
        self.mask_head = mask_head
        self.namer = namer
        self.rois_per_image = rois_per_image
        self.positive_fraction = positive_fraction
        self.score_threshold = score_threshold
        self.nms_threshold = nms_threshold
        self.use_objectness = use_objectness

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec], text_width: int
    ) -> dict[str, Any]:
        heads, head_cfg = cfg.MODEL.ROI_HEADS, cfg.MODEL.ROI_BOX_HEAD
        cascade = cfg.MODEL.ROI_BOX_CASCADE_HEAD
        ious = cascade.IOUS or heads.IOU_THRESHOLDS
        weights = cascade.BBOX_REG_WEIGHTS if cascade.IOUS else [head_cfg.BBOX_REG_WEIGHTS]
        if len(ious) != len(weights):
            raise UserError(f"The IoU thresholds {ious} need as many sets of BBOX_REG_WEIGHTS.")
        stages: list[BoxStage] = []
        for iou, box_weights in zip(ious, weights, strict=True):
            head = build_box_head(cfg, input_shape)
            classifier = TextClassifier(head.class_width, text_width, cfg.MODEL.CLASSIFIER.SCALE)
            judges = head_cfg.PREDICT_IOU and len(stages) == len(ious) - 1
            stages.append(BoxStage(head, classifier, head.box_width, box_weights, iou, judges))
        return {
            "stages": stages,
            "mask_head": MaskHead(cfg, input_shape) if cfg.MODEL.MASK_ON else None,
            "namer": ClipNamer(cfg, text_width) if cfg.MODEL.CLIP_NAMING.ENABLED else None,
            "rois_per_image": heads.BATCH_SIZE_PER_IMAGE,
            "positive_fraction": heads.POSITIVE_FRACTION,
            "score_threshold": heads.SCORE_THRESH_TEST,
            "nms_threshold": heads.NMS_THRESH_TEST,
            "use_objectness": heads.MULT_PROPOSAL_SCORE,
        }

    def embed(self, features: Features, boxes: torch.Tensor) -> torch.Tensor:
        """(B, N, D) unit vectors. A cascade's stages all learn from their mean."""
        first, *others = (stage(features, boxes).regions for stage in self.box_stages)
        return F.normalize(sum(others, first), dim=2) if others else first

    def sums(
        self,
        features: Features,
        proposals: Proposals,
        targets: Targets,
        limits: torch.Tensor,
        class_vectors: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        boxes, drawn = self.sample(proposals, targets)
        sums, mask = {}, drawn.mask
        if self.mask_head is not None:
            sums = self.mask_head.sums(features, boxes, drawn.is_positive, targets)
        if len(self.box_stages) > 1:
            share = 1 / len(self.box_stages)
            features = {name: _with_gradient(maps, share) for name, maps in features.items()}
        for stage, suffix in zip(self.box_stages, self.suffixes, strict=True):
            own, boxes = stage.sums(stage(features, boxes), boxes, mask, targets, class_vectors)
            sums |= {name + suffix: value for name, value in own.items()}
            if stage is not self.box_stages[-1]:
                boxes = clip_boxes(boxes, limits)
                mask = mask & has_area(boxes)
                boxes = boxes.where(mask[..., None], 0)
        return sums

    def sample(self, proposals: Proposals, targets: Targets) -> tuple[torch.Tensor, sampling.Drawn]:
        """Among the proposals and the true boxes."""
        boxes = torch.cat([proposals.boxes, targets.boxes], dim=1)
        exists = torch.cat([proposals.mask, has_area(targets.boxes)], dim=1)
        is_positive = best_matches(targets.boxes, boxes)[0] >= self.box_stages[0].iou_threshold
        drawn = sampling.draw_positives_and_negatives(
            exists & is_positive,
            exists & ~is_positive,
            sampling.random_keys(targets.seeds, boxes.shape[1], purpose=1),
            self.rois_per_image,
            self.positive_fraction,
        )
        return take(boxes, drawn.rows).where(drawn.mask[..., None], 0), drawn

    def losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        losses = {
            f"loss_{name}{suffix}": totals[name + suffix] / totals["rois" + suffix].clamp(min=1)
            for suffix in self.suffixes
            for name in ("cls", "box_reg")
        }
        if self.box_stages[-1].fit is not None:
            last = self.suffixes[-1]
            losses["loss_iou"] = totals["iou" + last] / totals["judged" + last].clamp(min=1)
        if self.mask_head is not None:
            losses["loss_mask"] = totals["mask"] / totals["mask_cells"].clamp(min=1)
        return losses


def _with_gradient(features: torch.Tensor, factor: float) -> torch.Tensor:
    """The same values, with the gradient that flows back through them scaled."""
    view = features.view_as(features)
    if view.requires_grad:
        view.register_hook(lambda gradient: gradient * factor)
    return view
