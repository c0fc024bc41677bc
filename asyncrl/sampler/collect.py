"""Whole [T, B] rollouts, for the built-in learners and for the caller's own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from asyncrl._csampler import Op
from asyncrl.core.checks import Mismatch, WorkerError, same_keys, whole
from asyncrl.sampler.pool import Pool, Replaced
from asyncrl.sampler.spaces import nest
from asyncrl.sampler.vector import VectorEnv

# (observation leaves, columns, first, t) -> (action leaves, extras). The observations are views into the ring.
Act = Callable[[list[np.ndarray], Any, np.ndarray, int], tuple[list[Any], Mapping[str, Any]]]


@dataclass
class Rollout:
    """T transitions from each of B envs; a reset is never one. The arrays belong to the caller."""

    obs: Any  # [T, B, ...]; like actions, last_obs and final_obs, it is nested as its space is
    actions: Any  # [T, B, ...]
    rewards: np.ndarray  # [T, B] float32
    discounts: np.ndarray  # [T, B] float32: gamma, or 0 where an episode terminated
    terminated: np.ndarray  # [T, B]
    truncated: np.ndarray  # [T, B]: cut short without terminating
    first: np.ndarray  # [T, B]: obs[t] begins an episode
    last_obs: Any  # [B, ...]: what follows step T - 1
    final_obs: Any  # [K, ...]: the true last observation of each truncation, in the order of `rewards[truncated]`
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # [T, B, ...]: what `act` recorded
    episodes: list[dict[str, float]] = field(default_factory=list)  # those that ended: "return", "length", "env"


class Share(NamedTuple):
    """Envs that step together."""

    ids: np.ndarray
    rows: np.ndarray
    span: slice  # the same rows
    columns: Any  # where they go in a rollout


class Collector:
    """Makes rollouts whose observations and actions are lists of leaves.

    Each worker's envs form two groups, so one steps while `act` sees the other. Columns go group by group, which
    lets slices do the copying, unless `by_env` asks for env order. Without `keep_obs`, `act` keeps them itself.
    """

    def __init__(self, pool: Pool, length: int, gamma: float, *, by_env: bool = False, keep_obs: bool = True) -> None:
        self.pool, self.length, self.gamma, self.keep_obs = pool, length, gamma, keep_obs
        parity = np.zeros(pool.size, np.int64)
        if pool.workers:
            for first, end in pairwise(pool.bounds):
                parity[first:end] = np.sort(np.arange(first, end) % 2)
        order = np.argsort(parity, kind="stable")
        self.rows, middle = np.argsort(order), pool.size - int(parity.sum())
        self.column_of = np.arange(pool.size) if by_env else self.rows
        self.groups = [
            Share(order[span], np.arange(pool.size)[span], span, order[span] if by_env and pool.workers else span)
            for span in (slice(0, middle), slice(middle, pool.size))
            if len(order[span])
        ]
        self.first = np.ones(pool.size, bool)  # by column

    def resume(self, seed: int | None = None, *, restart: bool = False) -> None:
        """Carries on from the envs' present state, and resets those that have none, or all of them."""
        pool = self.pool
        seeds = [None if seed is None else seed + env for env in range(pool.size)]
        while True:
            with suppress(Replaced):
                pool.wait()
                pool.move_obs(self.rows)
                ids = np.flatnonzero(~pool.cells["running"] | restart | (seed is not None))
                if len(ids):
                    pool.reset(ids, self.rows[ids], Op.ROLLOUT_RESET, seeds)
                    pool.wait()
                break
        self.first[self.column_of] = pool.cells["length"] == 0

    def rollout(self, act: Act, meanwhile: Callable[[int], object] | None = None) -> Rollout:
        """`meanwhile(t)` runs while every env takes step t. If a worker is replaced, the rollout starts again."""
        while True:
            try:
                return self._rollout(act, meanwhile)
            except Replaced:
                self.resume()

    def _rollout(self, act: Act, meanwhile: Callable[[int], object] | None) -> Rollout:
        pool, shape = self.pool, (self.length, self.pool.size)
        obs = [np.empty((*shape, *leaf.shape), leaf.dtype) for leaf in pool.layout.obs if self.keep_obs]
        rewards, terminated, truncated = np.empty(shape, np.float32), np.zeros(shape, bool), np.zeros(shape, bool)
        first = np.zeros((shape[0] + 1, shape[1]), bool)
        first[0] = self.first
        records: dict[Any, np.ndarray] = {}  # action leaves by number, and extras by name
        finals, episodes = {}, []

        def finish(t: int, group: Share) -> None:
            pool.wait(group.ids)
            rewards[t, group.columns], _, _, notes = pool.dispatcher.results(group.ids)
            for position, (episode, final) in notes:
                column = self.column_of[group.ids[position]]
                first[t + 1, column] = True
                (terminated if final is None else truncated)[t, column] = True
                if final is not None:
                    finals[t, column] = final
                if episode:
                    episodes.append({**episode, "env": int(group.ids[position])})

        for t in range(self.length):
            for group in self.groups:
                if t:
                    finish(t - 1, group)
                views = [array[group.span] for array in pool.obs]
                for kept, view in zip(obs, views, strict=False):
                    kept[t, group.columns] = view
                actions, extras = act(views, group.columns, first[t, group.columns], t)
                pool.submit(group.ids, group.rows, Op.ROLLOUT_STEP, actions)
                for name, value in (*enumerate(actions), *extras.items()):
                    if name not in records:
                        records[name] = np.empty((*shape, *value.shape[1:]), value.dtype)
                    records[name][t, group.columns] = value
            if meanwhile:
                meanwhile(t)
        last_obs = [np.empty((pool.size, *array.shape[1:]), array.dtype) for array in pool.obs]
        for group in self.groups:
            finish(self.length - 1, group)
            for last, array in zip(last_obs, pool.obs, strict=True):
                last[group.columns] = array[group.span]
        self.first = first[-1].copy()
        ordered = [finals[key] for key in sorted(finals)]
        return Rollout(
            obs=obs,
            actions=[records.pop(index) for index in range(len(pool.layout.actions))],
            rewards=rewards,
            discounts=np.float32(self.gamma) * ~terminated,
            terminated=terminated,
            truncated=truncated,
            first=first[:-1],
            last_obs=last_obs,
            final_obs=[np.concatenate([last[:0], *leaves]) for last, *leaves in zip(last_obs, *ordered, strict=True)],
            extras=records,
            episodes=episodes,
        )


