"""The search for a sparse reward, with noise that depends on the state (Rückstieß et al. 2008).

Noise that is new at every step cancels out before it has moved a body far. Noise that is a random linear function of
the observation can push in time with a body's swing, and so reach states that no random walk does. It is too strong to
learn a skill with, so it gives way to ordinary noise as soon as the rewards have something to teach.
"""

import numpy as np
from torch import nn

from asyncrl.core.rollout import Rollout, rounds

STRENGTH = 3.0  # The noise's standard deviation, which takes most actions to a bound.
LONGEST = 256  # A slot keeps its function for n steps, up to this many, with a probability in proportion to 1 / n.
LIMIT = 3.0  # A standardised observation is clipped here.
MOST_INPUTS = 512  # The noise does not depend on a leaf with more numbers than this, such as a picture.


class Search(nn.Module):
    """Searches until the envs' rewards have changed `changes` times, which dense ones do within a rollout."""

    def __init__(self, slots: int, sizes: list[int], width: int, changes: int, seed: int) -> None:
        super().__init__()
        self._changes_left = changes
        self._rng = np.random.default_rng([seed, LONGEST])
        self._leaves = [index for index, size in enumerate(sizes) if size <= MOST_INPUTS]
        inputs = sum(sizes[index] for index in self._leaves)
        self._weights = np.zeros((slots, width, 1 + inputs), np.float32)
        self._steps_left = np.zeros(slots, np.int64)
        self._last_rewards = np.full(slots, np.nan)
        self._count = 0
        self._sums = np.zeros((2, inputs))  # These are of the observations so far, and of their squares.

    def get_extra_state(self) -> int:
        return self._changes_left

    def set_extra_state(self, changes_left: int) -> None:
        self._changes_left = changes_left

    def note(self, rollout: Rollout) -> None:
        """Count the changes of reward. A termination is a change to 0."""
        if self._changes_left <= 0:
            return
        for span in rounds(rollout):
            slots = rollout.slots[span]
            for t, rewards in enumerate(rollout.rewards[:, span]):
                present, last = rollout.present[t, span], self._last_rewards[slots]
                changed = (abs(rewards - last) > 0) | (rollout.terminated[t, span] & (rewards != 0))
                self._changes_left -= int((changed & present).sum())
                self._last_rewards[slots] = np.where(present, rewards, last)

    def draw(self, slots: np.ndarray, obs: list[np.ndarray]) -> np.ndarray:
        """Return the [N, width] noise for the next step of these slots."""
        if self._changes_left <= 0:
            return self._rng.standard_normal((len(slots), self._weights.shape[1]), np.float32)
        renewed = slots[self._steps_left[slots] == 0]
        self._weights[renewed] = self._rng.standard_normal((len(renewed), *self._weights.shape[1:]), np.float32)
        self._steps_left[renewed] = LONGEST ** self._rng.random(len(renewed))
        self._steps_left[slots] -= 1
        return STRENGTH * np.einsum("nwi,ni->nw", self._weights[slots], self._features(obs))

    def _features(self, obs: list[np.ndarray]) -> np.ndarray:
        """Return a 1 and the standardised observation, as a vector of length 1 for each slot."""
        rows = len(obs[0])
        x = np.concatenate([np.zeros((rows, 0)), *(obs[index].reshape(rows, -1) for index in self._leaves)], 1)
        self._count += rows
        self._sums += x.sum(0), np.square(x).sum(0)
        mean, square = self._sums / self._count
        x = ((x - mean) / np.sqrt(abs(square - mean**2) + 1e-12)).clip(-LIMIT, LIMIT)
        features = np.concatenate([np.ones((rows, 1)), x], 1)
        return (features / np.linalg.norm(features, axis=1, keepdims=True)).astype(np.float32)
