"""The vectors of class names, from a checkpoint or from a frozen encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from mmcdet.devices import send
from mmcdet.text.encoders import TextEncoder


@dataclass
class NameVectors:
    """Each name is encoded once, and the encoder is loaded only for that."""

    load_encoder: Callable[[], TextEncoder]
    device: torch.device
    known: dict[str, torch.Tensor]  # on the CPU
    width: int
    as_typed: bool = False  # or else names are spelt as in training

    @torch.no_grad()
    def __call__(self, names: Sequence[str]) -> torch.Tensor:
        """(names, width)"""
        if new := [name for name in dict.fromkeys(names) if name not in self.known]:
            encoder = self.load_encoder()
            encode = encoder.encode_phrases if self.as_typed else encoder.encode_names
            self.known.update(zip(new, encode(new).cpu(), strict=True))
        rows = [torch.zeros(0, self.width), *(self.known[name][None] for name in names)]
        return send(torch.cat(rows), self.device)
