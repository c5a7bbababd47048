"""An exponential moving average of the weights (EMA), which checkpoints hold in their place."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

WARM_UP = 10  # the decay starts low, or the first weights would linger for thousands of steps


class WeightAverage:
    """It starts from the weights as they are. With a `decay` of 0 there is none."""

    def __init__(self, weights: Sequence[torch.Tensor], decay: float) -> None:
        self.decay = decay
        self.weights = [weight.detach() for weight in weights]
        self.means = [weight.clone() for weight in self.weights] if decay else []

    def update(self, steps_done: int) -> None:
        if self.means:
            decay = min(self.decay, steps_done / (steps_done + WARM_UP))
            torch._foreach_lerp_(self.means, self.weights, 1 - decay)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[list[torch.Tensor]]:
        """Gives the trained weights that it stands in for."""
        trained = [weight.to("cpu", copy=True) for weight in self.weights] if self.means else []
        self.set_weights(self.means)
        try:
            yield trained
        finally:
            self.set_weights(trained)

    def set_weights(self, values: Sequence[torch.Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True) if values else ():
            weight.copy_(value)
