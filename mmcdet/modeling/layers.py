"""Steering layers away from a CPU's slow or faulty kernels. Their results stay the same."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

# oneDNN's convolutions use AVX-512 on any CPU that has it. On AMD's, MKL's matrix products run at
# under half their speed.
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# A smaller linear layer does not repay oneDNN's rearranging of its weights.
LEAST_FEATURES, LEAST_ROWS = 64, 256
AVX512_FLOATS = 16


def corrupts_memory(conv: nn.Conv2d) -> bool:
    """oneDNN, up to 3.14 at least, writes past a buffer when it takes the weights' gradient of a
    narrow, strided 1x1 layer. Such a layer gets `strided` maps, and a stride of 1."""
    is_strided_1x1 = conv.kernel_size == (1, 1) != conv.stride and conv.padding == (0, 0)
    return is_strided_1x1 and conv.in_channels // conv.groups < AVX512_FLOATS


def strided(maps: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    return maps[..., :: stride[0], :: stride[1]]


def _stride_first(
    stride: tuple[int, ...], _: nn.Module, inputs: tuple[torch.Tensor]
) -> torch.Tensor:
    return strided(inputs[0], stride)


class Linear(nn.Linear):
    """With AVX-512, a 1x1 convolution over a column of cells."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_eager = not (torch.jit.is_tracing() or torch.compiler.is_compiling())
        is_plain = is_eager and input.is_cpu and not torch.is_autocast_enabled("cpu")
        if not (HAS_AVX512 and is_plain and input.shape[:-1].numel() >= LEAST_ROWS):
            return super().forward(input)
        column = input.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        kernel = self.weight[:, None, None].permute(0, 3, 1, 2)
        outputs = F.conv2d(column, kernel, self.bias).permute(0, 2, 3, 1)
        return outputs.reshape(*input.shape[:-1], self.out_features)


def replace_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and min(layer.weight.shape) >= LEAST_FEATURES:
            layer.__class__ = Linear
        elif type(layer) is nn.Conv2d and corrupts_memory(layer):
            layer.register_forward_pre_hook(functools.partial(_stride_first, layer.stride))
            layer.stride = (1, 1)
