"""Convolutions and linear layers that choose their kernel. All give the stock layer's result."""

from typing import Any

import detectron2.layers
import torch
import torch.nn.functional as F
from torch import nn

from mmcdet.modeling.winograd import WinogradConv

# oneDNN's convolutions use AVX-512 on any CPU that has it. On AMD's, MKL's matrix products run at
# under half their speed, which leaves Winograd's algorithm nothing to gain.
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
AVX512_FLOATS = 16
# Less work than this does not repay Winograd's transforms. The backward pass gains most.
LEAST_CHANNELS, LEAST_CELLS, LEAST_CELLS_IN_TRAINING = 128, 3200, 1024
# A smaller linear layer does not repay oneDNN's rearranging of its weights.
LEAST_FEATURES, LEAST_ROWS = 64, 256


def is_eager_cpu(values: torch.Tensor) -> bool:
    return values.is_cpu and not (torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))


def _is_wide_3x3(conv: nn.Conv2d) -> bool:
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    is_plain = geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and conv.padding_mode == "zeros"
    return is_plain and min(conv.in_channels, conv.out_channels) >= LEAST_CHANNELS


def _is_narrow_strided_1x1(conv: nn.Conv2d) -> bool:
    is_strided_1x1 = conv.kernel_size == (1, 1) != conv.stride and conv.padding == (0, 0)
    return is_strided_1x1 and conv.in_channels // conv.groups < AVX512_FLOATS


class Convolution:
    """With `conv`'s geometry and the given weights, which are prepared once for all calls."""

    def __init__(self, conv: nn.Conv2d, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.conv = conv
        self.weight = weight
        self.bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
        self._winograd = WinogradConv(weight, self.bias)

    def _repays_winograd(self, cells: int) -> bool:
        # Not by the gradient mode: a micro-batch that is run again must give the same bits.
        learns = self.conv.training and self.conv.weight.requires_grad
        return not HAS_AVX512 and cells >= (LEAST_CELLS_IN_TRAINING if learns else LEAST_CELLS)

    def __call__(self, maps: torch.Tensor) -> torch.Tensor:
        conv, weights = self.conv, (self.weight, self.bias)
        if _is_narrow_strided_1x1(conv):
            # With AVX-512, oneDNN 3.7 writes past a buffer when it takes such a layer's gradient.
            rows, columns = conv.stride
            return F.conv2d(maps[..., ::rows, ::columns], *weights, groups=conv.groups)
        if is_eager_cpu(maps) and _is_wide_3x3(conv) and self._repays_winograd(maps[:, 0].numel()):
            return self._winograd(maps)
        return F.conv2d(maps, *weights, conv.stride, conv.padding, conv.dilation, conv.groups)


class Conv2d(detectron2.layers.Conv2d):
    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        maps = Convolution(self, self.weight, self.bias)(maps)
        for name in ("norm", "activation"):  # Detectron2's layers have these, and PyTorch's do not
            if (layer := getattr(self, name, None)) is not None:
                maps = layer(maps)
        return maps


class Linear(nn.Linear):
    """With AVX-512, a 1x1 convolution over a column of cells."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not (HAS_AVX512 and is_eager_cpu(input) and input.shape[:-1].numel() >= LEAST_ROWS):
            return super().forward(input)
        column = input.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        kernel = self.weight[:, None, None].permute(0, 3, 1, 2)
        outputs = F.conv2d(column, kernel, self.bias).permute(0, 2, 3, 1)
        return outputs.reshape(*input.shape[:-1], self.out_features)


def replace_layers(model: nn.Module) -> None:
    """In place, since Detectron2's modules keep their own lists of their layers."""
    layer: Any
    for layer in model.modules():
        if type(layer) is nn.Linear and min(layer.weight.shape) >= LEAST_FEATURES:
            layer.__class__ = Linear
        elif type(layer) in (nn.Conv2d, detectron2.layers.Conv2d) and (
            _is_wide_3x3(layer) or _is_narrow_strided_1x1(layer)
        ):
            layer.__class__ = Conv2d
