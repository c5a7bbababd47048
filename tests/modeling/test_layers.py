"""The guard against a faulty kernel gives the stock layer's result."""

import pytest
import torch
from helpers import assert_same_values_and_gradients

from mmcdet.modeling.ops.layers import guard_convolutions


@pytest.mark.parametrize(("stride", "groups"), [(2, 1), ((1, 3), 2)])
def test_a_narrow_shortcut_never_reaches_the_kernel_that_corrupts_memory(stride, groups):
    stock = torch.nn.Conv2d(8, 16, 1, stride, groups=groups).double()
    maps = torch.randn(3, 8, 24, 23).double().requires_grad_()
    wanted = stock(maps)
    guard_convolutions(stock)
    ours = stock(maps)
    assert ours.grad_fn._saved_stride == (1, 1)
    assert_same_values_and_gradients(ours, wanted, [maps, *stock.parameters()])
