"""Swin's shifted windows on maps of any size, as detectors use them."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformerBlock
from torch import nn


class PadFirstBlock(SwinTransformerBlock):
    """timm rolls a map and then pads it to whole windows, which puts the map's top rows in one
    window with its last ones, unmasked. Padded first, it leaves timm nothing to pad."""

    def _attn(self, maps: torch.Tensor) -> torch.Tensor:
        """(B, H, W, C)"""
        height, width = maps.shape[1:3]
        below, beside = -height % self.window_size[0], -width % self.window_size[1]
        return super()._attn(F.pad(maps, (0, 0, 0, beside, 0, below)))[:, :height, :width]


def pad_before_shifting(model: nn.Module) -> None:
    block: Any
    for block in model.modules():
        if block.__class__ is SwinTransformerBlock and any(block.shift_size):
            block.__class__ = PadFirstBlock
