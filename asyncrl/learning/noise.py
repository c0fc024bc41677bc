"""Exploration noise that is held for several steps, as in εz-greedy (Dabney et al. 2021).

Noise that is new at every step cancels out before it has moved a body far. Each single step's noise is still a standard
normal here, so the actions keep the policy's distribution. Where every step's reward tells one action from another, new
noise teaches more, so it is held only once some env has had a whole rollout of equal rewards.
"""

import numpy as np


class HeldNoise:
    """Each slot keeps its noise for n steps, up to `longest`, with a probability in proportion to 1 / n²."""

    def __init__(self, slots: int, width: int, longest: int, seed: int) -> None:
        self._rng = np.random.default_rng([seed, longest])
        self._noise = np.zeros((slots, width), np.float32)
        self._ages = np.zeros(slots, np.int64)
        self._is_sparse = False
        weights = np.arange(1, longest + 1) ** -2.0
        # By its age, the chance that a noise ends now. At an age of 0 there is none yet.
        self._hazards = np.concatenate([[1], weights / weights[::-1].cumsum()[::-1]])

    def note(self, rewards: np.ndarray) -> None:
        """Take a rollout's [T, B] rewards into account."""
        self._is_sparse = self._is_sparse or bool((rewards == rewards[0]).all(0).any())

    def draw(self, slots: np.ndarray) -> np.ndarray:
        """Return the [N, width] noise for the next step of these slots."""
        renewed = slots[self._rng.random(len(slots)) < self._hazards[self._ages[slots]]] if self._is_sparse else slots
        self._noise[renewed] = self._rng.standard_normal((len(renewed), self._noise.shape[1]), np.float32)
        self._ages[renewed] = 0
        self._ages[slots] += 1
        return self._noise[slots]
