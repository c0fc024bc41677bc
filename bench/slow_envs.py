"""Simulators that wait, as one behind a socket does. It imports nothing of asyncrl, so that any peer can use it."""

import time
from typing import Any

import gymnasium as gym
import numpy as np

# The mean seconds of a step, the sigma of its log-normal, the seconds of a reset, and the chance of a stall of 1 s.
DELAYS = {
    "none": (0, 0, 0, 0),
    "heavy tail": (0.002, 1, 0.3, 0.001),
    "long resets": (0.002, 0, 0.3, 0),
    "even": (0.01, 0, 0, 0),
}


class Delayed(gym.Wrapper):
    def __init__(self, env: gym.Env, delays: str, scale: float) -> None:
        super().__init__(env)
        self.mean, self.sigma, self.reset_seconds, self.stall_chance = DELAYS[delays]
        self.scale = scale
        self.generator = np.random.default_rng()

    def reset(self, **kwargs: Any) -> Any:
        time.sleep(self.scale * self.reset_seconds)
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        usual = self.mean * self.generator.lognormal(-(self.sigma**2) / 2, self.sigma)
        time.sleep(self.scale * (usual + (self.generator.random() < self.stall_chance)))
        return self.env.step(action)


class Signs(gym.Env):
    """Pays for naming the sign of the first of 8 numbers. An episode has 100 to 300 steps."""

    observation_space = gym.spaces.Box(-1, 1, (8,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.numbers = self.np_random.uniform(-1, 1, (self.np_random.integers(101, 301), 8)).astype(np.float32)
        self.t = 0
        return self.numbers[0], {}

    def step(self, action: int) -> Any:
        self.t += 1
        reward = float(action == (self.numbers[self.t - 1, 0] > 0))
        return self.numbers[self.t], reward, self.t == len(self.numbers) - 1, False, {}


class Echoes(Signs):
    """Pays for naming the sign that was shown two steps ago, which takes a memory. A whole episode can earn 1."""

    observation_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = super().reset(seed=seed)
        return np.sign(obs[:1]), info

    def step(self, action: int) -> Any:
        obs, _, *rest = super().step(action)
        is_right = self.t < 3 or action == (self.numbers[self.t - 3, 0] > 0)
        return np.sign(obs[:1]), (2.0 * is_right - 1) / (len(self.numbers) - 1), *rest


def make(task: str = "signs", delays: str = "heavy tail", scale: float = 1) -> gym.Env:
    env = {"signs": Signs, "echoes": Echoes}.get(task, lambda: gym.make(task))()
    return env if delays == "none" else Delayed(env, delays, scale)
