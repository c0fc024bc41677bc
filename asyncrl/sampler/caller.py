"""`collect`: rollouts for a learner of the caller's own."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from asyncrl.core.checks import Mismatch, conform, same_keys, unknown, whole
from asyncrl.core.rollout import Rollout
from asyncrl.core.spaces import nest
from asyncrl.sampler.backends import Options
from asyncrl.sampler.collect import Collector, Leaves, Turn, store
from asyncrl.sampler.layout import blank
from asyncrl.sampler.pacing import PacedCollector
from asyncrl.sampler.pool import Pool
from asyncrl.sampler.vector import VectorEnv, guarded


class Caller:
    """Collects rollouts with the `act` that was given to `collect`, which sees only the slots that are acting."""

    def __init__(
        self, collector: Collector | PacedCollector, act: Callable[..., Any], stateful: bool, copy: bool
    ) -> None:
        self.collector = collector
        self.pool = collector.pool
        self.act = act
        self.stateful = stateful
        self.copy = copy
        self.extra_names: list[str] | None = None  # Every call of `act` must give these.
        self.held: dict[Hashable, np.ndarray] = {}  # Each slot recorded this at its last move.
        self.kept: dict[Hashable, np.ndarray] = {}  # Where envs go at their own pace, these outlast a rollout.

    def rollout(self) -> Rollout:
        collector, pool = self.collector, self.pool
        is_paced = isinstance(collector, PacedCollector)
        depth = collector.depth if isinstance(collector, PacedCollector) else collector.length
        kept = self.kept if is_paced else {}

        def move(turn: Turn) -> Leaves:
            if pool.on_wait:
                pool.on_wait()  # A rollout may be long, and never wait.
            at = t if turn.times is None else turn.times % depth, turn.slots
            for index, view in enumerate(turn.obs):
                store(kept, ("obs", index), (depth, pool.size), at, view)
            record = self._record(turn)
            for name, rows in record.items():
                store(kept, name, (depth, pool.size), at, rows)
            return [record[index] for index in range(len(pool.action_space.leaves))]

        for t in range(collector.length):
            collector.step(t, move)
        rollout = collector.finish([], None, {})
        taken = {
            name: x if rollout.times is None else x[rollout.times % depth, rollout.slots] for name, x in kept.items()
        }
        obs = [taken.pop(("obs", index)) for index in range(len(pool.obs))]
        actions = nest(pool.layout.action_tree, [taken.pop(index) for index in range(len(pool.action_space.leaves))])
        return replace(rollout, obs=obs, actions=actions, extras={str(name): rows for name, rows in taken.items()})

    def _record(self, turn: Turn) -> dict[Hashable, np.ndarray]:
        """Return the actions' leaves by number, and the extras by name. A slot that is not acting repeats its last."""
        slots, acting = turn.slots, turn.acting
        if acting is None:
            return self._act(turn.obs, slots, turn.first)
        if not self.held:
            self.held = {index: blank(leaf, self.pool.size) for index, leaf in enumerate(self.pool.action_space.leaves)}
        if acting.any():
            obs = turn.obs if acting.all() else [view[acting] for view in turn.obs]
            for name, rows in self._act(obs, slots[acting], turn.first[acting]).items():
                store(self.held, name, (self.pool.size,), slots[acting], rows)
        return {name: held[slots] for name, held in self.held.items()}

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
    """Return how often the env beneath all wrappers has been reset or stepped, since this was first asked."""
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
    pace: Literal["together", "own"] = "together",
) -> Iterator[Rollout]:
    """Yield rollouts for ever.

    Args:
        envs: Any gymnasium VectorEnv, in any autoreset mode. Those from `make_vec` and `make_atari` are the fastest,
            and carry on from their present state; any other is reset first, and again if anything else has used it
            between two rollouts.
        act: A function from observations to the actions, and a dict of arrays to record with one row for each env. It
            sees half of the envs at a time, while the other half step, and never sees one whose action would not be
            used.
        length: Steps of each env in a rollout.
        gamma: Discount factor for `Rollout.discounts`.
        seed: Seed of env 0. If it is given, every env is first reset with it plus the env's number.
        stateful: Whether to call `act(obs, env_ids, first)` instead, which suits a recurrent policy.
        info_keys: Keys of each step's info for `Rollout.infos`. A dot goes into a nested dict.
        next_obs: Whether to fill `Rollout.next_obs`.
        pace: With "together", every step waits for all the envs and none steps between two rollouts, so each rollout
            comes from one version of the policy. With "own", which needs the envs of `make_vec`, `act` sees whichever
            envs are ready, and a rollout is the first columns to be finished. `Rollout.slots` then says whose they are.
    """
    if not isinstance(envs, gym.vector.VectorEnv):
        raise TypeError(f"collect needs a gymnasium VectorEnv, as make_vec returns; got {type(envs).__name__}")
    if envs.closed:
        raise ValueError("this vector env is closed")
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, got {gamma!r}")
    if isinstance(info_keys, str) or not all(isinstance(key, str) for key in info_keys):
        raise TypeError(f"info_keys must be a list of strings, got {info_keys!r}")
    if pace not in ("together", "own"):
        raise ValueError(unknown("pace", pace, ("together", "own")))
    if pace == "own" and not isinstance(envs, VectorEnv):
        raise TypeError(f"only the envs of make_vec, with no wrapper around them, can go at their own pace; got {envs}")
    length = whole("length", length)
    seed = seed if seed is None else whole("seed", seed, 0)
    if isinstance(envs, VectorEnv):
        pool = envs._pool
    else:  # this pool is never closed, since that would close the caller's envs
        pool = Pool([lambda num_envs: envs] * envs.num_envs, 0, options=Options(batched=True))
    kind = PacedCollector if pace == "own" else partial(Collector, by_env=True)
    collector = kind(pool, length, gamma, info_keys=info_keys, next_obs=next_obs)
    caller = Caller(collector, act, stateful, copy=not isinstance(envs, VectorEnv) or envs.copy)

    uses: int | None = None

    def one_rollout(envs: gym.vector.VectorEnv, seed: int | None) -> Rollout:
        nonlocal uses
        if not isinstance(envs, VectorEnv):
            collector.resume(seed, restart=_uses_of(envs) != uses)
        elif pace == "together" or envs._collector is not collector:
            collector.resume(seed, restart=envs._hand_over(collector, pace == "own"))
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
