"""One source's losses and gradients, the same however ranks and canvases divide the batch.

1. Each canvas is encoded into sums and rows.
2. Those are combined over canvases and ranks, and every rank forms the same losses from them.
3. The losses' gradient with respect to each canvas's outputs is sent back through it.

A rank with more samples than a micro-batch runs 1 without gradients, and runs each again for 3.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from mmcdet.data.canvas import Canvas
from mmcdet.data.steps import Share
from mmcdet.methods.base import Batch, Losses, Objective, Partial
from mmcdet.utils import distributed
from mmcdet.utils.devices import send
from mmcdet.utils.seeds import derive_seed

Backward = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], None]  # outputs, gradients


@dataclass
class Precision:
    autocast: Callable[[], AbstractContextManager[Any]]
    scale_loss: Callable[[torch.Tensor], torch.Tensor]


def accumulate_gradients(
    objective: Objective[Any],
    share: Share,
    batch: Batch,
    precision: Precision,
    num_sources: int,
    last_backward: Backward = torch.autograd.backward,
) -> Losses:
    """Add this rank's part of the gradient, for one of the step's `num_sources`."""
    context = objective.prepare(batch)

    def encode(canvas: Canvas) -> Partial:
        torch.manual_seed(derive_seed(share.seed, "dropout", canvas[0].position))
        with precision.autocast():
            return objective.encode(canvas, context)

    replay = 0 < share.micro_batch_size < len(share.samples)
    with torch.set_grad_enabled(not replay and not share.is_stand_in):
        partials = list(map(encode, share.canvases))
    totals = _zero_totals(partials[0], share.batch_size)
    own = [] if share.is_stand_in else list(zip(share.canvases, partials, strict=True))
    for canvas, partial in own:
        totals.add(partial, canvas.positions)
    losses = objective.losses(totals.over_ranks(), context)
    precision.scale_loss(losses.total(num_sources)).backward()
    for canvas, partial in own:
        backward = last_backward if canvas is share.canvases[-1] else torch.autograd.backward
        backward(*totals.gradients(encode(canvas) if replay else partial, canvas.positions))
    if not own:
        last_backward([], [])
    return losses


@dataclass
class _Totals:
    """The whole batch's sums and rows, in float32. One message carries them all."""

    message: torch.Tensor
    parts: dict[str, torch.Tensor]

    @torch.no_grad()
    def add(self, partial: Partial, positions: list[int]) -> None:
        for name, value in partial.sums.items():
            self.parts[name] += value
        for name, value in partial.rows.items():
            self.parts[name][send(positions, value.device)] = value.float()

    def over_ranks(self) -> dict[str, torch.Tensor]:
        """As leaves, which collect the losses' gradient."""
        distributed.add_over_ranks(self.message)
        self.parts = {name: part.detach().requires_grad_() for name, part in self.parts.items()}
        return self.parts

    def gradients(
        self, partial: Partial, positions: list[int]
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Those of a canvas's outputs that the losses depend on, and their gradients."""
        outputs, gradients = [], []
        for name, value in (partial.sums | partial.rows).items():
            gradient = self.parts[name].grad
            if gradient is not None and value.requires_grad:
                outputs.append(value)
                is_row = name in partial.rows
                gradients.append(gradient[send(positions, value.device)] if is_row else gradient)
        return outputs, gradients


def _zero_totals(like: Partial, batch_size: int) -> _Totals:
    shapes = {name: value.shape for name, value in like.sums.items()} | {
        name: torch.Size([batch_size, *value.shape[1:]]) for name, value in like.rows.items()
    }
    sizes = [shape.numel() for shape in shapes.values()]
    message = torch.zeros(sum(sizes), device=next(iter((like.sums | like.rows).values())).device)
    parts = zip(shapes.items(), message.split(sizes), strict=True)
    return _Totals(message, {name: part.view(shape) for (name, shape), part in parts})
