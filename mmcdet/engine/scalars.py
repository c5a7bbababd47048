"""A step's losses and diagnostics. They stay on the device until they are logged."""

import math
from collections.abc import Sequence

import torch

from mmcdet.utils.errors import UserError

FILES_NAMED = 64


class Diverged(UserError):
    """A loss or gradient is not finite. The weights are still those of the step before."""


class Scalars:
    def __init__(self, title: str) -> None:
        self.title = title
        self.on_host: dict[str, float] = {}
        self._values: dict[str, torch.Tensor] = {}
        self._files: dict[str, Sequence[str]] = {}

    def add(self, name: str, value: torch.Tensor, files: Sequence[str] = ()) -> None:
        """With `files`, the value must be finite, and those images are named if it is not."""
        self._values[name] = value.detach().float()
        self._files[name] = files

    def read(self) -> dict[str, float]:
        """Waits for the device."""
        numbers = torch.stack(list(self._values.values())).tolist()
        values = dict(zip(self._values, numbers, strict=True))
        for name, files in self._files.items():
            if files and not math.isfinite(values[name]):
                more = [f"and {len(files) - FILES_NAMED} more"] * (len(files) > FILES_NAMED)
                raise Diverged(
                    f"{self.title}: {name} is {values[name]}, on these images:"
                    + "".join(f"\n  {file}" for file in [*files[:FILES_NAMED], *more])
                    + "\nThe last checkpoint is intact. Check their annotations, or lower "
                    "SOLVER.BASE_LR, and go on with --resume."
                )
        return {name: v for name, v in values.items() if math.isfinite(v)} | self.on_host
