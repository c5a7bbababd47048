"""The baseline: our C4 network assembled from stock Detectron2, as Detic runs it."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads.fast_rcnn import FastRCNNOutputLayers
from detectron2.structures import Instances
from torch import nn

from mmcdet.modeling.detectors.rcnn import TextRCNN


class _TextLogits(nn.Module):
    def __init__(self, linear: nn.Linear, vectors: torch.Tensor, scale: float) -> None:
        super().__init__()
        self.linear = linear
        self.columns = scale * F.pad(vectors, (0, 0, 0, 1)).T  # the background's is zero

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.linear(features)) @ self.columns


class _SigmoidOutputs(FastRCNNOutputLayers):
    def losses(self, predictions: Any, proposals: list[Instances]) -> dict[str, torch.Tensor]:
        logits, deltas = predictions
        classes = torch.cat([p.gt_classes for p in proposals])
        targets = F.one_hot(classes, logits.shape[1]).float()
        loss = F.binary_cross_entropy_with_logits(logits[:, :-1], targets[:, :-1], reduction="sum")
        rois, truth = (
            torch.cat([p.get(name).tensor for p in proposals])
            for name in ("proposal_boxes", "gt_boxes")
        )
        box_loss = self.box_reg_loss(rois, truth, deltas, classes)
        return {"loss_cls": loss / len(logits), "loss_box_reg": box_loss}

    def predict_probs(self, predictions: Any, proposals: list[Instances]) -> Any:
        return predictions[0].sigmoid().split([len(p) for p in proposals])


def stock_outputs(cfg: CfgNode, stage: Any, class_vectors: torch.Tensor) -> FastRCNNOutputLayers:
    """Detic's predictor, with the weights of one of our `BoxStage`s."""
    outputs = _SigmoidOutputs(cfg, stage.head.class_width)
    classifier = copy.deepcopy(stage.classifier)
    outputs.cls_score = _TextLogits(classifier.linear, class_vectors, classifier.scale)
    outputs.bbox_pred = copy.deepcopy(stage.regressor)
    outputs.box2box_transform = stage.box_coder
    return outputs


def stock_c4(ours: TextRCNN) -> GeneralizedRCNN:
    """With the same weights. Detectron2's defaults are the C4 recipe's."""
    cfg = get_cfg()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(ours.class_names)
    cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = ours.roi_heads.rois_per_image
    cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG = True
    cfg.MODEL.PIXEL_STD = ours.pixel_std.flatten().tolist()
    stock: Any = GeneralizedRCNN(cfg)
    stage: Any = ours.roi_heads.stages[0]
    stock.roi_heads.box_predictor = stock_outputs(cfg, stage, ours.class_vectors)
    stock.backbone.load_state_dict(ours.backbone.state_dict())
    stock.proposal_generator.load_state_dict(ours.proposal_generator.state_dict())
    stock.roi_heads.res5.load_state_dict(stage.head.res5.state_dict())
    return stock.to(ours.device)
