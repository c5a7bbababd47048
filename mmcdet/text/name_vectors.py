"""The vectors of class names, from a checkpoint or from a frozen encoder."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from mmcdet.text.encoders import TextEncoder
from mmcdet.utils.devices import send


@dataclass
class NameVectors:
    """The encoder is loaded only for names that are not known. In prediction, each is kept."""

    load_encoder: Callable[[], TextEncoder]
    device: torch.device
    known: dict[str, torch.Tensor]  # on the CPU
    width: int
    as_typed: bool = False  # or else names are spelt as in training

    def __post_init__(self) -> None:
        self._remembered = functools.lru_cache(maxsize=4)(self._vectors)  # a step asks for the same

    @classmethod
    def of(cls, encoder: TextEncoder, known: Mapping[str, torch.Tensor] = {}) -> "NameVectors":
        return cls(lambda: encoder, encoder.device, dict(known), encoder.width)

    def __call__(self, names: Sequence[str]) -> torch.Tensor:
        """(names, width), which must not be changed in place."""
        return self._remembered(tuple(names))

    @torch.no_grad()
    def _vectors(self, names: tuple[str, ...]) -> torch.Tensor:
        # In training, a list is encoded whole. Its rounding must not depend on earlier steps.
        if not (self.known or self.as_typed):
            return self.load_encoder().encode_names(names)
        if new := [name for name in dict.fromkeys(names) if name not in self.known]:
            encoder = self.load_encoder()
            encode = encoder.encode_phrases if self.as_typed else encoder.encode_names
            self.known.update(zip(new, encode(new).cpu(), strict=True))
        rows = [torch.zeros(0, self.width), *(self.known[name][None] for name in names)]
        return send(torch.cat(rows), self.device)
