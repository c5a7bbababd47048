"""`SOLVER.COMPILE`: running a detector's parts under `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

# A part has a graph for each canvas and gradient mode. PyTorch would give up after eight.
MOST_GRAPHS = 128


def compile_parts(model: nn.Module, **options: Any) -> None:
    """In place. A module lists the methods that have fixed shapes under `compiled_methods`."""
    torch.compiler.reset()  # an earlier stage's graphs are of no use
    torch._dynamo.config.recompile_limit = MOST_GRAPHS
    for module in model.modules():
        for name in getattr(module, "compiled_methods", ()):
            setattr(module, name, _compiled(getattr(module, name), options))


def _compiled(method: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Maps have few sizes, and their kernels gain from knowing them. Any other length that is seen
    to vary, such as the number of boxes, is compiled once for all its values."""
    graph = torch.compile(method, **options)

    @functools.wraps(method)
    def run(*arguments: Any) -> Any:
        for value in tree_leaves(arguments):
            if isinstance(value, torch.Tensor) and value.ndim == 4:
                torch._dynamo.mark_static(value, [1, 2, 3])
        return graph(*arguments)

    return run
