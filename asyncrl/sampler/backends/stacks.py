"""Stacks of frames: making them, and recognising them, so that a replay memory can store each frame once."""

import sys
from collections.abc import Callable
from copy import deepcopy
from itertools import combinations
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from asyncrl.core.checks import Mismatch
from asyncrl.sampler.backends.masks import NAMES
from asyncrl.sampler.backends.suites import is_ale
from asyncrl.sampler.backends.wrappers import copies_in, layers, tap
from asyncrl.sampler.layout import describe

# Each of these takes one step of its env for each of its own, and passes the observation on unchanged.
PASSIVE = (
    gym.Wrapper,
    gym.ActionWrapper,
    gym.RewardWrapper,
    wrappers.NormalizeReward,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.TimeLimit,
    gym.vector.SyncVectorEnv,
    gym.vector.VectorWrapper,
    gym.vector.VectorActionWrapper,
    gym.vector.VectorRewardWrapper,
    wrappers.vector.NormalizeReward,
    wrappers.vector.RecordEpisodeStatistics,
)


def stacked(factory: Callable[..., Any], size: int, mask: str, /, **kwargs: Any) -> gym.Env:
    """Build an env whose observation is its last `size`, on a new first axis. An action mask in it is not stacked."""
    if not isinstance(env := factory(**kwargs), gym.Env):
        raise Mismatch(
            "frame_stack needs one gymnasium env. In a game or a batched env, stack them there, or use lstm."
        )
    space = env.observation_space
    # The stack keeps the arrays that it is given, which the env may reuse.
    env = wrappers.FrameStackObservation(wrappers.TransformObservation(env, deepcopy, None), size)
    parts = space.spaces if isinstance(space, gym.spaces.Dict) else {}
    if not (masks := {key: parts[key] for key in (*NAMES, mask.removeprefix("obs:")) if key in parts}):
        return env
    return wrappers.TransformObservation(
        env,
        lambda obs: obs | {key: obs[key][-1] for key in masks},
        gym.spaces.Dict({**env.observation_space, **masks}),  # type: ignore[dict-item]
    )


def _acts_as(layer: Any, kind: Any) -> bool:
    return type(layer).step is kind.step and type(layer).reset is kind.reset


class FrameStack:
    """Finds whether each of an env's observations is the last one with its oldest frame dropped and a new one added.

    FrameStackObservation keeps the arrays that it is given. If its env reuses them, the older frames change, which only
    some steps can show. So `frames` holds once the env has taken `steps_needed` steps.
    """

    def __init__(self, env: Any) -> None:
        chain = [*layers(env), *(layer for copy in copies_in(env)[:1] for layer in layers(copy))]
        source = next((each for each in chain if not any(_acts_as(each, kind) for kind in PASSIVE)), None)
        self._size = 1
        self._seen: list[Any] = []
        self.steps_needed = 0
        if source is not None and is_ale(source) and _acts_as(source, sys.modules["ale_py.vector_env"].AtariVectorEnv):
            self._size = source.single_observation_space.shape[0]
        elif source is not None and _acts_as(source, wrappers.FrameStackObservation):
            self._size = self.steps_needed = source.stack_size
            self._space = describe(source.env.observation_space)
            tap(source.env, self._see, "reset", "step")

    def _see(self, result: Any) -> None:
        if len(self._seen) <= self._size:
            self._seen.append(result[0])

    @property
    def frames(self) -> int:
        for first, second in combinations(self._seen, 2):
            ours, theirs = (self._space.split(obs, "its observation")[0] for obs in (first, second))
            if ours is theirs or np.may_share_memory(ours, theirs):
                return 1
        return self._size
