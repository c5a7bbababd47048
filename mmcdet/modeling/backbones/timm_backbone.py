"""timm models as Detectron2 backbones, with their stages named res2 to res5 by stride."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import nn

from mmcdet.modeling.backbones.feature_cache import FeatureCache
from mmcdet.utils.errors import UserError
from mmcdet.utils.hub import announce_timm_download


class TimmStage(nn.Sequential):
    """The layers between two of a timm model's feature maps. Takes and gives (B, C, H, W)."""

    def __init__(self, layers: Sequence[tuple[str, nn.Module]], shape: ShapeSpec) -> None:
        super().__init__(OrderedDict(layers))
        self.shape = shape
        self.takes_channels_last = self.gives_channels_last = False  # as Swin does

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if self.takes_channels_last:
            features = features.permute(0, 2, 3, 1)
        features = super().forward(features)
        return features.permute(0, 3, 1, 2) if self.gives_channels_last else features

    def train(self, mode: bool = True) -> "TimmStage":
        # Batch statistics would tie each image's result to the rest of its micro-batch.
        super().train(mode and any(weight.requires_grad for weight in self.parameters()))
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        return self


def timm_model(cfg: CfgNode, which: CfgNode | None = None, **more_options: Any) -> nn.Module:
    """`which` has a NAME and OPTIONS, and is MODEL.TIMM by default."""
    import timm

    which = which or cfg.MODEL.TIMM
    name, options = which.NAME, which.OPTIONS
    try:
        more_options |= dict(zip(options[::2], options[1::2], strict=True))
        announce_timm_download(name, cfg.MODEL.TIMM.PRETRAINED)
        return timm.create_model(name, pretrained=cfg.MODEL.TIMM.PRETRAINED, **more_options)
    except (RuntimeError, OSError, TypeError, ValueError) as error:
        raise UserError(f"TIMM.NAME: cannot load {name}: {error}") from error


def timm_stages(cfg: CfgNode) -> dict[str, TimmStage]:
    """The configured model, cut after each feature map. res1 is a stem of stride 2, if any."""
    from mmcdet.modeling.backbones.swin import pad_before_shifting  # timm is slow to import

    name, model = cfg.MODEL.TIMM.NAME, timm_model(cfg, features_only=True)
    if not isinstance(model, nn.ModuleDict):
        raise UserError(f"MODEL.TIMM.NAME: {name} is no chain of stages, as ResNet and Swin are.")
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False)
    if cfg.MODEL.TIMM.SWIN_PADS_FIRST:
        pad_before_shifting(model)

    features: Any = model
    infos = iter(features.feature_info.get_dicts())
    channels_last = features.output_fmt == "NHWC"
    stages: dict[str, TimmStage] = {}
    layers = []
    for layer_name, layer in model.items():
        layers.append((layer_name, layer))
        if layer_name in features.return_layers:
            info = next(infos)
            stage = TimmStage(layers, ShapeSpec(channels=info["num_chs"], stride=info["reduction"]))
            stage.takes_channels_last = channels_last and bool(stages)
            stage.gives_channels_last = channels_last
            stages[f"res{round(math.log2(info['reduction']))}"] = stage
            layers = []
    return stages


class TimmBackbone(Backbone):
    def __init__(
        self,
        stages: dict[str, TimmStage],
        out_features: Sequence[str],
        freeze_at: int = 0,
        cache_gb: float = 0.0,
        cache_dtype: str = "float32",
    ) -> None:
        super().__init__()
        if not set(out_features) <= set(stages):
            raise UserError(f"MODEL.TIMM.OUT_FEATURES must be among {', '.join(stages)}.")
        self.out_features = sorted(out_features)
        last = self.out_features[-1]
        self.stages = nn.ModuleDict({name: s for name, s in stages.items() if name <= last})
        self.shapes = {name: stages[name].shape for name in self.out_features}
        for name, stage in self.stages.items():
            if name <= f"res{freeze_at}":
                stage.requires_grad_(False)
        if cache_gb and f"res{freeze_at}" < last:
            raise UserError(f"MODEL.BACKBONE.CACHE_GB needs FREEZE_AT {last[-1]}. Or set it to 0.")
        self.cache = FeatureCache(cache_gb, self.out_features, cache_dtype) if cache_gb else None

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.shapes

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.cache is None:
            return self._compute(images)
        return self.cache(images, self._compute, self.stages)

    def _compute(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = {}
        for name, stage in self.stages.items():
            outputs[name] = features = stage(features)
        return {name: outputs[name] for name in self.out_features}


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> TimmBackbone:
    backbone = cfg.MODEL.BACKBONE
    return TimmBackbone(
        timm_stages(cfg),
        cfg.MODEL.TIMM.OUT_FEATURES,
        backbone.FREEZE_AT,
        backbone.CACHE_GB,
        cfg.TEST.DTYPE,
    )
