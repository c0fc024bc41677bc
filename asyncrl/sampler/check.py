"""Plays an env at random, and finds where it breaks its contract. Training's own refusals come with the pool."""

import math
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

from asyncrl.core.rollout import Rollout
from asyncrl.sampler.backends.slots import step_result
from asyncrl.sampler.collect import Collector, Leaves
from asyncrl.sampler.factories import Factory
from asyncrl.sampler.pool import Pool
from asyncrl.sampler.random_play import random_rollouts

LENGTH = 8  # A rollout is this short, so that a slow env is not played for long past its time.
SECONDS = 3.0  # The env is played for this long, or until this many episodes have ended:
EPISODES = 200
PATIENCE = 30.0  # While none has ended, it is played for this many seconds,
ENDLESS = 30_000  # or this many steps, which is above Atari's limit.
REPEATED = 128  # This many rollouts are played again from the same seed.


def _random_rollouts(pool: Pool, seed: int) -> Iterator[Rollout]:
    collector = Collector(pool, LENGTH, 1.0, next_obs=True)
    collector.resume(seed)
    return random_rollouts(collector, seed)


def _digest(rollout: Rollout) -> list[int]:
    arrays = *rollout.obs, rollout.rewards, rollout.terminated, rollout.truncated
    return [zlib.crc32(x[rollout.present].tobytes()) for x in arrays]


def _same_rows(a: Leaves, b: Leaves) -> np.ndarray:
    """Return [T, B] flags for where two lists of [T, B, ...] leaves are equal."""
    return np.all([(x == y).reshape(*x.shape[:2], -1).all(2) for x, y in zip(a, b, strict=True)], 0)


