"""The baseline: our C4 network assembled from stock Detectron2, as Detic runs it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads.fast_rcnn import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import nn

from mmcdet.data.samples import Sample
from mmcdet.modeling.rcnn import TextRCNN
from mmcdet.modeling.regions import Regions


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
    cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG = True
    cfg.MODEL.PIXEL_STD = ours.pixel_std.flatten().tolist()
    stock: Any = GeneralizedRCNN(cfg)
    stage: Any = ours.roi_heads.stages[0]
    stock.roi_heads.box_predictor = stock_outputs(cfg, stage, ours.class_vectors)
    stock.backbone.load_state_dict(ours.backbone.state_dict())
    stock.proposal_generator.load_state_dict(ours.proposal_generator.state_dict())
    stock.roi_heads.res5.load_state_dict(stage.head.res5.state_dict())
    return stock.to(ours.device)


def stock_inputs(samples: Sequence[Sample], label_of: Mapping[str, int]) -> list[dict[str, Any]]:
    inputs = []
    for sample in samples:
        labels = torch.tensor([label_of[name] for name in sample.text.box_names]).long()
        instances = Instances(
            sample.image.shape[1:], gt_boxes=Boxes(sample.boxes), gt_classes=labels
        )
        inputs.append({"image": sample.image.contiguous(), "instances": instances})
    return inputs


def stock_regions(stock: Any, samples: Sequence[Sample], count: int) -> Regions:
    """For images of one size. As in Detic, the RPN runs as in training, and its best are kept."""
    inputs = stock_inputs(samples, {})
    images = stock.preprocess_image(inputs)
    features = stock.backbone(images.tensor)
    empty = [entry["instances"].to(stock.device) for entry in inputs]
    proposals, _ = stock.proposal_generator(images, features, empty)
    height, width = images.image_sizes[0]
    whole = images.tensor.new_tensor([[0, 0, width, height]])
    boxes = torch.stack([torch.cat([whole, p.proposal_boxes.tensor[:count]]) for p in proposals])
    heads = stock.roi_heads
    pooled = heads.res5(heads.pooler([features["res4"]], list(map(Boxes, boxes)))).mean(dim=(2, 3))
    vectors = F.normalize(heads.box_predictor.cls_score.linear(pooled).float()).unflatten(
        0, boxes.shape[:2]
    )
    fractions = boxes[:, 1:] / whole[0, 2:].repeat(2)
    return Regions(vectors[:, 1:], fractions, fractions[..., 2] > 0, vectors[:, 0])
