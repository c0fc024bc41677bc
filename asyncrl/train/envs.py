"""The env as a run sees it: Atari preprocessed, the action mask in the observation, the user's metrics summed."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial, reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl._csampler import EPISODE_METRICS
from asyncrl.algos.inputs import Space
from asyncrl.core.checks import Mismatch, unknown
from asyncrl.sampler.atari import atari_factory, is_atari
from asyncrl.sampler.factories import EnvLike, factory_for, find_spec
from asyncrl.sampler.host import Factory
from asyncrl.sampler.pool import Pool
from asyncrl.sampler.spaces import flatten
from asyncrl.train.settings import Settings
from asyncrl.train.spaces import describe


class Masked(gym.Wrapper):
    """Observations become (observation, mask), so a mask travels, and is kept at a truncation, like any leaf."""

    def __init__(self, env: gym.Env, source: str) -> None:
        super().__init__(env)
        self.kind, _, self.name = source.partition(":")
        self.counts = describe(env.action_space).get("counts", [])
        if not self.counts:
            raise Mismatch(f"its actions are {env.action_space}, which cannot be masked")
        if self.kind == "obs":
            paths = {".".join(map(str, leaf.path)): leaf.path for leaf in flatten(env.observation_space, "")[0]}
            if self.name not in paths:
                raise Mismatch(unknown("observation key", self.name, paths))
            self.path = paths[self.name]
        self.starts = np.cumsum(self.counts) - self.counts
        self.observation_space = gym.spaces.Tuple((env.observation_space, gym.spaces.MultiBinary(sum(self.counts))))

    def _mask(self, obs: Any, info: Mapping[str, Any]) -> np.ndarray:
        if self.kind == "info" and self.name not in info:
            raise Mismatch(f"its info has no action mask {self.name!r}; the keys are {list(info)}")
        if self.kind == "method":
            mask = self.env.get_wrapper_attr(self.name)()
        else:
            mask = info[self.name] if self.kind == "info" else reduce(getitem, self.path, obs)
        mask = np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)
        if len(mask) != sum(self.counts):
            raise Mismatch(f"its action mask has {len(mask)} entries for {sum(self.counts)} actions")
        if not np.logical_or.reduceat(mask, self.starts).all():
            raise Mismatch("its action mask is all false: no action is legal")
        return (mask != 0).view(np.int8)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return (obs, self._mask(obs, info)), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        try:
            mask = self._mask(obs, info)
        except Mismatch:
            if not (terminated or truncated):
                raise
            mask = np.ones(sum(self.counts), np.int8)  # no action follows an episode's end
        return (obs, mask), reward, terminated, truncated, info


class Metrics(gym.Wrapper):
    """Ends each episode with the last value of some info keys and the sum of others."""

    def __init__(self, env: gym.Env, last: tuple[str, ...], summed: tuple[str, ...]) -> None:
        super().__init__(env)
        self.last, self.summed = last, summed
        self.values: dict[str, float] = {}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if not getattr(self.unwrapped, "game_goes_on", False):
            self.values = {}
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        for key in (*self.last, *self.summed):
            if key in info:
                name, value = f"info/{key}", np.asarray(info[key])
                if value.size != 1 or value.dtype.kind not in "biuf":
                    raise Mismatch(f"its info[{key!r}] must be one number to be logged, got {info[key]!r:.80}")
                self.values[name] = float(value.item()) + (self.values.get(name, 0.0) if key in self.summed else 0.0)
        if terminated or truncated:
            info = {**info, EPISODE_METRICS: {f"info/{key}": 0.0 for key in self.summed} | self.values}
        return obs, reward, terminated, truncated, info


def _wrapped(factory: Factory, settings: Settings) -> gym.Env:
    env = factory()
    if settings.info_last or settings.info_sum:
        env = Metrics(env, settings.info_last, settings.info_sum)
    return Masked(env, settings.mask) if settings.mask else env


def is_game(env: EnvLike, kwargs: Mapping[str, Any]) -> bool:
    """An Atari id gets the native preprocessing, unless its RAM is asked for."""
    return is_atari(find_spec(env)) and kwargs.get("obs_type") != "ram"


def training_factory(env: EnvLike, s: Settings) -> Factory:
    if is_game(env, s.env_kwargs):
        factory = atari_factory(
            env,
            s.env_kwargs,
            size=s.frame_size,
            stack=s.frame_stack,
            life_loss=s.life_loss,
            fire_on_reset=s.fire_on_reset,
        )
    else:
        factory = factory_for(env, s.env_kwargs)
    return partial(_wrapped, factory, s)


def spaces_of(pool: Pool, settings: Settings) -> tuple[Space, Space]:
    """The env's own spaces, without the mask."""
    observations: Any = pool.traits.observation_space
    return describe(observations[0] if settings.mask else observations), describe(pool.traits.action_space)


def probe(env: EnvLike, settings: Settings, forgive: Any) -> tuple[Space, Space]:
    """Builds one env in a worker, since some simulators cannot be built twice in a process, or before a fork."""
    factories, workers = [training_factory(env, settings)], min(settings.workers, 1)
    pool = Pool(factories, workers, 1, seed=settings.seed, stall_limit=settings.stall_limit, forgive=forgive)
    with closing(pool):
        spaces = spaces_of(pool, settings)
        pool.close(patient=True)
    return spaces
