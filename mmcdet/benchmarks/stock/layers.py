"""Our modules with stock layers in them, for the parts that Detectron2 has no counterpart of."""

import copy
from typing import Any

import torch
from detectron2.modeling import ResNet
from torch import nn
from torchvision.ops import sigmoid_focal_loss

from mmcdet.modeling.backbones.resnet import FoldedResNet


def use_stock_layers[M: nn.Module](model: M) -> M:
    """In place: separate norms, channels first, and nothing compiled."""
    layer: Any
    for layer in model.modules():
        if isinstance(layer, FoldedResNet):
            layer.__class__ = ResNet
        for name in getattr(layer, "compiled_methods", ()):
            vars(layer).pop(name, None)
        for weight in layer.parameters(recurse=False):
            weight.data = weight.data.contiguous()
    return model


def make_stock_atss(detector: Any) -> Any:
    """In place, with torchvision's focal loss. Assignment and NMS stay ours."""
    settings = detector.focal_loss.keywords

    def focal_loss(logits: torch.Tensor, rows: torch.Tensor, ones: torch.Tensor) -> torch.Tensor:
        targets = torch.zeros_like(logits).scatter_(1, rows[..., None].expand_as(ones), 1.0 * ones)
        return sigmoid_focal_loss(logits, targets, reduction="sum", **settings)

    detector.focal_loss = focal_loss
    detector.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return use_stock_layers(detector)


def stock_atss(ours: nn.Module) -> Any:
    return make_stock_atss(copy.deepcopy(ours))
