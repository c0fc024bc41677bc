"""Whole [T, B] rollouts, for the built-in learners and for the caller's own."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np

from asyncrl._csampler import Op, RolloutWriter
from asyncrl.core.checks import Mismatch, conform, same_keys, whole
from asyncrl.core.spaces import nest
from asyncrl.sampler.backends import Options
from asyncrl.sampler.layout import blank
from asyncrl.sampler.pool import Pool, Replaced
from asyncrl.sampler.vector import VectorEnv, guarded

Columns: TypeAlias = Any  # a slice; with `by_env`, perhaps an array
Extras: TypeAlias = Mapping[str, np.ndarray]
# (observation leaves, columns, first, acting, t) -> (action leaves, extras). The observations are views into the ring.
Act: TypeAlias = Callable[[list[np.ndarray], Columns, np.ndarray, np.ndarray | None, int], tuple[list[Any], Extras]]


@dataclass
class Rollout:
    """T steps of each of B envs. Every step that is `present` is a transition. The arrays belong to the caller."""

    obs: Any  # [T, B, ...]; like actions, last_obs, final_obs and next_obs, it is nested as its space is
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
    present: np.ndarray = field(default_factory=lambda: np.array(True))  # [T, B]: the step completes a transition
    infos: dict[str, np.ndarray] = field(default_factory=dict)  # [T, B, ...]: each info key, and under "_key" its mask
    next_obs: Any = None  # [T, B, ...], if asked for: what each step led to, an episode's last observation included


class Share(NamedTuple):
    """Envs that step together."""

    envs: np.ndarray
    rows: np.ndarray  # the first of each env's
    views: list[np.ndarray]  # all of those rows
    columns: Columns  # where they go in a rollout


class Collector:
    """Makes rollouts whose observations and actions are lists of leaves.

    Each worker's envs form two groups, so one steps while `act` sees the other. Columns go group by group, which
    lets slices do the copying, unless `by_env` asks for the slots' order. Without `record`, `act` keeps the
    observations, actions and extras itself. `info_keys` and `next_obs` are as in `collect`.
    """

    def __init__(
        self,
        pool: Pool,
        length: int,
        gamma: float,
        *,
        record: bool = True,
        by_env: bool = False,
        info_keys: Sequence[str] = (),
        next_obs: bool = False,
    ) -> None:
        self.pool = pool
        self.length = length
        self.gamma = np.float32(gamma)
        self.record = record
        self.info_keys = tuple(info_keys)
        self.next_obs = next_obs
        self.held: dict[Hashable, np.ndarray] = {}  # by column: the records of the last move
        widths = np.diff(pool.starts)
        parity = np.zeros(len(widths), np.int64)
        if pool.workers:
            for first, end in pairwise(pool.bounds):
                parity[first:end] = np.sort(np.arange(first, end) % 2)
        order = np.argsort(parity, kind="stable")
        self.rows = (widths[order].cumsum() - widths[order])[np.argsort(order)]  # by env
        self.columns = pool.starts[:-1] if by_env else self.rows  # by env
        self.groups = []
        for envs in (np.flatnonzero(parity == 0), np.flatnonzero(parity == 1)):
            if len(envs):
                span = slice(int(self.rows[envs[0]]), int(self.rows[envs[-1]] + widths[envs[-1]]))
                columns = pool.dispatcher.slots_of(envs) if by_env and pool.workers else span
                self.groups.append(Share(envs, self.rows[envs], [array[span] for array in pool.obs], columns))

    def resume(self, seed: int | None = None, *, restart: bool = False) -> None:
        """Carries on from the envs' present state, and resets those that have none, or all of them."""
        pool = self.pool
        seeds: list[int | None] = [None] * pool.size if seed is None else list(range(seed, seed + pool.size))
        while True:
            with suppress(Replaced):
                pool.report_also(self.info_keys, self.next_obs)
                pool.wait()
                pool.needs_reset = False
                pool.move_obs(self.rows)
                chosen = ~pool.buffers.env_states["started"].repeat(np.diff(pool.starts)) | restart | (seed is not None)
                if not pool.can_be_absent:
                    chosen |= ~pool.buffers.acting()
                if chosen.any():
                    envs = pool.reset(chosen, self.rows, Op.ROLLOUT_RESET, seeds)
                    pool.wait()
                    pool.dispatcher.results(envs)  # for the variable-size observations
                if not pool.needs_reset:
                    return

    def rollout(self, act: Act, meanwhile: Callable[[int], object] | None = None) -> Rollout:
        """`meanwhile(t)` runs while every env takes step t. If a worker is replaced, the rollout starts again."""
        while True:
            if self.pool.needs_reset:
                self.resume()
            with suppress(Replaced):
                return self._rollout(act, meanwhile)

    def _rollout(self, act: Act, meanwhile: Callable[[int], object] | None) -> Rollout:
        pool = self.pool
        wait = pool.dispatcher.wait
        submit = pool.dispatcher.submit
        check = pool.check
        op = Op.ROLLOUT_STEP
        writer = RolloutWriter(pool.buffers, self.length, self.columns)
        obs = [np.empty((self.length, pool.size, *x.shape[1:]), x.dtype) for x in pool.obs if self.record]
        records: dict[Hashable, np.ndarray] = {}  # action leaves by number, and extras by name

        for t in range(self.length):
            for envs, rows, views, columns in self.groups:
                if t:
                    wait(envs, check)
                    writer.write(t - 1, envs)
                acting = writer.acting[t, columns] if pool.can_be_absent else None
                actions, extras = act(views, columns, writer.first[t, columns], acting, t)
                if self.record:  # before the order, since the workers will overwrite what these may be views of
                    for kept, view in zip(obs, views, strict=True):
                        kept[t, columns] = view
                    actions = self._record(records, actions, extras, t, columns, acting)
                submit(envs, rows, op, actions)
            if meanwhile:
                meanwhile(t)
                if pool.needs_reset:
                    raise Replaced
        last_obs = [np.empty((pool.size, *array.shape[1:]), array.dtype) for array in pool.obs]
        for envs, _, views, columns in self.groups:
            wait(envs, check)
            writer.write(self.length - 1, envs)
            for last, view in zip(last_obs, views, strict=True):
                last[columns] = view

        rollout = Rollout(
            obs=obs,
            actions=[records.pop(index) for index in range(len(pool.action_space.leaves)) if self.record],
            rewards=writer.rewards,
            discounts=self.gamma * ~writer.terminated,
            terminated=writer.terminated,
            truncated=writer.truncated,
            first=writer.first[:-1],
            last_obs=last_obs,
            final_obs=[last[:0] for last in last_obs],
            extras={str(name): record for name, record in records.items()},
            episodes=writer.episodes,
            present=writer.present,
        )
        if self.next_obs:
            rollout.next_obs = [
                np.concatenate([kept[1:], last[None]]) for kept, last in zip(obs, last_obs, strict=True)
            ]
        if writer.payloads or self.info_keys:
            self._add_finals(rollout, writer)
            self._add_reports(rollout, writer)
        return rollout

    def _record(
        self,
        records: dict[Hashable, np.ndarray],
        actions: list[Any],
        extras: Extras,
        t: int,
        columns: Columns,
        acting: np.ndarray | None,
    ) -> list[np.ndarray]:
        """Returns the actions in their space's dtype. A slot that is not acting repeats what it last recorded."""
        count = columns.stop - columns.start if isinstance(columns, slice) else len(columns)
        leaves = zip(self.pool.action_space.leaves, actions, strict=True)
        actions = [conform(f"actions{leaf.label}", value, (count, *leaf.shape), leaf.dtype) for leaf, value in leaves]
        for name, value in (*enumerate(actions), *extras.items()):
            _store(records, name, (self.length, self.pool.size), (t, columns), _rows(name, value, count))
            if acting is not None:
                _store(self.held, name, (self.pool.size,), np.r_[columns][acting], np.asarray(value)[acting])
        if acting is not None:
            for name, held in self.held.items():
                _store(records, name, (self.length, self.pool.size), (t, columns), held[columns])
        return actions

    def _add_finals(self, rollout: Rollout, writer: RolloutWriter) -> None:
        noted = [
            (t * self.pool.size + self.columns[env], finals) for t, env, _, (finals, _) in writer.payloads if finals
        ]
        if not noted:
            return
        places = np.concatenate([start + slots for start, (slots, _) in noted])  # in the flattened [T, B]
        order = np.argsort(places)
        truncations = order[rollout.truncated.flat[places[order]]]
        for index in range(len(rollout.last_obs)):
            rows = np.concatenate([leaves[index] for _, (_, leaves) in noted])
            rollout.final_obs[index] = rows[truncations]
            if self.next_obs:
                rollout.next_obs[index][divmod(places, self.pool.size)] = rows

    def _add_reports(self, rollout: Rollout, writer: RolloutWriter) -> None:
        shape = rollout.rewards.shape
        names = self.pool.options.logged
        infos: dict[Hashable, np.ndarray] = {f"_{key}": np.zeros(shape, bool) for key in self.info_keys}
        for t, env, episode, (_, report) in writer.payloads:
            logged, picked = report or (None, [])
            if logged:
                values, seen = logged
                for row, index in np.argwhere(seen[:, : len(names)]).tolist():
                    rollout.episodes[episode + row][names[index]] = values.item(row, index)
            for key, slots, found in picked:
                columns = np.atleast_1d(self.columns[env] + slots)
                _store(infos, key, shape, (t, columns), np.asarray([found] if isinstance(slots, int) else found))
                infos[f"_{key}"][t, columns] = True
        rollout.infos = {key: np.zeros(shape) for key in self.info_keys} | {str(key): infos[key] for key in infos}


