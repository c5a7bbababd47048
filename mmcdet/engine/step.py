"""One source's losses and gradients, the same however ranks and micro-batches divide the batch.

1. Each micro-batch is encoded into sums and rows.
2. Those are combined over micro-batches and ranks, and every rank forms the same losses from them.
3. The losses' gradient with respect to each micro-batch's outputs is sent back through it.

A rank with several micro-batches runs 1 without gradients, and runs each again for 3.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from mmcdet.data.samples import Sample
from mmcdet.data.steps import Share
from mmcdet.engine import distributed
from mmcdet.modeling.method import Batch, Losses, Objective, Partial
from mmcdet.seeds import derive_seed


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
) -> Losses:
    """Add this rank's part of the gradient, for one of the step's `num_sources`."""
    context = objective.prepare(batch)
    chunks = list(itertools.batched(share.samples, share.micro_batch_size or len(share.samples)))

    def encode(samples: Sequence[Sample]) -> Partial:
        torch.manual_seed(derive_seed(share.seed, "dropout", samples[0].position))
        with precision.autocast():
            return objective.encode(samples, context)

    replay = len(chunks) > 1
    with torch.set_grad_enabled(not replay and not share.is_stand_in):
        partials = list(map(encode, chunks))
    totals = _combine(partials, chunks, share)
    losses = objective.losses(totals, context)
    precision.scale_loss(losses.total(num_sources)).backward()
    if not share.is_stand_in:
        for samples, partial in zip(chunks, partials, strict=True):
            _send_back(encode(samples) if replay else partial, _rows_of(samples), totals)
    return losses


def _rows_of(samples: Sequence[Sample]) -> slice:
    return slice(samples[0].position, samples[-1].position + 1)


@torch.no_grad()
def _combine(
    partials: Sequence[Partial], chunks: Sequence[Sequence[Sample]], share: Share
) -> dict[str, torch.Tensor]:
    """The whole batch's sums and rows, as float32 leaves. One message carries them all."""
    first = partials[0]
    shapes = {name: value.shape for name, value in first.sums.items()} | {
        name: torch.Size([share.batch_size, *value.shape[1:]]) for name, value in first.rows.items()
    }
    sizes = [shape.numel() for shape in shapes.values()]
    device = next(iter((first.sums | first.rows).values())).device
    message = torch.zeros(sum(sizes), device=device)
    totals = {
        name: part.view(shapes[name])
        for name, part in zip(shapes, message.split(sizes), strict=True)
    }
    for samples, partial in () if share.is_stand_in else zip(chunks, partials, strict=True):
        for name, value in partial.sums.items():
            totals[name] += value
        for name, value in partial.rows.items():
            totals[name][_rows_of(samples)] = value
    distributed.add_over_ranks(message)
    return {name: total.detach().requires_grad_() for name, total in totals.items()}


def _send_back(partial: Partial, rows: slice, totals: dict[str, torch.Tensor]) -> None:
    outputs, gradients = [], []
    for name, value in (partial.sums | partial.rows).items():
        gradient = totals[name].grad
        if gradient is not None and value.requires_grad:
            outputs.append(value)
            gradients.append(gradient[rows] if name in partial.rows else gradient)
    torch.autograd.backward(outputs, gradients)
