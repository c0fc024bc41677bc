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


def doorkey(size: int = 5) -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(f"MiniGrid-DoorKey-{size}x{size}-v0"))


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


class Drawn(gym.ObservationWrapper):
    """Pendulum as a grey picture of 32×32 pixels, which shows its angle and not its speed."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self.observation_space = gym.spaces.Box(0, 255, (32, 32), np.uint8)
        self.down, self.right = np.mgrid[-15.5:16, -15.5:16]

    def observation(self, obs: np.ndarray) -> np.ndarray:
        along, across = self.right * obs[1] - self.down * obs[0], self.right * obs[0] + self.down * obs[1]
        distances = np.hypot(along - along.clip(0, 12), across)
        return (255 * (distances - 1).clip(0, 1)).astype(np.uint8)


class Control(gym.Env):
    """A task of the DeepMind Control suite, such as "cheetah-run", from its states. An action lasts two steps."""

    def __init__(self, task: str) -> None:
        from dm_control import suite

        self.simulator = suite.load(*task.split("-"))
        actions = self.simulator.action_spec()
        self.action_space = gym.spaces.Box(np.float32(actions.minimum), np.float32(actions.maximum))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.simulator.task.random.seed(self.np_random.integers(2**31))
        return _joined(self.simulator.reset().observation), {}

    def step(self, action: np.ndarray) -> Any:
        steps = [self.simulator.step(action) for _ in range(2)]
        return _joined(steps[-1].observation), sum(step.reward for step in steps), False, steps[-1].last(), {}


def _joined(parts: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(list(parts.values()), axis=None, dtype=np.float32)
