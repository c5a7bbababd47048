"""The norm of every layer that we train from scratch. It does not mix the images of a batch."""

import math

from torch import nn


def group_norm(channels: int) -> nn.GroupNorm:
    """32 groups, or fewer if they would be under 8 channels wide: that is 20x slower on a CPU."""
    return nn.GroupNorm(math.gcd(channels, min(32, max(channels // 8, 1))), channels)
