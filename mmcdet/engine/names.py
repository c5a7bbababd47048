"""Text vectors: remembered if the encoder is frozen, and divided among the ranks if it is not."""

import itertools
from collections.abc import Sequence

import torch
from torch.utils.checkpoint import checkpoint

from mmcdet.data.steps import share_of
from mmcdet.engine.step import Backward, Precision
from mmcdet.text.encoders import TextEncoder
from mmcdet.text.name_vectors import NameVectors
from mmcdet.utils import distributed

NAMES_IN_MEMORY = 1024  # beyond this many, activations are recomputed for the backward pass


class NameEmbedder:
    """Gives leaf tensors, which collect the gradients of all micro-batches until `backward`."""

    def __init__(self, encoder: TextEncoder, precision: Precision) -> None:
        self.encoder = encoder
        self.precision = precision
        self.trainable = any(weight.requires_grad for weight in encoder.parameters())
        self._frozen = NameVectors.of(encoder)
        self._pending: list[tuple[torch.Tensor, slice, torch.Tensor]] = []

    def __call__(self, names: Sequence[str]) -> torch.Tensor:
        """(names, width). Every rank must ask for the same names."""
        if not self.trainable:
            return self._frozen(names)
        share = share_of(len(names), distributed.rank(), distributed.world_size())
        rows = slice(share.start, share.stop)
        if len(share) <= NAMES_IN_MEMORY:
            own = self._encode(names[rows])
        else:
            chunks = itertools.batched(names[rows], NAMES_IN_MEMORY)
            own = torch.cat(
                [checkpoint(self._encode, part, use_reentrant=False) for part in chunks]
            )
        vectors = own.new_zeros(len(names), own.shape[1])
        vectors[rows] = own.detach()
        distributed.add_over_ranks(vectors).requires_grad_()
        self._pending.append((vectors, rows, own))
        return vectors

    def _encode(self, names: Sequence[str]) -> torch.Tensor:
        with self.precision.autocast():
            return self.encoder.encode_names(names)

    def backward(self, run: Backward = torch.autograd.backward) -> None:
        outputs, gradients = [], []
        for vectors, rows, own in self._pending:
            gradient = torch.zeros_like(vectors) if vectors.grad is None else vectors.grad
            distributed.add_over_ranks(gradient)
            if len(own):
                outputs.append(own)
                gradients.append(gradient[rows])
        self._pending.clear()
        run(outputs, gradients)
