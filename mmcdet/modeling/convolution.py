"""Chooses how each convolution is computed. All ways give `F.conv2d`'s result."""

from typing import Any

import detectron2.layers
import torch
import torch.nn.functional as F
from torch import nn

from mmcdet.modeling.winograd import winograd_conv

# Less work than this does not repay Winograd's transforms. The backward pass gains most.
LEAST_CHANNELS, LEAST_CELLS, LEAST_CELLS_IN_TRAINING = 128, 3200, 1024
AVX512_FLOATS = 16


def _is_wide_3x3(conv: nn.Conv2d) -> bool:
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    is_plain = geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and conv.padding_mode == "zeros"
    return is_plain and min(conv.in_channels, conv.out_channels) >= LEAST_CHANNELS


def _is_narrow_strided_1x1(conv: nn.Conv2d) -> bool:
    is_strided_1x1 = conv.kernel_size == (1, 1) != conv.stride and conv.padding == (0, 0)
    return is_strided_1x1 and conv.in_channels // conv.groups < AVX512_FLOATS


def conv2d(
    conv: nn.Conv2d, maps: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """With `conv`'s geometry and the given weights, in whichever way is faster."""
    if _is_narrow_strided_1x1(conv):
        # With AVX-512, oneDNN 3.7 writes past a buffer when it takes such a layer's gradient.
        rows, columns = conv.stride
        return F.conv2d(maps[..., ::rows, ::columns], weight, bias, groups=conv.groups)
    is_eager_cpu = maps.is_cpu and not (torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))
    # Not by the gradient mode: a micro-batch that is run again must give the same bits.
    least = LEAST_CELLS_IN_TRAINING if conv.training and conv.weight.requires_grad else LEAST_CELLS
    if is_eager_cpu and _is_wide_3x3(conv) and maps.numel() >= least * conv.in_channels:
        return winograd_conv(maps, weight, weight.new_zeros(len(weight)) if bias is None else bias)
    return F.conv2d(maps, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


class Conv2d(detectron2.layers.Conv2d):
    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        maps = conv2d(self, maps, self.weight, self.bias)
        for name in ("norm", "activation"):  # Detectron2's layers have these, and PyTorch's do not
            if (layer := getattr(self, name, None)) is not None:
                maps = layer(maps)
        return maps


def replace_convolutions(model: nn.Module) -> None:
    """In place, since Detectron2's modules keep their own lists of their layers."""
    layer: Any
    for layer in model.modules():
        is_stock = type(layer) in (nn.Conv2d, detectron2.layers.Conv2d)
        if is_stock and (_is_wide_3x3(layer) or _is_narrow_strided_1x1(layer)):
            layer.__class__ = Conv2d
