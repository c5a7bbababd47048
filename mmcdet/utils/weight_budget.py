"""Building a network from sizes that a file gave, without letting them take the memory."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mmcdet.utils.errors import UserError

# A backbone may be built whole more than once, only to keep a part, and from 16-bit weights.
BYTES_PER_STORED_BYTE, SPARE_BYTES = 4, 2**30
MOST_TENSORS = 50_000


class Unfilled(torch.overrides.TorchFunctionMode):
    """Layers made here draw no random weights, which takes longer than loading the real ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_):
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def weight_budget(stored_bytes: int, message: str) -> Iterator[None]:
    """Raises `message` once the layers made here are far larger than their stored weights.

    A layer registers a weight before it fills it, so the one that is too large stays untouched.
    """
    thread, tensors, total = threading.get_ident(), 0, 0

    def count(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        nonlocal tensors, total
        if tensor is None or threading.get_ident() != thread:
            return
        tensors, total = tensors + 1, total + tensor.nbytes
        if total > BYTES_PER_STORED_BYTE * stored_bytes + SPARE_BYTES or tensors > MOST_TENSORS:
            raise UserError(message)

    with (
        nn.modules.module.register_module_parameter_registration_hook(count),
        nn.modules.module.register_module_buffer_registration_hook(count),
    ):
        yield
