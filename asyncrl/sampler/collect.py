"""Whole [T, B] rollouts, for the built-in learners and for the caller's own."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np

from asyncrl._csampler import Op, RolloutWriter
from asyncrl.core.checks import Mismatch, conform, same_keys, whole
from asyncrl.core.rollout import Rollout
from asyncrl.core.spaces import nest
from asyncrl.sampler.backends import Options
from asyncrl.sampler.backends.slots import RESULT
from asyncrl.sampler.layout import blank
from asyncrl.sampler.pool import Pool, Replaced
from asyncrl.sampler.vector import VectorEnv, guarded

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


class GameResult(NamedTuple):
    env: int
    returns: list[float]  # Each agent earned this in the whole game. It is NaN for one that never joined.


class Collector:
    """Steps a pool through rollouts: `begin`, then `observe` and `submit` for each step of each group, then `finish`.

    Each worker's envs form two groups, so one steps while the caller chooses the other's actions. Columns go group by
    group, which lets slices do the copying, unless `by_env` asks for the slots' order. A wait raises `Replaced` if a
    worker has been replaced; the caller then calls `resume`, and begins again.
    """

    def __init__(
        self,
        pool: Pool,
        length: int,
        gamma: float,
        *,
        by_env: bool = False,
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
                slots = pool.dispatcher.slots_of(envs)
                columns = slots if by_env and pool.workers else span
                self.groups.append(EnvGroup(envs, self.rows[envs], [array[span] for array in pool.obs], columns, slots))
        self.slots = np.arange(pool.size) if by_env else pool.dispatcher.slots_of(order)  # by column
        self._games: list[GameResult] = []
        self._read = 0
        self._idle: list[tuple[int, dict[str, float]]] = []  # These episodes go in at these places.
        self._writer: RolloutWriter | None = None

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

    def begin(self) -> None:
        if self.next_obs:
            self._next_obs = [np.empty((self.length, self.pool.size, *x.shape[1:]), x.dtype) for x in self.pool.obs]
        self._writer = RolloutWriter(self.pool.buffers, self.length, self.columns)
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
        """Waits until `group.obs` is that of step t. Returns which slots begin an episode, and which of them act."""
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
        """Waits for the last step, and adds the envs' results to what the caller has recorded."""
        last_obs = [np.empty((self.pool.size, *array.shape[1:]), array.dtype) for array in self.pool.obs]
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
            for key, slots, found in (each for each in picked if each[0] != RESULT):
                columns = np.atleast_1d(self.columns[env] + slots)
                _store(infos, key, shape, (t, columns), np.asarray([found] if isinstance(slots, int) else found))
                infos[f"_{key}"][t, columns] = True
        rollout.infos = {key: np.zeros(shape) for key in self.info_keys} | {str(key): infos[key] for key in infos}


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