def collect(
    envs: VectorEnv,
    act: Callable[..., tuple[Any, Mapping[str, Any]]],
    *,
    length: int = 32,
    gamma: float = 0.99,
    seed: int | None = None,
    stateful: bool = False,
) -> Iterator[Rollout]:
    """Yields rollouts for ever. No env steps between them, so each comes from one version of the caller's policy.

    Args:
        envs: from `make_vec` or `make_atari`, in any autoreset mode. They carry on from their present state.
        act: `act(obs) -> actions, extras`, where extras is a dict of arrays to record, one row for each env. It
            sees half of the envs at a time, while the other half step.
        length: T, the steps from each env.
        gamma: fills `Rollout.discounts`.
        seed: first resets every env, with this seed plus its number.
        stateful: calls `act(obs, env_ids, first)` instead, for a policy with memory.
    """
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"collect needs what make_vec returns, got {type(envs).__name__}; wrap each env in its factory")
    if envs.closed:
        raise ValueError("this vector env is closed")
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, got {gamma!r}")
    collector = Collector(envs._pool, whole("length", length), gamma, by_env=True)
    layout = envs._pool.layout
    names: list[str] | None = None  # of the extras, which every call must give

    def on_leaves(views: list[np.ndarray], columns: Any, first: np.ndarray, t: int) -> Any:
        nonlocal names
        obs = nest(layout.obs_tree, [view.copy() for view in views] if envs.copy else views)
        result = act(obs, envs._all[columns].copy(), first.copy()) if stateful else act(obs)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("act must return (actions, extras), where extras is a dict, perhaps an empty one")
        # Copies, since these may be views of rows that the workers are about to overwrite.
        extras = {str(name): np.asarray(value).copy() for name, value in result[1].items()}
        names = list(extras) if names is None else names
        same_keys(extras, names)
        for name, value in extras.items():
            if value.shape[:1] != first.shape:
                raise Mismatch(f"extras[{name!r}] needs a row for each of {len(first)} envs, got shape {value.shape}")
        return [np.asarray(leaf).copy() for leaf in layout.split_actions(result[0])], extras

    def rollouts(seed: int | None) -> Iterator[Rollout]:
        while not envs.closed:
            try:
                envs._settle()
                collector.resume(seed, restart=envs._scattered)
                envs._started, envs._scattered, seed = True, False, None
                rollout = collector.rollout(on_leaves)
            except WorkerError:
                envs.close(patient=False)
                raise
            nested = {name: nest(layout.obs_tree, getattr(rollout, name)) for name in ("obs", "last_obs", "final_obs")}
            yield replace(rollout, actions=nest(layout.action_tree, rollout.actions), **nested)
        raise ValueError("this vector env is closed")

    return rollouts(seed if seed is None else whole("seed", seed, 0))
