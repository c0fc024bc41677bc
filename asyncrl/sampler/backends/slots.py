"""The interface that the sampler needs from every env backend."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.core.checks import Mismatch
from asyncrl.sampler.backends.infos import FLAGS, EpisodeLog, Found
from asyncrl.sampler.backends.masks import ActionMask
from asyncrl.sampler.backends.roles import Role
from asyncrl.sampler.layout import Layout

Seed: TypeAlias = int | list[int | None] | None
Info: TypeAlias = dict[str, Any]
# What a rollout keeps of an info: the logged values of finished episodes, and (key, slots, values) for `info_keys`.
InfoValues: TypeAlias = tuple[tuple[np.ndarray, np.ndarray] | None, list[tuple[str, int | np.ndarray, Any]]]
RESULT = "asyncrl/result"  # Under this key, a game that has ended gives the slots that never moved, and all returns.


@dataclass(frozen=True)
class Options:
    """What training asks of any backend."""

    batched: bool = False  # each worker calls its first factory as factory(num_envs=k)
    strict: bool = False  # leaves out variable-size observations, and refuses values that a network cannot take
    mask: str = ""  # where the action mask is: obs:KEY, info:KEY or method:NAME
    info_last: tuple[str, ...] = ()  # info keys whose last value an episode logs, as "info/KEY"; dots nest
    info_sum: tuple[str, ...] = ()  # info keys whose sum over an episode is logged in the same way
    max_episode_steps: int | None = None  # truncates an episode at this length, and makes episodes log their FLAGS
    teams: bool = False  # allows a game's agents to have unequal spaces, and makes each game report its RESULT
    game_state: bool = False  # adds a game's `state()` to each observation, as the ring's last leaf

    @property
    def logged(self) -> list[str]:
        """The keys that an episode may have besides its return and length, in the order of an EpisodeLog."""
        keys = [f"info/{key}" for key in (*self.info_last, *self.info_sum)]
        return [*keys, *FLAGS] if self.max_episode_steps else keys


class Traits(NamedTuple):
    """What the envs of one pool have in common."""

    observation_space: gym.Space
    action_space: gym.Space
    metadata: dict[str, Any]
    render_mode: str | None
    mask: str
    agents: int = 1  # the number of slots that one factory's env fills
    can_be_absent: bool = False
    holds: bool = False  # a move's outcome may come some steps later, as in a turn-based game
    autoreset_mode: AutoresetMode | None = None  # None if the backend supports every mode
    names: tuple[str, ...] = ()  # a game's possible agents
    roles: tuple[Role, ...] = ()  # and the role of each

    def require_same(self, other: "Traits", numbers: tuple[int, int]) -> None:
        for name in ("observation_space", "action_space", "agents", "mask", "autoreset_mode", "roles"):
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours != theirs:
                what = "number of agents" if name == "agents" else name
                raise Mismatch(f"the {what} of env {numbers[1]} is {theirs}, but that of env {numbers[0]} is {ours}")


class Backend(ABC):
    """Presents one env object as `num_slots` consecutive slots. Only the env's own worker calls it."""

    traits: Traits
    is_batch = False
    in_place = False  # The env writes its results into the shared arrays that its backend's `lend` is given.
    num_slots = 1
    life_lost = False  # The last episode ended with a lost life, so the game and its score carry on.
    info_keys: Sequence[str] = ()  # the keys of each step's info that a rollout records
    terminal_obs = False  # A rollout wants the last observations of terminated episodes, as of truncated ones.

    def __init__(self, env: Any, options: Options) -> None:
        self.env = env
        self.options = options

    def prepare(self, layout: Layout) -> None:
        """Takes the pool's layout. It is called once, before the first reset."""
        self.layout = layout
        self.mask = ActionMask(self.traits.mask, layout, self.traits.action_space) if self.traits.mask else None
        self.log = EpisodeLog(self.options.info_last, self.options.info_sum, self.num_slots)

    @abstractmethod
    def find(self, info: Any, key: str) -> Iterator[Found]:
        """Yields the values of a key in a step's info, for the slots whose transition the step completed."""

    @abstractmethod
    def first_info(self) -> Info:
        """Resets the env and returns its info, to show which keys it has."""

    def report(self, info: Any, finished: Sequence[int] | np.ndarray) -> InfoValues | None:
        logged = self.log.take(finished) if len(finished) and self.options.logged else None
        picked = [(key, *found) for key in self.info_keys for found in self.find(info, key)]
        return (logged, picked) if logged or picked else None

    def seed_from(self, seeds: list[int | None]) -> Seed:
        """Turns a seed for each slot into the `seed` argument of the env's `reset`."""
        return seeds[0]

    def who(self, number: int, slot: int | None) -> str:
        """Names the env, or one of its slots, for an error message. `number` is the index of the env's factory."""
        return f"env {number}"

    def _layers(self) -> Iterator[Any]:
        """Yields the env's wrappers, outermost first, and then the env. A simulator inside that is not included."""
        kinds: list[type] = [gym.vector.VectorEnv]
        if pettingzoo := sys.modules.get("pettingzoo"):
            kinds += [pettingzoo.AECEnv, pettingzoo.ParallelEnv]
        env = self.env
        while isinstance(env, tuple(kinds)):
            yield env
            env = vars(env).get("aec_env", vars(env).get("env"))  # PettingZoo's conversions use either name.
        yield self.env.unwrapped

    def _owners(self, name: str) -> Iterator[Any]:
        """Yields the layers that have an attribute, outermost first, and last the unwrapped env in any case."""
        yield from (env for env in self._layers() if name in dir(env))
        yield self.env.unwrapped

    def get_attr(self, name: str) -> Any:
        return getattr(next(self._owners(name)), name)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        value = self.get_attr(name)
        return [value(*args, **kwargs) if callable(value) else value]

    def set_attr(self, name: str, value: object) -> None:
        for owner in self._owners(name):
            setattr(owner, name, value)
            if type(owner).__module__ != "pettingzoo.utils.conversions":  # These hold copies, as of render_mode.
                return


class Step(NamedTuple):
    """One step of a MultiSlotBackend. `rewards` is [num_slots] float64, and the three flags are [num_slots] bool."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    present: np.ndarray
    info: Info | InfoValues | None  # batched as gymnasium does it, or InfoValues in a rollout
    finals: tuple[np.ndarray, list[np.ndarray]] | None = None  # slots that ended, and their last observations


class MultiSlotBackend(Backend):
    """A backend that steps its slots together. Each `reset` and `step` brings `obs` and `acting` up to date."""

    is_batch = True
    obs: list[np.ndarray]  # [num_slots, ...] for each of the ring's leaves
    acting: np.ndarray

    @abstractmethod
    def reset(self, chosen: np.ndarray, seed: Seed = None, options: dict[str, Any] | None = None) -> Info:
        """Resets the `chosen` slots, and returns a batched info."""

    @abstractmethod
    def step(self, actions: list[np.ndarray], rollout: bool) -> Step:
        """Steps with the actions' leaves. In a rollout, the backend itself resets the slots that need it."""

    def wanted_finals(self, terminated: np.ndarray, truncated: np.ndarray) -> np.ndarray:
        return np.flatnonzero(terminated | truncated if self.terminal_obs else truncated & ~terminated)


def as_reward(value: object) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise Mismatch(f"its reward must be one number, got {value!r:.80}")
    return float(array.item())


def reset_result(result: object) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Mismatch("its reset must return (observation, info)")
    return result[0], result[1]


def step_result(result: object) -> tuple[Any, Any, Any, Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise Mismatch("its step must return (observation, reward, terminated, truncated, info)")
    return tuple(result)
