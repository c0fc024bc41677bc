"""Action distributions. A *choice* is [N, K] in the distribution's own terms; `action` turns it into the env's.

Acting works on numpy arrays, where a call costs least; losses work on tensors.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.algos import _cnet
from asyncrl.algos.inputs import Space

ILLEGAL = -1e9  # a logit, or a Q-value, that is never chosen; -inf would make the entropy NaN
BOUND_WEIGHT = 0.01
HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Categorical(nn.Module):
    """K independent choices, for Discrete, MultiDiscrete and MultiBinary. Outputs are their logits, end to end."""

    index: Tensor
    padding: Tensor
    starts: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.counts, self.shape, self.dtype = space["counts"], tuple(space["shape"]), space["dtype"]
        self.size, self.ragged = sum(self.counts), len(set(self.counts)) > 1
        counts, places = np.array(self.counts)[:, None], np.arange(max(self.counts))
        self._index = counts.cumsum(0) - counts + np.minimum(places, counts - 1)
        self._padding = np.where(places < counts, 0, ILLEGAL).astype(np.float32)
        self._starts = np.array(space["starts"])
        for name in ("index", "padding", "starts"):
            self.register_buffer(name, torch.tensor(getattr(self, f"_{name}")), persistent=False)

    def _split(self, logits: Tensor) -> Tensor:
        return logits[:, self.index] + self.padding if self.ragged else logits.view(-1, *self.index.shape)

    def log_prob_and_entropy(self, logits: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self._split(logits).log_softmax(-1)
        return log_probs.gather(-1, choices[..., None]).sum((1, 2)), -(log_probs.exp() * log_probs).sum((1, 2))

    def penalty(self, logits: Tensor) -> float:
        return 0.0

    def best_action(self, logits: Tensor) -> Tensor:
        return (self._split(logits).argmax(-1) + self.starts).view(-1, *self.shape)

    def sample(self, logits: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        rows, parts = len(logits), len(self.counts)
        if self.ragged:
            logits = logits[:, self._index] + self._padding
        logits = np.ascontiguousarray(logits).reshape(rows * parts, -1)
        choices, log_probs = _cnet.sample_categorical(logits, rng.random(len(logits)))
        return choices.reshape(rows, parts), log_probs if parts == 1 else log_probs.reshape(rows, parts).sum(1)

    def action(self, choices: np.ndarray) -> np.ndarray:
        return (choices + self._starts).astype(self.dtype, copy=False).reshape(-1, *self.shape)


class Gaussian(nn.Module):
    """For Box. Outputs are the means, then the log deviations. Choices of -1 and 1 map to the space's bounds."""

    bounds: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.shape, self.dtype, self.size = tuple(space["shape"]), space["dtype"], math.prod(space["shape"])
        low, high = (np.broadcast_to(space[side], self.shape).astype(float).ravel() for side in ("low", "high"))
        bounded = (np.abs(low) < 1e6) & (np.abs(high) < 1e6)  # some envs write "no bound" as the largest float
        start, end = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self._bounds = np.stack([(end + start) / 2, (end - start) / 2, low, high, BOUND_WEIGHT * bounded])
        self.register_buffer("bounds", torch.tensor(self._bounds).float(), persistent=False)
        self.log_std = nn.Parameter(torch.zeros(self.size))

    def log_prob_and_entropy(self, outputs: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, 1)
        spread = (log_std + HALF_LOG_TAU).sum(1)
        return -0.5 * ((choices - mean) * (-log_std).exp()).square().sum(1) - spread, spread + 0.5 * self.size

    def penalty(self, outputs: Tensor) -> Tensor:
        """A mean far beyond a bound has every sample clipped alike, so no gradient would ever bring it back."""
        return (self.bounds[4] * (outputs[:, : self.size].abs() - 1).relu().square()).sum(1).mean()

    def best_action(self, outputs: Tensor) -> Tensor:
        centre, reach, low, high, _ = self.bounds
        return (centre + reach * outputs[:, : self.size]).clamp(low, high).view(-1, *self.shape)

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        mean, log_std = outputs[:, : self.size], outputs[:, self.size :]
        noise = rng.standard_normal(mean.shape, np.float32)
        return mean + np.exp(log_std) * noise, -(0.5 * noise * noise + log_std + HALF_LOG_TAU).sum(1)

    def action(self, choices: np.ndarray) -> np.ndarray:
        centre, reach, low, high, _ = self._bounds
        return np.minimum(np.maximum(centre + reach * choices, low), high).astype(self.dtype).reshape(-1, *self.shape)


def epsilon_greedy(q: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    """[N, 1] choices from [N, actions] values. Exploration is uniform over the legal actions."""
    choices = q.argmax(1)
    explore = rng.random(len(q)) < epsilon
    if explore.any():
        choices[explore] = (rng.random(q[explore].shape) + (q[explore] > ILLEGAL / 2)).argmax(1)
    return choices[:, None]


def distribution_for(space: Space) -> Categorical | Gaussian:
    if "counts" in space:
        return Categorical(space)
    if space["kind"] == "Box" and space["dtype"].startswith("float"):
        return Gaussian(space)
    kind = f"Box of {space['dtype']}" if space["kind"] == "Box" else space["kind"]
    raise ValueError(f"cannot learn actions that are a {kind}: use Discrete, MultiDiscrete, MultiBinary or a float Box")