def _rows(name: Hashable, value: Any, count: int) -> np.ndarray:
    array = np.asarray(value)
    if array.shape[:1] != (count,):
        raise Mismatch(f"extras[{name!r}] needs a row for each of {count} envs, got shape {array.shape}")
    return array


def _store(
    arrays: dict[Hashable, np.ndarray], name: Hashable, lead: tuple[int, ...], at: Any, rows: np.ndarray
) -> None:
    """The first rows fix an array's shape. Its dtype widens to hold whatever comes."""
    if (array := arrays.get(name)) is None:
        array = arrays[name] = np.zeros((*lead, *rows.shape[1:]), rows.dtype)
    if rows.shape[1:] != array.shape[len(lead) :]:
        raise Mismatch(f"the rows of {name!r} had shape {array.shape[len(lead) :]}, and now have {rows.shape[1:]}")
    if rows.dtype != array.dtype and not np.can_cast(rows.dtype, array.dtype):
        array = arrays[name] = array.astype(np.result_type(array, rows))
    array[at] = rows


def _on_leaves(act: Callable[..., Any], pool: Pool, stateful: bool, copy: bool) -> Act:
    """The caller's `act` as a collector's. It sees only the slots that are acting."""
    slots = np.arange(pool.size)
    names: list[str] | None = None  # of the extras, which every call must give

    def on_rows(views: list[np.ndarray], ids: np.ndarray, first: np.ndarray) -> tuple[list[Any], Extras]:
        nonlocal names
        leaves = [tuple(view) if view.dtype.hasobject else view.copy() if copy else view for view in views]
        obs = nest(pool.layout.ring_tree, leaves)
        result = act(obs, ids.copy(), first.copy()) if stateful else act(obs)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("act must return (actions, extras), where extras is a dict, perhaps an empty one")
        extras = {str(name): _rows(name, value, len(ids)) for name, value in result[1].items()}
        names = list(extras) if names is None else names
        same_keys(extras, names)
        return pool.action_space.split(result[0], "actions"), extras

    def on_leaves(
        views: list[np.ndarray], columns: Columns, first: np.ndarray, acting: np.ndarray | None, t: int
    ) -> tuple[list[Any], Extras]:
        if pool.on_wait:
            pool.on_wait()  # a rollout may be long, and never wait
        if acting is None or acting.all():
            return on_rows(views, slots[columns], first)
        actions = [blank(leaf, len(acting)) for leaf in pool.action_space.leaves]
        extras: dict[Hashable, Any] = {}
        if count := int(acting.sum()):
            chosen, given = on_rows([view[acting] for view in views], slots[columns][acting], first[acting])
            for leaf, rows, value in zip(pool.action_space.leaves, actions, chosen, strict=True):
                rows[acting] = conform(f"actions{leaf.label}", value, (count, *leaf.shape), leaf.dtype)
            for name, value in given.items():
                _store(extras, name, acting.shape, acting, value)
        return actions, {str(name): rows for name, rows in extras.items()}

    return on_leaves


