"""Each kernel that a layer may choose gives the stock layer's result."""

import pytest
import torch
from helpers import assert_same_values_and_gradients

from mmcdet.modeling.layers import replace_layers


@pytest.mark.parametrize(("stride", "groups"), [(2, 1), ((1, 3), 2)])
def test_a_narrow_shortcut_never_reaches_the_kernel_that_corrupts_memory(stride, groups):
    stock = torch.nn.Conv2d(8, 16, 1, stride, groups=groups).double()
    maps = torch.randn(3, 8, 24, 23).double().requires_grad_()
    wanted = stock(maps)
    replace_layers(stock)
    ours = stock(maps)
    assert ours.grad_fn._saved_stride == (1, 1)
    assert_same_values_and_gradients(ours, wanted, [maps, *stock.parameters()])


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [(300,), (5, 7, 9), (1,)])
def test_a_linear_layer_as_a_convolution_equals_the_stock_one(rows, bias, monkeypatch):
    monkeypatch.setattr("mmcdet.modeling.layers.HAS_AVX512", True)
    layer, values = torch.nn.Linear(70, 65, bias), torch.randn(70, *rows).requires_grad_()
    wanted = layer(values.movedim(0, -1))
    replace_layers(layer)
    with torch.profiler.profile(acc_events=True) as profile:
        ours = layer(values.movedim(0, -1))
    assert any(event.name == "aten::conv2d" for event in profile.events()) == (rows != (1,))
    assert_same_values_and_gradients(ours, wanted, [values, *layer.parameters()], atol=1e-4, rtol=0)
