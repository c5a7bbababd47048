"""A guard against a faulty CPU kernel. It leaves the layers' results as they are.

oneDNN, up to 3.14 at least, writes past a buffer when it takes the weights' gradient of a narrow,
strided 1x1 convolution. Such a layer gets every second cell, and a stride of 1.
"""

import functools

import torch
from torch import nn

AVX512_FLOATS = 16


def corrupts_memory(conv: nn.Conv2d) -> bool:
    is_strided_1x1 = conv.kernel_size == (1, 1) != conv.stride and conv.padding == (0, 0)
    return is_strided_1x1 and conv.in_channels // conv.groups < AVX512_FLOATS


def strided(maps: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    return maps[..., :: stride[0], :: stride[1]]


def _stride_first(stride: tuple[int, ...], _: object, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return strided(inputs[0], stride)


def guard_convolutions(model: nn.Module) -> None:
    """In place. A folded ResNet does not call its layers, and guards them itself."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and corrupts_memory(layer):
            layer.register_forward_pre_hook(functools.partial(_stride_first, layer.stride))
            layer.stride = (1, 1)
