"""The workloads. Every contender gets the same ones."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

BATCHED = "batched CartPole"  # gymnasium's numpy one
IN_PLACE = "in-place CartPole"  # the example in C


class Free(gym.Env):
    """Costs nothing but its 4×84×84 observation, so that the transport is all there is to measure."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self) -> None:
        self.obs = np.ones(self.observation_space.shape, np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.obs, {}

    def step(self, action: int) -> Any:
        return self.obs, 0.0, False, False, {}


class Sleepy(gym.Wrapper):
    """CartPole that sleeps on some of its steps."""

    def __init__(self, seconds: float = 0.02, chance: float = 0.02) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.seconds, self.chance = seconds, chance

    def step(self, action: int) -> Any:
        if self.np_random.random() < self.chance:
            time.sleep(self.seconds)
        return self.env.step(action)


def make(name: str) -> gym.Env:
    return {"free": Free, "sleepy": Sleepy}.get(name, lambda: gym.make(name))()


def make_batch(name: str, num_envs: int) -> gym.vector.VectorEnv:
    if name == BATCHED:
        return gym.make_vec("CartPole-v1", num_envs, "vector_entry_point")
    from examples.c_cartpole import CartPoles

    return CartPoles(num_envs)


def lava() -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-LavaGapS7-v0"))


def random_actions(choices: int, count: int) -> Iterator[np.ndarray]:
    return itertools.cycle(list(np.random.default_rng(0).integers(choices, size=(997, count))))


def doorkey() -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))


def minatar(game: str = "breakout") -> gym.Env:
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)


def repeat_previous() -> gym.Env:
    from popgym.envs import RepeatPreviousEasy

    return RepeatPreviousEasy()


def repeat_first() -> gym.Env:
    from popgym.envs import RepeatFirstEasy

    return RepeatFirstEasy()


class Richest(gym.Env):
    """Ten times over, shows up to `most` points (x, y, worth), and pays 0.1 for the quadrant of the richest."""

    points = gym.spaces.Sequence(gym.spaces.Box(-np.inf, np.inf, (3,)), stack=True)
    observation_space = gym.spaces.Dict(entities=points, me=gym.spaces.Box(0, 1, (1,)))
    action_space = gym.spaces.Discrete(4)

    def __init__(self, most: int) -> None:
        self.most = most

    def deal(self) -> dict[str, np.ndarray]:
        count = self.np_random.integers(1, self.most, endpoint=True)
        self.shown = self.np_random.uniform(-1, 1, (count, 3)).astype(np.float32)
        return {"entities": self.shown, "me": np.zeros(1, np.float32)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.left = 10
        return self.deal(), {}

    def step(self, action: int) -> Any:
        x, y, _ = self.shown[self.shown[:, 2].argmax()]
        self.left -= 1
        return self.deal(), 0.1 * (action == 2 * (x > 0) + (y > 0)), not self.left, False, {}
