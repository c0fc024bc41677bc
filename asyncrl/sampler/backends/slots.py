"""The interface that the sampler needs from every env backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.core.checks import Mismatch
from asyncrl.core.spaces import require_parts
from asyncrl.sampler.backends.infos import BUILT_IN, SUCCESS, EpisodeLog, Found
from asyncrl.sampler.backends.masks import NO_MASK, REMEDY, ActionMask, info_mask
from asyncrl.sampler.backends.normalizers import Normalizers, meter_rewards, normalizers_in
from asyncrl.sampler.backends.offers import offered_mask
from asyncrl.sampler.backends.roles import Role
from asyncrl.sampler.backends.wrappers import layers
from asyncrl.sampler.layout import Layout, fixed_size, paths_in

Seed: TypeAlias = int | list[int | None] | None
Info: TypeAlias = dict[str, Any]
# What a rollout keeps of an info: the logged values of finished episodes, and (key, slots, values) for `info_keys`.
InfoValues: TypeAlias = tuple[tuple[np.ndarray, np.ndarray] | None, list[tuple[str, int | np.ndarray, Any]]]
RESULT = "asyncrl/result"  # Under this key, a game that has ended gives the slots that never moved, and all returns.


@dataclass(frozen=True)
class Options:
    """What training asks of any backend."""

    batched: bool = False  # each worker calls its first factory as factory(num_envs=k)
    strict: bool = False  # pads variable-size observations, and refuses values that a network cannot take
    max_items: int = 0  # With `strict`, they are padded to this length, or at 0 left out.
    ignore_keys: tuple[str, ...] = ()  # With `strict`, these parts of an observation are left out.
    mask: str = ""  # obs:KEY, info:KEY, method:NAME or none; a game's may also be in its observations or first infos
    inspects: bool = False  # Any env is searched for a mask, unless `mask` names one, and for a frame stack.
    timed: bool = False  # Each reset and step is timed.
    probing: bool = False  # The env is played only to learn about it, so a mask in its info is noted and not refused.
    info_last: tuple[str, ...] = ()  # info keys whose last value an episode logs, as "info/KEY"; dots nest
    info_sum: tuple[str, ...] = ()  # info keys whose sum over an episode is logged in the same way
    max_episode_steps: int | None = None  # truncates an episode at this length
    teams: bool = False  # allows a game's agents to have unequal spaces, and makes each game report its RESULT
    game_state: bool = False  # adds a game's `state()` to each observation, as the ring's last leaf

    @property
    def logged(self) -> list[str]:
        """The keys that an episode may log, in the order of an EpisodeLog."""
        return [*(f"info/{key}" for key in (*self.info_last, *self.info_sum)), *BUILT_IN]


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
    normalizers: tuple[str, ...] = ()  # the names of the statistics that its wrappers keep
    atari: bool = False  # a batch of Atari games, however it was built

    def require_same(self, other: "Traits", numbers: tuple[int, int]) -> None:
        for name in ("observation_space", "action_space", "agents", "mask", "autoreset_mode", "roles", "normalizers"):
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
    life_lost = False  # The last episode ended with a lost life, so the game and its score carry on.
    info_keys: Sequence[str] = ()  # the keys of each step's info that a rollout records
    seen_mask = ""  # While probing, the source of a mask that an info has had.
    terminal_obs = False  # A rollout wants the last observations of terminated episodes, as of truncated ones.

    def __init__(self, env: Any, options: Options, num_slots: int = 1) -> None:
        self.env = env
        self.options = options
        self.num_slots = num_slots
        self.log = EpisodeLog(options.info_last, options.info_sum, num_slots)
        self.log.is_used |= bool(options.max_episode_steps)

    def prepare(self, layout: Layout) -> None:
        """Take the pool's layout. It is called once, before the first reset."""
        self.layout = layout
        self.mask = ActionMask(self.traits.mask, layout, self.traits.action_space) if self.traits.mask else None
        self.watches_infos = self.options.probing or (self.options.inspects and not (self.options.mask or self.mask))

    def adopt_wrappers(self, normalizers: Normalizers) -> None:
        """Let gymnasium's normalising wrappers share statistics, and keep their rewards out of reported returns."""
        found = normalizers_in(self.env)
        if found and self.traits.names:
            text = "Remove it: the settings normalize_obs and normalize_returns do the same for each team."
            raise Mismatch(f"a {type(found[0].wrapper).__name__} inside a game cannot be shared or saved. {text}")
        self.traits = self.traits._replace(normalizers=normalizers.adopt(found))
        if not self.traits.atari:  # The emulator itself gives those scores.
            self.log.is_used |= meter_rewards(found, partial(self.log.count, "return"))

    def as_seen(self, *spaces: gym.Space) -> list[gym.Space]:
        """Return the observation spaces of an env, or of a game's roles, as the ring carries them."""
        options = self.options
        require_parts(options.ignore_keys, (path for space in spaces for path in paths_in(space)), "ignore_keys")
        return [fixed_size(x, options.max_items, options.ignore_keys) if options.strict else x for x in spaces]

    def mask_for(self, observation_space: gym.Space, action_space: gym.Space) -> str:
        """Return the source of the mask to obey, or ""."""
        if self.options.mask == NO_MASK:
            return ""
        # The search may add the very method that the options name.
        offered = offered_mask(self.env, observation_space, action_space) if self.options.inspects else ""
        return self.options.mask or offered

    def watch(self, info: Info) -> None:
        """Look for a mask in an info, of an env that is played without one."""
        if not (source := info_mask(info)):
            return
        self.seen_mask = source
        if not self.options.probing:
            text = f"which it lacked when the run began. Start a run with mask={source}"
            raise Mismatch(f"its info has an action mask, {text if self.layout.choices else 'but Box actions'}{REMEDY}")

    @abstractmethod
    def find(self, info: Any, key: str) -> Iterator[Found]:
        """Yield the values of a key in a step's info, for the slots whose transition the step completed."""

    def report(self, info: Any, finished: Sequence[int] | np.ndarray) -> InfoValues | None:
        logs_success = len(finished) and self.options.strict and SUCCESS not in self.log.keys
        has_success = logs_success and self.log.add_success(self.find(info, SUCCESS), finished)
        logged = self.log.take(finished) if len(finished) and (self.log.is_used or has_success) else None
        picked = [(key, *found) for key in self.info_keys for found in self.find(info, key)]
        return (logged, picked) if logged or picked else None

    def seed_from(self, seeds: list[int | None]) -> Seed:
        """Turn a seed for each slot into the `seed` argument of the env's `reset`."""
        return seeds[0]

    def who(self, number: int, slot: int | None) -> str:
        """Name the env, or one of its slots, for an error message. `number` is the index of the env's factory."""
        return f"env {number}"

    def _owners(self, name: str) -> Iterator[Any]:
        """Yield the layers that have an attribute, outermost first, and last the unwrapped env in any case."""
        yield from (env for env in layers(self.env) if name in dir(env))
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
    life_lost: np.ndarray | None = None  # These have terminated, but their games and scores carry on.


class MultiSlotBackend(Backend):
    """A backend that steps its slots together. Each `reset` and `step` brings `obs` and `acting` up to date."""

    is_batch = True
    obs: list[np.ndarray]  # [num_slots, ...] for each of the ring's leaves
    acting: np.ndarray

    @abstractmethod
    def reset(self, chosen: np.ndarray, seed: Seed = None, options: dict[str, Any] | None = None) -> Info:
        """Reset the `chosen` slots, and return a batched info."""

    @abstractmethod
    def step(self, actions: list[np.ndarray], rollout: bool) -> Step:
        """Step with the actions' leaves. In a rollout, the backend itself resets the slots that need it."""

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