def collect(
    envs: gym.vector.VectorEnv,
    act: Callable[..., tuple[Any, Mapping[str, Any]]],
    *,
    length: int = 32,
    gamma: float = 0.99,
    seed: int | None = None,
    stateful: bool = False,
    info_keys: Sequence[str] = (),
    next_obs: bool = False,
) -> Iterator[Rollout]:
    """Yields rollouts for ever. No env steps between them, so each comes from one version of the caller's policy.

    Args:
        envs: any gymnasium VectorEnv, in any autoreset mode. Those from `make_vec` and `make_atari` are fastest, and
            carry on from their present state; any other is reset first.
        act: `act(obs) -> actions, extras`, where extras is a dict of arrays to record, one row for each env. It
            sees half of the envs at a time, while the other half step, and none whose action would not be used.
        length: T, the steps from each env.
        gamma: fills `Rollout.discounts`.
        seed: first resets every env, with this seed plus its number.
        stateful: calls `act(obs, env_ids, first)` instead, for a policy with memory.
        info_keys: the keys of each step's info that fill `Rollout.infos`. A dot goes into a nested dict.
        next_obs: fills `Rollout.next_obs`.
    """
    if not isinstance(envs, gym.vector.VectorEnv):
        raise TypeError(f"collect needs a gymnasium VectorEnv, as make_vec returns; got {type(envs).__name__}")
    if envs.closed:
        raise ValueError("this vector env is closed")
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, got {gamma!r}")
    if isinstance(info_keys, str) or not all(isinstance(key, str) for key in info_keys):
        raise TypeError(f"info_keys must be a list of strings, got {info_keys!r}")
    length = whole("length", length)
    seed = seed if seed is None else whole("seed", seed, 0)
    if isinstance(envs, VectorEnv):
        pool = envs._pool
    else:  # this pool is never closed, since that would close the caller's envs
        pool = Pool([lambda num_envs: envs] * envs.num_envs, 0, options=Options(batched=True))
    collector = Collector(pool, length, gamma, by_env=True, info_keys=info_keys, next_obs=next_obs)
    on_leaves = _on_leaves(act, pool, stateful, copy=not isinstance(envs, VectorEnv) or envs.copy)

    def one_rollout(envs: gym.vector.VectorEnv, seed: int | None) -> Rollout:
        collector.resume(seed, restart=isinstance(envs, VectorEnv) and envs._hand_over(collector))
        rollout = collector.rollout(on_leaves)
        names = ["obs", "last_obs", "final_obs", "next_obs"] if next_obs else ["obs", "last_obs", "final_obs"]
        nested = {name: nest(pool.layout.ring_tree, getattr(rollout, name)) for name in names}
        return replace(rollout, actions=nest(pool.layout.action_tree, rollout.actions), **nested)

    def rollouts(seed: int | None) -> Iterator[Rollout]:
        take = guarded(one_rollout) if isinstance(envs, VectorEnv) else one_rollout
        while not envs.closed:
            yield take(envs, seed)
            seed = None
        raise ValueError("this vector env is closed")

    return rollouts(seed)
