"""Detectron2's ResNet with FrozenBN folded into the convolutions: same weights, same results."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, ResNet
from detectron2.modeling.backbone.resnet import BasicStem, BottleneckBlock
from torch import nn

from mmcdet.modeling.ops.layers import corrupts_memory, strided
from mmcdet.utils.errors import UserError

BLOCKS_PER_STAGE = {26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
# Frozen norms normalise nothing. These keep a ResNet that starts from random weights finite.
RESIDUAL_GAIN = 0.25
PIXEL_SPREAD = 57.0


@dataclass
class FoldedConv:
    """A convolution and its FrozenBN taken together."""

    conv: Conv2d
    weight: torch.Tensor
    bias: torch.Tensor

    def __call__(self, maps: torch.Tensor) -> torch.Tensor:
        conv, weights = self.conv, (self.weight, self.bias)
        if corrupts_memory(conv):
            return F.conv2d(strided(maps, conv.stride), *weights, groups=conv.groups)
        return F.conv2d(maps, *weights, conv.stride, conv.padding, conv.dilation, conv.groups)


Folded = dict[nn.Module, FoldedConv]


def folded(network: nn.Module) -> Folded:
    """All norms are taken at once, which costs a few operations, and not a few for each."""
    convs = [layer for layer in network.modules() if isinstance(layer, Conv2d)]
    if torch.compiler.is_compiling():  # it fuses them itself, and 2.11's takes no slice as a bias
        return {conv: _folded([conv])[conv] for conv in convs}
    return _folded(convs)


def _folded(convs: list[Conv2d]) -> Folded:
    gain, shift, mean, variance = (
        torch.cat([getattr(conv.norm, name) for conv in convs])
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    scales = gain * (variance + convs[0].norm.eps).rsqrt()
    widths = [conv.out_channels for conv in convs]
    parts = zip(convs, scales.split(widths), (shift - mean * scales).split(widths), strict=True)
    return {
        conv: FoldedConv(conv, conv.weight * scale[:, None, None, None], bias)
        for conv, scale, bias in parts
    }


def finish_block(
    block: BottleneckBlock, hidden: torch.Tensor, skip: torch.Tensor, convs: Folded
) -> torch.Tensor:
    """A bottleneck block from the outputs of its `conv1` and its shortcut."""
    hidden = convs[block.conv2](hidden.relu_()).relu_()
    return convs[block.conv3](hidden).add_(skip).relu_()


def run_block(block: BottleneckBlock, features: torch.Tensor, convs: Folded) -> torch.Tensor:
    skip = features if block.shortcut is None else convs[block.shortcut](features)
    return finish_block(block, convs[block.conv1](features), skip, convs)


class FoldedResNet(ResNet):
    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        convs = folded(self)
        features = convs[self.stem.conv1](images).relu_()
        features = F.max_pool2d(features, kernel_size=3, stride=2, padding=1)
        outputs = {}
        for name, stage in zip(self.stage_names, self.stages, strict=True):
            for block in stage:
                features = run_block(block, features, convs)
            outputs[name] = features
        return {name: outputs[name] for name in self._out_features}


def resnet_stage(cfg: CfgNode, level: int) -> list[BottleneckBlock]:
    """The blocks of res2, res3, res4 or res5."""
    resnets, widening = cfg.MODEL.RESNETS, 2 ** (level - 2)
    if resnets.DEPTH not in BLOCKS_PER_STAGE:
        raise UserError(
            f"MODEL.RESNETS.DEPTH must be one of {list(BLOCKS_PER_STAGE)}; or use timm."
        )
    if resnets.NORM != "FrozenBN" or resnets.RES5_DILATION != 1 or any(resnets.DEFORM_ON_PER_STAGE):
        raise UserError(
            "MODEL.RESNETS.NORM, RES5_DILATION and DEFORM_ON_PER_STAGE need Detectron2's parts: "
            "build_resnet_backbone or build_resnet_fpn_backbone, with FastRCNNConvFCHead."
        )
    count = BLOCKS_PER_STAGE[resnets.DEPTH][level - 2]
    out_channels = resnets.RES2_OUT_CHANNELS * widening
    blocks = ResNet.make_stage(
        BottleneckBlock,
        count,
        stride_per_block=[1 if level == 2 else 2] + [1] * (count - 1),
        in_channels=resnets.STEM_OUT_CHANNELS if level == 2 else out_channels // 2,
        bottleneck_channels=resnets.NUM_GROUPS * resnets.WIDTH_PER_GROUP * widening,
        out_channels=out_channels,
        num_groups=resnets.NUM_GROUPS,
        norm="FrozenBN",
        stride_in_1x1=resnets.STRIDE_IN_1X1,
    )
    for block in blocks:
        block.conv3.norm.weight.fill_(RESIDUAL_GAIN)
    return blocks


@BACKBONE_REGISTRY.register()
def build_folded_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FoldedResNet:
    resnets = cfg.MODEL.RESNETS
    last_level = int(max(resnets.OUT_FEATURES)[-1])
    stem = BasicStem(input_shape.channels, resnets.STEM_OUT_CHANNELS, norm="FrozenBN")
    stem.conv1.norm.weight.fill_(max(cfg.MODEL.PIXEL_STD) / PIXEL_SPREAD)
    return FoldedResNet(
        stem,
        [resnet_stage(cfg, level) for level in range(2, last_level + 1)],
        out_features=resnets.OUT_FEATURES,
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT,
    )
