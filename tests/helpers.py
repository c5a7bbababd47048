import dataclasses

import torch
from torch.testing import assert_close

from mmcdet.data.canvas import on_canvases


def assert_same_values_and_gradients(fast, plain, inputs, **tolerances):
    """`fast` and `plain` were both computed from `inputs`."""
    assert_close(fast, plain, **tolerances)
    direction = torch.randn_like(plain)
    ours, theirs = (
        torch.autograd.grad(value, inputs, direction, retain_graph=True, materialize_grads=True)
        for value in (fast, plain)
    )
    assert any(gradient.abs().sum() > 0 for gradient in theirs)
    assert_close(ours, theirs, **tolerances)


def unit_vectors(*shape):
    return torch.nn.functional.normalize(torch.randn(*shape).double(), dim=-1).requires_grad_()


def first_of_each(counts, size):
    """A padding mask (len(counts), size)."""
    return torch.arange(size) < torch.tensor(counts)[:, None]


def with_samples(share, **changes):
    """A share whose samples all have these fields changed. A function gets the old sample."""
    samples = [
        dataclasses.replace(s, **{k: v(s) if callable(v) else v for k, v in changes.items()})
        for s in share.samples
    ]
    return dataclasses.replace(share, canvases=[canvas for _, canvas in on_canvases(samples)])
