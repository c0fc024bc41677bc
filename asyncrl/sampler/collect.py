"""Whole [T, B] rollouts from envs that step together."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from asyncrl._csampler import Op, RolloutWriter
from asyncrl.core.checks import Mismatch
from asyncrl.core.rollout import Rollout
from asyncrl.sampler.backends.slots import RESULT
from asyncrl.sampler.pool import Pool, Replaced

Columns: TypeAlias = slice | np.ndarray
Leaves: TypeAlias = list[np.ndarray]


class EnvGroup(NamedTuple):
    """These envs step together."""

    envs: np.ndarray
    rows: np.ndarray  # Each env's observations start at this row of the ring.
    obs: Leaves  # These are views of all of those rows.
    columns: Columns  # Their slots have these columns of a rollout.
    slots: np.ndarray


class Turn(NamedTuple):
    """Some slots whose actions are to be chosen. The workers overwrite `obs` once they have those."""

    obs: Leaves
    slots: np.ndarray
    first: np.ndarray  # These begin an episode.
    acting: np.ndarray | None  # The actions of these will be used. It is None if no slot can be absent.
    times: np.ndarray | None = None  # Where envs go at their own pace, each slot has taken this many steps.


class GameResult(NamedTuple):
    env: int
    returns: list[float]  # Each agent earned this in the whole game. It is NaN for one that never joined.


class Collector:
    """Steps a pool through rollouts: `begin`, then `observe` and `submit` for each step of each group, then `finish`.

    Each worker's envs form two groups, so one steps while the caller chooses the other's actions. Columns go group by
    group, which lets slices do the copying, unless `by_env` asks for the slots' order. A wait raises `Replaced` if a
    worker has been replaced; the caller then calls `resume`, and begins again.

    Given `envs`, it steps only those, as one group, and each env's observations are in the rows of its slots.
    """

    def __init__(
        self,
        pool: Pool,
        length: int,
        gamma: float,
        *,
        by_env: bool = False,
        envs: np.ndarray | None = None,
        info_keys: Sequence[str] = (),
        next_obs: bool = False,
    ) -> None:
        self.pool = pool
        self.length = length
        self.gamma = np.float32(gamma)
        self.info_keys = tuple(info_keys)
        self.next_obs = next_obs
        self._next_obs: Leaves = []
        widths = np.diff(pool.starts)
        parity = np.zeros(len(widths), np.int64)
        if pool.workers and envs is None:
            for first, end in pairwise(pool.bounds):
                parity[first:end] = np.sort(np.arange(first, end) % 2)
        order = np.argsort(parity, kind="stable")
        self.rows = (widths[order].cumsum() - widths[order])[np.argsort(order)]  # by env
        self.envs = order if envs is None else envs
        self.slots = np.arange(pool.size) if by_env else pool.dispatcher.slots_of(self.envs)  # by column
        offset = int(self.rows[self.envs[0]])
        self.columns = pool.starts[:-1] if by_env else self.rows - offset  # by env
        self.groups = []
        for group in (self.envs[parity[self.envs] == 0], self.envs[parity[self.envs] == 1]):
            if len(group):
                start, stop = int(self.rows[group[0]]), int(self.rows[group[-1]] + widths[group[-1]])
                slots = pool.dispatcher.slots_of(group)
                columns = slots if by_env and pool.workers else slice(start - offset, stop - offset)
                self.groups.append(EnvGroup(group, self.rows[group], [x[start:stop] for x in pool.obs], columns, slots))
        self._games: list[GameResult] = []
        self._read = 0
        self._idle: list[tuple[int, dict[str, float]]] = []  # These episodes go in at these places.
        self._writer: RolloutWriter | None = None

    def resume(self, seed: int | None = None, *, restart: bool = False) -> None:
        """Carry on from the envs' present state, and reset those that have none, or all of them."""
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

    def begin(self) -> None:
        if self.next_obs:
            self._next_obs = [np.empty((self.length, len(self.slots), *x.shape[1:]), x.dtype) for x in self.pool.obs]
        self._writer = RolloutWriter(self.pool.buffers, self.length, self.envs, self.columns)
        self._read = 0
        self._idle = []

    def read_games(self) -> list[GameResult]:
        """Return the games that have ended since the last call."""
        if self._writer and self.pool.traits.names:
            self._note_games()
        games, self._games = self._games, []
        return games

    def _note_games(self) -> None:
        """An agent that never moved gets an episode of length 0, and the game's first episode gets its total."""
        writer, agents = self._writer, self.pool.traits.agents
        assert writer
        for _, env, first_episode, (_, report) in writer.payloads[self._read :]:
            for _, idle, returns in (each for each in (report[1] if report else ()) if each[0] == RESULT):
                self._games.append(GameResult(env, returns))
                writer.episodes[first_episode]["game_return"] = float(np.nansum(returns))
                for slot in np.ravel(idle).tolist():
                    episode = {"return": returns[slot], "length": 0, "env": env * agents + slot}
                    self._idle.append((first_episode, episode))
        self._read = len(writer.payloads)

    def observe(self, t: int, group: EnvGroup) -> tuple[np.ndarray, np.ndarray | None]:
        """Wait until `group.obs` is that of step t. Return which slots begin an episode, and which of them act."""
        pool, writer = self.pool, self._writer
        assert writer
        if t:
            pool.dispatcher.wait(group.envs, pool.check)
            writer.write(t - 1, group.envs)
            for index, kept in enumerate(self._next_obs):
                kept[t - 1, group.columns] = group.obs[index]
        return writer.first[t, group.columns], writer.acting[t, group.columns] if pool.can_be_absent else None

    def step(self, t: int, move: Callable[[Turn], Leaves]) -> None:
        """Send each group the actions that `move` gives for step t."""
        if t == 0:
            self.begin()
        for group in self.groups:
            self.submit(group, move(Turn(group.obs, group.slots, *self.observe(t, group))))

    def submit(self, group: EnvGroup, actions: Leaves) -> None:
        """The workers overwrite `group.obs` from now on."""
        self.pool.dispatcher.submit(group.envs, group.rows, Op.ROLLOUT_STEP, [*actions])

    def finish(self, obs: Sequence[Any], actions: object, extras: dict[str, Any]) -> Rollout:
        """Wait for the last step, and add the envs' results to what the caller has recorded."""
        last_obs = [np.empty((len(self.slots), *array.shape[1:]), array.dtype) for array in self.pool.obs]
        for group in self.groups:
            self.observe(self.length, group)
            for last, view in zip(last_obs, group.obs, strict=True):
                last[group.columns] = view
        if self.pool.traits.names:
            self._games.clear()
            self._note_games()
        writer, self._writer = self._writer, None
        assert writer
        rollout = Rollout(
            obs=obs,
            actions=actions,
            rewards=writer.rewards,
            discounts=self.gamma * ~writer.terminated,
            terminated=writer.terminated,
            truncated=writer.truncated,
            first=writer.first[:-1],
            last_obs=last_obs,
            final_obs=[last[:0] for last in last_obs],
            extras=extras,
            episodes=writer.episodes,
            present=writer.present,
            slots=self.slots.copy(),
        )
        if self.next_obs:
            rollout.next_obs = self._next_obs
        if writer.payloads or self.info_keys:
            self._add_finals(rollout, writer)
            self._add_reports(rollout, writer)
        for place, episode in reversed(self._idle):
            rollout.episodes.insert(place, episode)
        return rollout

    def _add_finals(self, rollout: Rollout, writer: RolloutWriter) -> None:
        noted = [
            (t * len(self.slots) + self.columns[env], finals) for t, env, _, (finals, _) in writer.payloads if finals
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
                rollout.next_obs[index][divmod(places, len(self.slots))] = rows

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
            for key, slots, found in (each for each in picked if each[0] != RESULT):
                columns = np.atleast_1d(self.columns[env] + slots)
                store(infos, key, shape, (t, columns), np.asarray([found] if isinstance(slots, int) else found))
                infos[f"_{key}"][t, columns] = True
        rollout.infos = {key: np.zeros(shape) for key in self.info_keys} | {str(key): infos[key] for key in infos}


def store(arrays: dict[Hashable, np.ndarray], name: Hashable, lead: tuple[int, ...], at: Any, rows: np.ndarray) -> None:
    """The first rows fix an array's shape. Its dtype widens to hold whatever comes."""
    if (array := arrays.get(name)) is None:
        array = arrays[name] = np.zeros((*lead, *rows.shape[1:]), rows.dtype)
    if rows.shape[1:] != array.shape[len(lead) :]:
        raise Mismatch(f"the rows of {name!r} had shape {array.shape[len(lead) :]}, and now have {rows.shape[1:]}")
    if rows.dtype != array.dtype and not np.can_cast(rows.dtype, array.dtype):
        array = arrays[name] = array.astype(np.result_type(array, rows))
    array[at] = rows
