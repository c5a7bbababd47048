import torch
from torch.testing import assert_close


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