class Check:
    """`build` makes the env for a pool without workers, and `play` then plays that pool.

    `say(kind, text)` gets each "fault" and "note" as it is found, since the env may crash or hang after that.
    """

    def __init__(self, factory: Factory, say: Callable[[str, str], object]) -> None:
        self._factory = factory
        self._say = say
        self._said: set[str] = set()
        self._env_seconds = 0.0
        self._resetting = np.zeros(0, bool)  # These copies of a batched env in next-step mode have just ended.
        self._scramble = False

    def fault(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say("fault", f"{topic}: {text}")

    def build(self, **kwargs: Any) -> Any:
        self.env = env = self._factory(**kwargs)
        if hasattr(env, "step"):
            self._env_step = env.step
            env.step = self._step
        return env

    def _step(self, action: Any) -> Any:
        """Look at what the env itself returns, before the sampler converts it."""
        env = self.env
        if self._scramble and isinstance(action, np.ndarray):
            action = action.copy()
            action[self._resetting] = [env.single_action_space.sample() for _ in range(self._resetting.sum())] or 0
        began = time.perf_counter()
        result = self._env_step(action)
        self._env_seconds += time.perf_counter() - began
        if hasattr(env, "agent_iter"):  # A turn-based game keeps its results in attributes.
            self._check_types(env.rewards, env.terminations, env.truncations)
            return result
        _, reward, terminated, truncated, info = step_result(result)
        self._check_types(reward, terminated, truncated)
        if isinstance(env, gym.vector.VectorEnv):
            self._check_autoreset(np.asarray(reward), np.logical_or(terminated, truncated), info)
        return result

    def _check_types(self, *results: Any) -> None:
        reward, *flags = (np.asarray([*x.values()] if isinstance(x, Mapping) else x) for x in results)
        order = "A step returns (observation, reward, terminated, truncated, info): are two of them swapped?"
        if reward.size and reward.dtype == bool:
            self.fault("types", f"its reward is a bool. {order}")
        for name, flag in zip(("terminated", "truncated"), flags, strict=True):
            if flag.size and flag.dtype != bool and not (flag.dtype.kind in "iu" and np.isin(flag, (0, 1)).all()):
                self.fault("types", f"its {name} is {flag!s:.40}, which is not a bool. {order}")

    def _check_autoreset(self, rewards: np.ndarray, ended: np.ndarray, info: Any) -> None:
        mode = AutoresetMode(self.env.metadata["autoreset_mode"])
        declared = f"it declares the autoreset_mode {mode.value}, but"
        if mode is not AutoresetMode.SAME_STEP and "final_obs" in info:
            self.fault("autoreset", f"{declared} its info has a final_obs, as that of SameStep does.")
        if mode is AutoresetMode.NEXT_STEP:
            if self._resetting.any() and np.logical_or(rewards, ended)[self._resetting].any():
                self.fault("autoreset", f"{declared} the step after an episode's end has a reward or a flag.")
            self._resetting = ended

    def _check_bounds(self, pool: Pool, rollout: Rollout) -> None:
        for leaf, *arrays in zip(pool.observation_space.leaves, rollout.obs, rollout.next_obs, strict=False):
            values = np.concatenate([x[rollout.present] for x in arrays]).reshape(-1, leaf.size)
            low, high = leaf.bounds()
            for row, index in np.argwhere((values < low) | (values > high))[:1]:
                text = f"element {index} is {values[row, index]}, outside its space's {low[index]} to {high[index]}."
                self.fault(f"bounds of obs{leaf.label}", text)

    def _repeats(self, pool: Pool, seed: int, digests: list[list[int]]) -> bool:
        self._resetting = np.zeros(pool.size, bool)
        pairs = zip(digests, _random_rollouts(pool, seed), strict=False)
        return all(digest == _digest(rollout) for digest, rollout in pairs)

    def play(self, pool: Pool, seed: int) -> dict[str, Any]:
        """Return the "steps", the env's "steps_per_second", and the "episodes" with their means."""
        began, digests, episodes = time.monotonic(), [], []
        steps = truncations = 0
        counts = np.zeros((2, 2), int)  # By whether a step ended an episode, and whether it showed a new observation.
        for number, rollout in enumerate(_random_rollouts(pool, seed), 1):
            self._check_bounds(pool, rollout)
            digests += [_digest(rollout)] if number <= REPEATED else []
            episodes += rollout.episodes
            steps += int(rollout.present.sum())
            truncations += int(rollout.truncated.sum())
            ended = rollout.terminated | rollout.truncated
            following = [np.concatenate([x[1:], y[None]]) for x, y in zip(rollout.obs, rollout.last_obs, strict=True)]
            new = ~np.where(ended, _same_rows(rollout.next_obs, following), _same_rows(rollout.obs, following))
            np.add.at(counts, (ended.astype(int), new.astype(int)), 1)
            out_of_time = time.monotonic() - began > (SECONDS if episodes else PATIENCE)
            if out_of_time or len(episodes) >= EPISODES or (not episodes and number * LENGTH >= ENDLESS):
                break
        rate = steps / self._env_seconds if self._env_seconds else math.nan

        lengths = [episode["length"] for episode in episodes]
        if not episodes and number * LENGTH >= ENDLESS:
            self.fault("ending", f"no episode ended in {ENDLESS:,} steps, so a run has no return. Add a TimeLimit.")
        elif not episodes:
            self._say("note", f"no episode ended in {number * LENGTH:,} steps, which is all that there was time for.")
        elif len(lengths) > 9 and min(lengths) == max(lengths) > 1 and not truncations and pool.traits.agents == 1:
            self._say("note", f"all episodes terminate at step {lengths[0]:g}. A time limit should truncate instead.")
        same_step = pool.options.batched and pool.traits.autoreset_mode is AutoresetMode.SAME_STEP
        if same_step and counts[0, 1] and counts[1, 0] and not counts[1, 1]:
            self.fault(
                "final_obs",
                "it always equals the next episode's first observation. Either the reset overwrites it, and it must "
                "be copied first, or the env does not reset in the same step, as its autoreset_mode declares.",
            )
        if not self._repeats(pool, seed, digests):
            self.fault("seeding", "the same seed and actions gave other results. Draw from a generator that it sets.")
        elif pool.traits.autoreset_mode is AutoresetMode.NEXT_STEP:
            self._scramble = True
            if not self._repeats(pool, seed, digests):
                self.fault("autoreset", "it declares NextStep, but uses the action that follows an episode's end.")

        returns = [episode["return"] for episode in episodes]
        means = [float(x) for x in (np.mean(returns), np.std(returns), np.mean(lengths))] if episodes else [None] * 3
        figures = dict(zip(("mean_return", "std_return", "mean_length"), means, strict=True))
        return {"steps": steps, "steps_per_second": rate, "episodes": len(episodes), **figures}

    def ask_its_library(self, pool: Pool) -> None:
        """PettingZoo's test covers a game's bookkeeping. gymnasium's asks for more than training needs, and for an
        env with a mask it would choose illegal actions."""
        env = self.env
        env.step = self._env_step
        is_game = bool(pool.traits.roles)
        try:
            with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
                if is_game and {role.mask for role in pool.traits.roles} <= {"", "obs:action_mask", "info:action_mask"}:
                    from pettingzoo.test import api_test, parallel_api_test

                    # The test would stop at a space that is built anew each time, which does training no harm.
                    env.observation_space, env.action_space = cache(env.observation_space), cache(env.action_space)
                    (api_test if hasattr(env, "agent_iter") else parallel_api_test)(env, num_cycles=100)
                elif isinstance(env, gym.Env) and not pool.mask and not hasattr(env.unwrapped, "asyncrl_backend"):
                    check_env(env, skip_render_check=True, skip_close_check=True)
        except Exception as error:
            text = f"{type(error).__name__}: {error!s:.300}"
            if is_game:
                self.fault("PettingZoo's API test", text)
            else:
                self._say("note", f"gymnasium's check_env raised {text}")
