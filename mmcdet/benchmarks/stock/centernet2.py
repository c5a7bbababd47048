"""The baseline: our CenterNet2 assembled from stock Detectron2, as Detic runs it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import get_cfg
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference
from detectron2.structures import Boxes, ImageList, Instances
from torch import nn

from mmcdet.benchmarks.made_up import as_if_trained
from mmcdet.benchmarks.stock.c4 import stock_outputs
from mmcdet.benchmarks.stock.layers import use_stock_layers
from mmcdet.modeling.detectors.rcnn import TextRCNN
from mmcdet.modeling.ops.selection import Proposals


class _Heatmap(nn.Module):
    """Detectron2 has no CenterNet. This is ours, in stock layers and with one full NMS."""

    def __init__(self, ours: nn.Module) -> None:
        super().__init__()
        self.ours: Any = use_stock_layers(copy.deepcopy(ours))

    def forward(
        self, images: ImageList, features: Mapping[str, torch.Tensor], truth: list[Instances] | None
    ) -> Any:
        ours, outputs = self.ours, self.ours(features)
        found = ours.propose(outputs, None, count=len(outputs.centres))
        count, losses = ours.post_nms_topk[self.training], {}
        found = Proposals(*(values[:, :count] for values in vars(found).values()))
        if truth is not None:
            boxes = [F.pad(own.gt_boxes.tensor, (0, 0, 0, 1)) for own in truth]
            padded = nn.utils.rnn.pad_sequence(boxes, batch_first=True)
            found, losses = (
                as_if_trained(found, padded),
                ours.losses(ours.sums(outputs, padded, None)),
            )
        proposals = [
            Instances(size, proposal_boxes=Boxes(own[mask]), objectness_logits=scores[mask])
            for size, own, scores, mask in zip(
                images.image_sizes, *vars(found).values(), strict=True
            )
        ]
        return proposals, losses


class _Cascade(CascadeROIHeads):
    def _forward_box(self, features: Any, proposals: list[Instances], targets: Any = None) -> Any:
        if self.training:
            return super()._forward_box(features, proposals, targets)
        maps = [features[name] for name in self.box_in_features]
        objectness, sizes, stages = proposals[0].objectness_logits, [proposals[0].image_size], []
        for stage, predictor in enumerate(self.box_predictor):
            predictions = self._run_stage(maps, proposals, stage)
            stages.append(predictor.predict_probs(predictions, proposals)[0])
            boxes = predictor.predict_boxes(predictions, proposals)
            proposals = self._create_proposals_from_boxes(boxes, sizes)
        scores = (torch.stack(stages).mean(dim=0) * objectness[:, None]).sqrt()
        limits = predictor.test_score_thresh, predictor.test_nms_thresh
        return fast_rcnn_inference(boxes, [scores], sizes, *limits, predictor.test_topk_per_image)[
            0
        ]


def stock_centernet2(ours: TextRCNN) -> GeneralizedRCNN:
    """With the same weights."""
    heads: Any = ours.roi_heads
    cfg = get_cfg()
    cfg.merge_from_list(
        [
            *("MODEL.MASK_ON", True, "TEST.DETECTIONS_PER_IMAGE", ours.detections_per_image),
            *("MODEL.ROI_HEADS.IN_FEATURES", ["p3", "p4", "p5"]),
            *("MODEL.ROI_HEADS.NUM_CLASSES", len(ours.class_names)),
            *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", heads.rois_per_image),
            *("MODEL.ROI_HEADS.IOU_THRESHOLDS", [0.6]),
            *("MODEL.ROI_BOX_CASCADE_HEAD.IOUS", (0.6, 0.7, 0.8)),
            *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", heads.score_threshold),
            *("MODEL.ROI_BOX_HEAD.NAME", "FastRCNNConvFCHead", "MODEL.ROI_BOX_HEAD.NUM_FC", 2),
            *("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", 7),
            *("MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", True),
            *("MODEL.ROI_MASK_HEAD.NUM_CONV", 4, "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK", True),
        ]
    )
    backbone = use_stock_layers(copy.deepcopy(ours.backbone))
    cascade = _Cascade(cfg, backbone.output_shape())
    cascade.mask_head.load_state_dict(heads.mask_head.network.state_dict())
    for index, stage in enumerate(heads.stages):
        cascade.box_predictor[index] = stock_outputs(cfg, stage, ours.class_vectors)
        weights = stage.head.state_dict()
        by_cell = weights["fc1.weight"].unflatten(1, (49, -1))  # ours reads channels last
        cascade.box_head[index].load_state_dict(weights | {"fc1.weight": by_cell.mT.flatten(1)})
    stock = GeneralizedRCNN(
        backbone=backbone,
        proposal_generator=_Heatmap(ours.proposal_generator),
        roi_heads=cascade,
        pixel_mean=ours.pixel_mean.flatten().tolist(),
        pixel_std=ours.pixel_std.flatten().tolist(),
    )
    return stock.to(ours.device)