class Caller:
    """Collects rollouts with the `act` that was given to `collect`, which sees only the slots that are acting."""

    def __init__(self, collector: Collector, act: Callable[..., Any], stateful: bool, copy: bool) -> None:
        self.collector = collector
        self.pool = collector.pool
        self.act = act
        self.stateful = stateful
        self.copy = copy
        self.slots = np.arange(self.pool.size)
        self.extra_names: list[str] | None = None  # Every call of `act` must give these.
        self.held: dict[Hashable, np.ndarray] = {}  # Each slot recorded this at its last move.

    def rollout(self) -> Rollout:
        collector, pool = self.collector, self.pool
        shape = collector.length, pool.size
        obs = [np.empty((*shape, *x.shape[1:]), x.dtype) for x in pool.obs]
        records: dict[Hashable, np.ndarray] = {}  # It has the actions' leaves by number, and the extras by name.
        collector.begin()
        for t in range(collector.length):
            for group in collector.groups:
                first, acting = collector.observe(t, group)
                if pool.on_wait:
                    pool.on_wait()  # A rollout may be long, and never wait.
                for kept, view in zip(obs, group.obs, strict=True):
                    kept[t, group.columns] = view
                record = self._record(group, first, acting)
                for name, rows in record.items():
                    _store(records, name, shape, (t, group.columns), rows)
                collector.submit(group, [record[index] for index in range(len(pool.action_space.leaves))])
        actions = nest(pool.layout.action_tree, [records.pop(index) for index in range(len(pool.action_space.leaves))])
        return collector.finish(obs, actions, {str(name): rows for name, rows in records.items()})

    def _record(self, group: EnvGroup, first: np.ndarray, acting: np.ndarray | None) -> dict[Hashable, np.ndarray]:
        """A slot that is not acting repeats what it last recorded."""
        slots = self.slots[group.columns]
        if acting is None:
            return self._act(group.obs, slots, first)
        if not self.held:
            self.held = {index: blank(leaf, self.pool.size) for index, leaf in enumerate(self.pool.action_space.leaves)}
        if acting.any():
            obs = group.obs if acting.all() else [view[acting] for view in group.obs]
            for name, rows in self._act(obs, slots[acting], first[acting]).items():
                _store(self.held, name, self.slots.shape, slots[acting], rows)
        return {name: held[group.columns] for name, held in self.held.items()}

    def _act(self, views: Leaves, slots: np.ndarray, first: np.ndarray) -> dict[Hashable, np.ndarray]:
        leaves = [tuple(view) if view.dtype.hasobject else view.copy() if self.copy else view for view in views]
        obs = nest(self.pool.layout.ring_tree, leaves)
        result = self.act(obs, slots.copy(), first.copy()) if self.stateful else self.act(obs)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("act must return (actions, extras), where extras is a dict, perhaps an empty one")
        extras = {str(name): np.asarray(value) for name, value in result[1].items()}
        for name, rows in extras.items():
            if rows.shape[:1] != slots.shape:
                raise Mismatch(f"extras[{name!r}] needs a row for each of {len(slots)} envs, got shape {rows.shape}")
        self.extra_names = list(extras) if self.extra_names is None else self.extra_names
        same_keys(extras, self.extra_names)
        space = self.pool.action_space
        pairs = zip(space.leaves, space.split(result[0], "actions"), strict=True)
        actions = [conform(f"actions{leaf.label}", x, (len(slots), *leaf.shape), leaf.dtype) for leaf, x in pairs]
        return dict([*enumerate(actions), *extras.items()])


class Counted:
    """Stands in for a method of a vector env, and counts its calls. Nothing else shows that the env has been used."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method
        self.calls = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        return self.method(*args, **kwargs)


def _uses_of(envs: gym.vector.VectorEnv) -> int:
    """Returns how often the env beneath all wrappers has been reset or stepped, since this was first asked."""
    env, calls = envs.unwrapped, 0
    for name in ("reset", "step", "reset_async", "step_async", "async_reset", "send"):
        if method := getattr(env, name, None):
            if not isinstance(method, Counted):
                setattr(env, name, method := Counted(method))
            calls += method.calls
    return calls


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
        envs: This may be any gymnasium VectorEnv, in any autoreset mode. Those from `make_vec` and `make_atari` are
            the fastest, and carry on from their present state; any other is reset first, and again if anything else
            has used it between two rollouts.
        act: `act(obs)` returns the actions, and a dict of arrays to record with one row for each env. It sees half of
            the envs at a time, while the other half step, and never sees one whose action would not be used.
        length: Each env takes this many steps in a rollout.
        gamma: This discount factor fills `Rollout.discounts`.
        seed: If it is given, every env is first reset with this seed plus the env's number.
        stateful: If this is true, `act(obs, env_ids, first)` is called instead, which suits a recurrent policy.
        info_keys: These keys of each step's info fill `Rollout.infos`. A dot goes into a nested dict.
        next_obs: If this is true, `Rollout.next_obs` is filled.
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
    caller = Caller(collector, act, stateful, copy=not isinstance(envs, VectorEnv) or envs.copy)

    uses: int | None = None

    def one_rollout(envs: gym.vector.VectorEnv, seed: int | None) -> Rollout:
        nonlocal uses
        restart = envs._hand_over(collector) if isinstance(envs, VectorEnv) else _uses_of(envs) != uses
        collector.resume(seed, restart=restart)
        rollout = caller.rollout()
        uses = None if isinstance(envs, VectorEnv) else _uses_of(envs)
        names = ["obs", "last_obs", "final_obs", "next_obs"] if next_obs else ["obs", "last_obs", "final_obs"]
        nested = {name: nest(pool.layout.ring_tree, getattr(rollout, name)) for name in names}
        return replace(rollout, **nested)

    def rollouts(seed: int | None) -> Iterator[Rollout]:
        take = guarded(one_rollout) if isinstance(envs, VectorEnv) else one_rollout
        while not envs.closed:
            yield take(envs, seed)
            seed = None
        raise ValueError("this vector env is closed")

    return rollouts(seed)
