"""A value as the mean of a histogram, learnt by cross-entropy with a blurred target (Farebrother et al. 2024).

Under a squared error, one rare surprise such as a fall outweighs all the rest of its batch. Here every target pulls
about equally hard, and the histogram's mean still counts the surprise in full.
"""

import math

import torch
from torch import Tensor, nn

LIMIT = 12.0  # The bins reach this far on both sides of 0, which holds the largest normalised reward.
BLUR = 0.75  # A target is spread with this standard deviation, in bins.
FAINTEST = -30.0  # No bin of a target gets a lower logit, since denormal numbers are slow.


class Histogram(nn.Module):
    """The bins are evenly spaced in asinh(value), so they are finest where most normalised values lie."""

    places: Tensor
    values: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.blur = BLUR * 2 * math.asinh(LIMIT) / (bins - 1)
        places = torch.linspace(-math.asinh(LIMIT), math.asinh(LIMIT), bins)
        self.register_buffer("places", places, persistent=False)
        # Blurring raises the mean of sinh by this factor, which bootstrapping would compound.
        self.register_buffer("values", places.sinh() / math.exp(self.blur**2 / 2), persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        return (logits.softmax(-1) * self.values).sum(-1)

    def spread(self, targets: Tensor) -> Tensor:
        """Return the [N, bins] probabilities whose means are the [N] targets."""
        distances = (self.places - targets.clamp(-LIMIT, LIMIT).asinh()[:, None]) / self.blur
        return (-0.5 * distances.square()).clamp(min=FAINTEST).softmax(-1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -(self.spread(targets) * logits.log_softmax(-1)).sum(-1)
