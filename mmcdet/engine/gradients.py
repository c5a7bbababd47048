"""All gradients as views of one tensor, summed over the ranks while the last of them are formed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mmcdet.utils import distributed

BUCKET_SIZE = 2**23  # values in one message
ROW = 4096  # the norm is taken by rows: a CPU's of a hundred million float32s is 1% too small


@dataclass
class _Bucket:
    start: int
    end: int
    weights: set[nn.Parameter] = field(default_factory=set)


class Gradients:
    """`weights` come in about the order in which a backward pass reaches them."""

    def __init__(self, weights: Sequence[nn.Parameter], device: torch.device) -> None:
        size = sum(weight.numel() for weight in weights)
        self.values = torch.zeros(size + -size % ROW, device=device)
        self._buckets = [_Bucket(0, 0)]
        self._sums: list[Any] = []  # one for each bucket that is on its way
        self._awaited: set[nn.Parameter] | None = None  # during a last backward pass
        for weight in weights:
            if (last := self._buckets[-1]).end - last.start >= BUCKET_SIZE:
                self._buckets.append(last := _Bucket(last.end, last.end))
            weight.grad = self.values.as_strided(weight.shape, weight.stride(), last.end)
            last.end += weight.numel()
            last.weights.add(weight)
            if distributed.world_size() > 1:
                weight.register_post_accumulate_grad_hook(self._arrived)

    def last_backward(
        self,
        outputs: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor],
        unfinished: Collection[nn.Parameter] = (),
    ) -> None:
        """The step's last pass through all weights but the `unfinished`. Every rank must call this,
        also one with no outputs."""
        if distributed.world_size() == 1:
            torch.autograd.backward(outputs, gradients)
            return
        self._awaited = _leaves_of(outputs) | set(unfinished)
        self._send_finished(self._awaited)
        torch.autograd.backward(outputs, gradients)
        self._awaited = None
        self._send_finished(set(unfinished))

    def finish_sums(self) -> None:
        if distributed.world_size() > 1:
            self._send_finished(set())
        for work in self._sums:
            work.wait()  # with NCCL it is the device that waits, and not the host
        self._sums.clear()

    def norm(self) -> torch.Tensor:
        return torch.linalg.vector_norm(torch.linalg.vector_norm(self.values.view(-1, ROW), dim=1))

    def _arrived(self, weight: Any) -> None:
        if any(weight in bucket.weights for bucket in self._buckets[: len(self._sums)]):
            raise RuntimeError(
                "A gradient came after its sum. Checkpoint with use_reentrant=False."
            )
        if self._awaited is not None:
            self._awaited.discard(weight)
            self._send_finished(self._awaited)

    def _send_finished(self, awaited: set[nn.Parameter]) -> None:
        """In one order on every rank, whichever weights its own samples reach."""
        for bucket in self._buckets[len(self._sums) :]:
            if not bucket.weights.isdisjoint(awaited):
                break
            self._sums.append(distributed.start_adding(self.values[bucket.start : bucket.end]))


def _leaves_of(outputs: Sequence[torch.Tensor]) -> set[Any]:
    """The tensors whose gradients a backward pass from `outputs` adds to."""
    stack: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    seen = set(stack)
    while stack:
        earlier = {node for node, _ in stack.pop().next_functions if node is not None} - seen
        seen |= earlier
        stack += earlier
    return {node.variable for node in seen if hasattr(node, "variable")}
