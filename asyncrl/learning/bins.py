"""A critic that classifies: it gives probabilities over bins of value (Farebrother et al. 2024)."""

import math

import torch
from torch import Tensor, nn

LIMIT = 20.0  # The outermost bins stand for about this many root mean squares of the return.
SPREAD = 0.75  # A target is smoothed by a Gaussian whose deviation is this many bins.


class Bins(nn.Module):
    """The bins are evenly spaced in asinh of the value, so they are narrow near 0 and still reach a rare large return.

    With one bin, the critic's output is the value itself, and its loss is the squared error.
    """

    places: Tensor
    values: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        reach = math.asinh(LIMIT)
        self.deviation = SPREAD * 2 * reach / max(count - 1, 1)
        places = torch.linspace(-reach, reach, count)
        self.register_buffer("places", places, persistent=False)
        # Smoothing raises the mean of sinh by this factor, which bootstrapping would compound.
        self.register_buffer("values", places.sinh() / math.exp(self.deviation**2 / 2), persistent=False)

    def mean(self, outputs: Tensor) -> Tensor:
        """Maps [..., count] outputs to [...] values."""
        return outputs.squeeze(-1) if self.count == 1 else (outputs.softmax(-1) * self.values).sum(-1)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the [..., N] losses of [..., N, count] outputs."""
        if self.count == 1:
            return (outputs.squeeze(-1) - targets).square()
        return -(self.smoothed(targets) * outputs.log_softmax(-1)).sum(-1)

    def smoothed(self, targets: Tensor) -> Tensor:
        distances = (self.places - targets.clamp(-LIMIT, LIMIT).asinh()[:, None]) / self.deviation
        return (-0.5 * distances.square()).clamp(min=-30).softmax(1)  # Less would give denormals, which are slow.
