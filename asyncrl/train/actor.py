"""The way to act: observations in, actions and what the learner will need out."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from asyncrl.algos.distributions import ILLEGAL, epsilon_greedy
from asyncrl.algos.policy import Policy

# (observation leaves and perhaps a mask, state, t, columns) -> (unmasked outputs, next state)
Forward = Callable[[list[np.ndarray], Any, int, Any], tuple[np.ndarray, Any]]


def cpu_forward(policy: Policy) -> Forward:
    if native := policy.on_arrays():
        return lambda obs, state, t, columns: (native(obs), None)

    @torch.no_grad()
    def forward(obs: list[np.ndarray], state: Any, t: int, columns: Any) -> tuple[np.ndarray, Any]:
        state = state if state is None else torch.from_numpy(state)
        features, state = policy.features([torch.from_numpy(x) for x in obs[: len(policy.inputs)]], state)
        return policy.outputs(features, None).numpy(), state if state is None else state.numpy()

    return forward


class Actor:
    """A collector's `act`. The learner keeps `version` and, for a value-based algorithm, `epsilon` up to date."""

    def __init__(self, policy: Policy, forward: Forward, envs: int, rng: np.random.Generator) -> None:
        self.forward, self.distribution, self.rng = forward, policy.distribution, rng
        self.masked, self.greedy = bool(policy.mask_source), policy.head != "actor-critic"
        self.states = np.zeros((envs, policy.state_size), np.float32) if policy.state_size else None
        self.version, self.epsilon, self.seconds = 0, 1.0, 0.0

    def __call__(self, obs: list[np.ndarray], columns: Any, first: np.ndarray, t: int) -> Any:
        start = time.perf_counter()
        extras: dict[str, np.ndarray] = {}
        if self.states is None:
            outputs, _ = self.forward(obs, None, t, columns)
        else:
            extras["state"] = self.states[columns] * ~first[:, None]
            outputs, extras["next_state"] = self.forward(obs, extras["state"], t, columns)
            self.states[columns] = extras["next_state"]
        if self.masked:
            outputs = np.where(obs[-1], outputs, np.float32(ILLEGAL))
        if self.greedy:
            extras["choice"] = epsilon_greedy(outputs, self.epsilon, self.rng)
        else:
            extras["choice"], extras["log_prob"] = self.distribution.sample(outputs, self.rng)
        extras["version"] = np.full(len(first), self.version)
        actions = self.distribution.action(extras["choice"])
        self.seconds += time.perf_counter() - start
        return [actions], extras
