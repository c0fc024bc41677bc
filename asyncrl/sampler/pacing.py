"""Rollouts from envs that each go at their own pace, so that none waits for another's slow step."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncrl._csampler import Op
from asyncrl.core.rollout import Rollout
from asyncrl.sampler.collect import Collector, GameResult, Leaves, Turn
from asyncrl.sampler.pool import TICK_SECONDS, Pool

HELD_COLUMNS = 4  # An env may have this many columns that are in no rollout yet, the one that it is filling included.
# No env gets further ahead of the mean than LEAD + LEAD_GROWTH·√mean steps. Chance alone spreads equal envs with the
# root of their steps, so a fixed bound would hold them back. As a share of the steps, the lead still falls to 0.
LEAD = 160
LEAD_GROWTH = 3


class Column(NamedTuple):
    """One env's finished part of a rollout. It has a column for each of the env's slots."""

    env: int
    start: int
    rollout: Rollout


class PacedCollector:
    """Has a `Collector`'s `resume`, `step` and `finish`. A rollout is the first columns to be finished.

    The caller keeps what it records by each `Turn`'s slots and times, and finds it again by `Rollout.times`.

    Args:
        in_turn: Whether a rollout has one column of each env, as it must if the envs differ in their slots.
        waits: Whether an env also waits for the next rollout to begin, so that no rollout spans two policies.
    """

    def __init__(
        self, pool: Pool, length: int, gamma: float, *, in_turn: bool = False, waits: bool = False, **options: Any
    ) -> None:
        self.pool = pool
        self.length = length
        self._widths = np.diff(pool.starts)
        self._count = count = len(self._widths)
        self._in_turn = in_turn or waits or len(set(self._widths.tolist())) > 1
        self._most_held = 1 if waits else HELD_COLUMNS
        self.depth = self._most_held * length  # No slot has more steps than this that are in no rollout yet.
        self.clocks = np.zeros(pool.size, np.int64)  # Each slot has given this many steps to rollouts.
        self._whole = Collector(pool, length, gamma, envs=np.arange(count), **options)
        self._collectors = [Collector(pool, length, gamma, envs=np.array([env]), **options) for env in range(count)]
        self._t = [0] * count  # Each env has been sent this many steps of its column,
        self._done = [0] * count  # has finished this many columns,
        self._held = [0] * count  # of which this many are in no rollout yet,
        self._forgiven = [0] * count  # and counts as this many more, since it was being replaced.
        self._finished: deque[Column] = deque()
        self._games: list[GameResult] = []
        self._busy = np.zeros(count, bool)
        self._idle: set[int] = set()  # These envs are between two columns.
        self._down: set[int] = set()  # These have lost their worker, and are not yet being reset.
        self._resetting: set[int] = set()
        self._may_open = True  # Something has changed that may let an idle env go on.
        self._sent = 0
        self._checked_at = time.monotonic()
        pool.is_paced = True

    def resume(self, seed: int | None = None, *, restart: bool = False) -> None:
        """Do as `Collector.resume` does, and drop the unfinished columns. A failed worker does not call for this."""
        self._whole.resume(seed, restart=restart)
        self.pool.lost.clear()
        self._busy[:] = False
        self._idle = set(range(self._count))
        self._may_open = True

    def step(self, t: int, move: Callable[[Turn], Leaves]) -> None:
        """Serve the envs until they have had t + 1 steps on average, or at the last t until a rollout is whole."""
        self._sent = self._sent if t else 0
        due = math.inf if t == self.length - 1 else (t + 1) * self._count
        self.serve(move)
        while self._sent < due and not self._is_whole():
            self.serve(move, may_wait=True)

    def _is_whole(self) -> bool:
        return all(self._held) if self._in_turn else len(self._finished) >= self._count

    def serve(self, move: Callable[[Turn], Leaves], may_wait: bool = False) -> None:
        """Take in the steps that have finished, and send every env that may go on its next action, in one batch."""
        pool, times = self.pool, self._t
        if pool.lost or time.monotonic() - self._checked_at > TICK_SECONDS:
            self._follow_workers()
        ready = []
        for env in pool.dispatcher.take_finished(self._busy, may_wait and not self._may_open):
            if env in self._resetting:
                self._rejoin(env)
            elif times[env] == self.length:
                self._close(env)
            else:
                ready.append(env)
        if self._may_open:
            ready += self._open_columns(is_stuck=not (ready or self._busy.any() or self._down or self._is_whole()))
        if not ready:
            return

        flags = [self._collectors[env].observe(times[env], self._collectors[env].groups[0]) for env in ready]
        if pool.traits.names:
            self._games += [game for env in ready for game in self._collectors[env].read_games()]
        envs = rows = slots = np.array(ready)
        at = np.array([self._done[env] * self.length + times[env] for env in ready])
        if pool.size > self._count:
            rows, slots, at = pool.starts[envs], pool.dispatcher.slots_of(envs), at.repeat(self._widths[envs])
        first, acting = (None if part[0] is None else np.concatenate(part) for part in zip(*flags, strict=True))
        assert first is not None
        turn = Turn([x.take(slots, 0) for x in pool.obs], slots, first, acting, at)
        pool.dispatcher.submit(envs, rows, Op.ROLLOUT_STEP, [*move(turn)], True)
        self._busy[envs] = True
        self._sent += len(ready)
        for env in ready:
            times[env] += 1

    def _close(self, env: int) -> None:
        collector, start = self._collectors[env], self._done[env] * self.length
        self._finished.append(Column(env, start, collector.finish([], None, {})))
        self._games += collector.read_games()
        self._done[env] += 1
        self._held[env] += 1
        self._idle.add(env)
        self._may_open = True

    def _steps_of(self, env: int) -> int:
        return (self._done[env] + self._forgiven[env]) * self.length

    def _mean_steps(self) -> float:
        live = [self._steps_of(env) for env in range(self._count) if env not in self._down | self._resetting]
        return sum(live) / len(live) if live else 0.0

    def _open_columns(self, is_stuck: bool) -> list[int]:
        """Begin a column in each idle env that may have one. If none may and no rollout can form, the slowest does."""
        self._may_open = False
        free = sorted((env for env in self._idle if self._held[env] < self._most_held), key=self._steps_of)
        if not self._in_turn:
            mean = self._mean_steps()
            limit = mean + LEAD + LEAD_GROWTH * math.sqrt(mean)
            free = [env for env in free if self._steps_of(env) <= limit] or free[:is_stuck]
        for env in free:
            self._idle.remove(env)
            self._t[env] = 0
            self._collectors[env].begin()
        return free

    def _follow_workers(self) -> None:
        """Drop the unfinished columns of each worker that has failed, and reset its envs once it has been replaced."""
        pool = self.pool
        self._checked_at = time.monotonic()
        replacing = pool.tend()
        for worker in pool.lost:
            envs = range(*pool.bounds[worker : worker + 2])
            self._busy[envs] = False
            self._idle.difference_update(envs)
            self._resetting.difference_update(envs)
            self._down.update(envs)
            self._may_open = True
        pool.lost.clear()
        waiting = {env for worker in replacing for env in range(*pool.bounds[worker : worker + 2])}
        if back := sorted(self._down - waiting):
            pool.buffers.choose(np.ones(pool.size, bool))
            pool.dispatcher.submit(np.array(back), pool.starts[back], Op.ROLLOUT_RESET, None, True)
            self._busy[back] = True
            self._down.difference_update(back)
            self._resetting.update(back)

    def _rejoin(self, env: int) -> None:
        """The others do not wait for a replaced env to make up its lost time."""
        self._forgiven[env] += max(int(self._mean_steps() - self._steps_of(env)), 0) // self.length
        self._resetting.remove(env)
        self._idle.add(env)
        self._may_open = True

    def read_games(self) -> list[GameResult]:
        games, self._games = self._games, []
        return games

    def finish(self, obs: Sequence[Any], actions: object, extras: dict[str, Any]) -> Rollout:
        """Return the rollout that the last `step` has made whole. The other columns go on, or wait for the next."""
        chosen: list[tuple[int, Column]] = []
        later: deque[Column] = deque()
        given = [0] * self._count
        for column in self._finished:
            if len(chosen) == self._count or (self._in_turn and given[column.env]):
                later.append(column)
            else:
                chosen.append((given[column.env], column))
                given[column.env] += 1
                self._held[column.env] -= 1
        self._finished = later
        self._may_open = True
        self.clocks += self.length * np.repeat(given, self._widths)
        columns = [column for _, column in sorted(chosen, key=lambda pair: (pair[0], pair[1].env))]
        return _joined(columns, obs, actions, extras)


def _joined(columns: Sequence[Column], obs: Any, actions: object, extras: dict[str, Any]) -> Rollout:
    parts = [column.rollout for column in columns]
    length = len(parts[0].rewards)

    def steps(name: str) -> np.ndarray:
        return np.concatenate([getattr(part, name) for part in parts], 1)

    def leaves(name: str, axis: int) -> Leaves:
        return [np.concatenate(leaf, axis) for leaf in zip(*(getattr(part, name) for part in parts), strict=True)]

    # Each part has its final observations in the order of its own steps, and the rollout needs them in that of all.
    final_order = np.concatenate([part.truncated.nonzero()[0] for part in parts]).argsort(kind="stable")
    starts = np.concatenate([np.full(len(column.rollout.slots), column.start) for column in columns])
    episodes = [
        episode | {"step": column.start + length * (index + 1) // len(column.rollout.episodes)}
        for column in columns
        for index, episode in enumerate(column.rollout.episodes)
    ]
    return Rollout(
        obs=obs,
        actions=actions,
        extras=extras,
        **{name: steps(name) for name in ("rewards", "discounts", "terminated", "truncated", "first", "present")},
        last_obs=leaves("last_obs", 0),
        final_obs=[leaf[final_order] for leaf in leaves("final_obs", 0)],
        episodes=episodes,
        infos={key: _joined_infos(parts, key) for key in parts[0].infos},
        next_obs=parts[0].next_obs and leaves("next_obs", 1),
        slots=np.concatenate([part.slots for part in parts]),
        times=starts + np.arange(length)[:, None],
    )


def _joined_infos(parts: Sequence[Rollout], key: str) -> np.ndarray:
    """A part in which a key never came has plain zeros for it, whatever the shape of its values."""
    found = {index: part.infos[key] for index, part in enumerate(parts) if part.infos.get(f"_{key}", np.True_).any()}
    like = next(iter(found.values()), parts[0].infos[key])
    blanks = (np.zeros((*part.rewards.shape, *like.shape[2:]), like.dtype) for part in parts)
    return np.concatenate([found.get(index, blank) for index, blank in enumerate(blanks)], 1)
