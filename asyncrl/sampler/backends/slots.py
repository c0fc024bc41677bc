"""What the sampler asks of every backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.core.checks import Mismatch
from asyncrl.sampler.backends.infos import EpisodeLog, Found
from asyncrl.sampler.backends.masks import ActionMask
from asyncrl.sampler.layout import Layout

Seed: TypeAlias = int | list[int | None] | None
# For the collector: the logged values of the episodes that finished, and (key, slots, values) for its info keys.
Report: TypeAlias = tuple[tuple[np.ndarray, np.ndarray] | None, list[tuple[str, int | np.ndarray, Any]]]


@dataclass(frozen=True)
class Options:
    """What training asks of any backend."""

    batched: bool = False  # each worker calls its first factory as factory(num_envs=k)
    strict: bool = False  # leaves out variable-size observations, and refuses values that a network cannot take
    mask: str = ""  # where the action mask is: obs:KEY, info:KEY or method:NAME
    info_last: tuple[str, ...] = ()  # an episode gets the last value of each, as "info/KEY"; dots go into dicts
    info_sum: tuple[str, ...] = ()  # likewise, the sum
    max_episode_steps: int | None = None  # truncates an episode, which then has "cut": 1.0

    @property
    def logged(self) -> list[str]:
        """The keys that an episode may have besides its return and length, in the order of an EpisodeLog."""
        return [f"info/{key}" for key in (*self.info_last, *self.info_sum)] + ["cut"] * bool(self.max_episode_steps)


class Traits(NamedTuple):
    """What the envs of one pool have in common."""

    observation_space: gym.Space
    action_space: gym.Space
    metadata: dict[str, Any]
    render_mode: str | None
    mask: str
    agents: int = 1  # slots for each factory
    can_be_absent: bool = False
    holds: bool = False  # a move's outcome may come some steps later
    autoreset_mode: AutoresetMode | None = None  # if the backend has only one

    def require_same(self, other: "Traits", numbers: tuple[int, int]) -> None:
        for name in ("observation_space", "action_space", "agents", "mask", "autoreset_mode"):
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours != theirs:
                what = "number of agents" if name == "agents" else name
                raise Mismatch(f"the {what} of env {numbers[1]} is {theirs}, but that of env {numbers[0]} is {ours}")


class Backend(ABC):
    """One env object, behind `num_slots` consecutive slots. Only its worker calls it."""

    traits: Traits
    is_batch = False
    num_slots = 1
    goes_on = False  # true if the last ending cut the learner's episode, but not the one that is scored
    # What the collector wants besides the usual:
    info_keys: Sequence[str] = ()
    terminal_obs = False

    def __init__(self, env: Any, options: Options) -> None:
        self.env = env
        self.options = options

    def prepare(self, layout: Layout) -> None:
        """Called once, before the first reset."""
        self.layout = layout
        self.mask = ActionMask(self.traits.mask, layout, self.traits.action_space) if self.traits.mask else None
        self.log = EpisodeLog(self.options.info_last, self.options.info_sum, self.num_slots)

    @abstractmethod
    def find(self, info: Any, key: str) -> Iterator[Found]:
        """The values of a key in a step's info, for the slots whose transition the step completed."""

    @abstractmethod
    def first_info(self) -> dict[str, Any]:
        """Resets the env, and returns an info."""

    def report(self, info: Any, finished: Sequence[int] | np.ndarray) -> Report | None:
        logged = self.log.take(finished) if len(finished) and self.options.logged else None
        picked = [(key, *found) for key in self.info_keys for found in self.find(info, key)]
        return (logged, picked) if logged or picked else None

    def seed_from(self, seeds: list[int | None]) -> Seed:
        """What to reset the env with, given a seed for each slot."""
        return seeds[0]

    def who(self, number: int, slot: int | None) -> str:
        """For an error. `number` is that of the env's factory."""
        return f"env {number}"

    def _owner(self, name: str) -> Any:
        """The outermost wrapper that has the attribute, or else the env itself."""
        env = self.env
        while name not in dir(env) and "env" in getattr(env, "__dict__", ()):
            env = env.env
        return env if name in dir(env) else env.unwrapped

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        value = getattr(self._owner(name), name)
        return [value(*args, **kwargs) if callable(value) else value]

    def set_attr(self, name: str, values: Any) -> None:
        """A list has one value for each of this backend's factories."""
        setattr(self._owner(name), name, values[0] if isinstance(values, list) else values)


class Step(NamedTuple):
    """The first four are [num_slots]: float64, then bool."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    present: np.ndarray
    info: dict[str, Any] | Report | None  # batched as gymnasium does it, or in a rollout a Report
    finals: tuple[np.ndarray, list[np.ndarray]] | None = None  # slots that ended, and their last observations


class Batch(Backend):
    """A backend that steps its slots together. Each `reset` and `step` brings `obs` and `acting` up to date."""

    is_batch = True
    obs: list[np.ndarray]  # [num_slots, ...] for each of the ring's leaves
    acting: np.ndarray

    @abstractmethod
    def reset(self, chosen: np.ndarray, seed: Seed = None, options: dict[str, Any] | None = None) -> dict[str, Any]:
        """Resets the `chosen` slots, and returns a batched info."""

    @abstractmethod
    def step(self, actions: list[np.ndarray], rollout: bool) -> Step:
        """Takes the actions' leaves. In a rollout no slot is left waiting for a call of `reset`."""

    def wanted_finals(self, terminated: np.ndarray, truncated: np.ndarray) -> np.ndarray:
        return np.flatnonzero(terminated | truncated if self.terminal_obs else truncated & ~terminated)


def as_reward(value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise Mismatch(f"its reward must be one number, got {value!r:.80}")
    return float(array.item())


def reset_result(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Mismatch("its reset must return (observation, info)")
    return result[0], result[1]


def step_result(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise Mismatch("its step must return (observation, reward, terminated, truncated, info)")
    return tuple(result)
