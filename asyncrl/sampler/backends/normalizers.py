"""gymnasium's NormalizeObservation and NormalizeReward, wherever they are in an env.

Statistics travel as *moments*: one float64 array of a count, then the means, then the variances.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.wrappers.utils import RunningMeanStd

from asyncrl.core.checks import Mismatch
from asyncrl.sampler.backends.wrappers import layers, tap

Statistics: TypeAlias = Mapping[str, np.ndarray]  # Moments, by a name that is the same in every copy of an env.
Slots: TypeAlias = int | slice
OBS, RETURN = "obs_rms", "return_rms"
KINDS = {
    OBS: (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    RETURN: (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
}
ENVS = (gym.Env, gym.vector.VectorEnv)


class Found(NamedTuple):
    wrapper: Any
    attribute: str
    depth: int  # This many of its kind lie outside it.
    slots: Slots  # of a batched env: all of them, or the one whose own wrapper this is

    @property
    def name(self) -> str:
        return f"{self.attribute}{self.depth}_{np.size(getattr(self.wrapper, self.attribute).mean)}"


def size_of(name: str) -> int:
    return int(name.rpartition("_")[2])


def _inside(env: Any) -> Iterator[tuple[Any, int | None]]:
    """Yield the envs that an env or a wrapper holds, each with its slot if it is one of a vector env's copies."""
    for value in getattr(env, "__dict__", {}).values():
        held = list(value.values()) if isinstance(value, dict) else value
        if isinstance(value, ENVS):
            yield value, None
        elif isinstance(held, list | tuple) and held and isinstance(held[0], ENVS):
            are_copies = isinstance(env, gym.vector.VectorEnv) and len(held) == env.num_envs
            yield from ((each, slot if are_copies else None) for slot, each in enumerate(held))


def _search(env: Any, outer: tuple[str, ...], slots: Slots, seen: set[int]) -> Iterator[Found]:
    if id(env) in seen:
        return
    seen.add(id(env))
    for attribute, kinds in KINDS.items():
        if isinstance(env, kinds):
            yield Found(env, attribute, outer.count(attribute), slots)
            outer += (attribute,)
        elif isinstance(env, gym.vector.AsyncVectorEnv) and any(env.call("has_wrapper_attr", attribute)):
            raise Mismatch(
                f"the statistics of a {kinds[0].__name__} inside an AsyncVectorEnv cannot be shared or saved. Use a "
                "SyncVectorEnv, since each worker is a process already, or put the vector wrapper outside."
            )
    for each, slot in _inside(env):
        yield from _search(each, outer, slots if slot is None else slot, seen)


def normalizers_in(env: Any) -> list[Found]:
    seen: set[int] = set()
    return [found for layer in layers(env) for found in _search(layer, (), slice(None), seen)]


def _on_step(count: Callable[[Slots, Any], object], slots: Slots, result: Any) -> None:
    count(slots, result[1])


def meter_rewards(found: list[Found], count: Callable[[Slots, Any], object]) -> bool:
    """Give `count` the slots and the rewards that go into each innermost NormalizeReward. Tell whether there is one."""
    wrapped = [each for each in found if each.attribute == RETURN]
    for wrapper, _, _, slots in wrapped:
        if not any(inner.attribute == RETURN for inner in normalizers_in(wrapper.env)):
            is_vector = isinstance(wrapper, gym.vector.VectorEnv)
            wrapper.env = (gym.vector.VectorWrapper if is_vector else gym.Wrapper)(wrapper.env)
            tap(wrapper.env, partial(_on_step, count, slots), "step")
    return bool(wrapped)


def combined(ours: np.ndarray, theirs: np.ndarray, sign: int = 1) -> np.ndarray:
    """Return the moments of two sets of values together, or with a `sign` of -1, of the first without the second."""
    if not (count := ours[0] + sign * theirs[0]):
        return np.zeros_like(ours)
    (mean, var), (their_mean, their_var) = ours[1:].reshape(2, -1), theirs[1:].reshape(2, -1)
    share, gap = sign * theirs[0] / count, their_mean - mean
    return np.hstack([count, mean + share * gap, var + share * (their_var - var + (1 - share) * gap**2)])


class Normalizers:
    """The statistics that all the envs of one process share."""

    def __init__(self) -> None:
        self._shared: dict[str, RunningMeanStd] = {}
        self._wrappers: dict[str, list[Any]] = {}
        self._known: dict[str, np.ndarray] = {}  # The moments that were last put here, and so are no news.

    def adopt(self, found: list[Found]) -> tuple[str, ...]:
        """Make one env's wrappers use the shared statistics, and return their names."""
        names = set()
        for each in found:
            own = getattr(each.wrapper, each.attribute)
            if each.wrapper.update_running_mean or own.count < 1:  # Otherwise its factory has fixed its statistics.
                names.add(each.name)
                shared = self._shared.setdefault(each.name, own)
                shared.mean, shared.var = np.asarray(shared.mean, float), np.asarray(shared.var, float)
                setattr(each.wrapper, each.attribute, shared)
                self._wrappers.setdefault(each.name, []).append(each.wrapper)
        return tuple(sorted(names))

    def news(self) -> Statistics:
        """Return the moments of what the envs have seen since the last `put`."""
        now = {name: np.hstack([x.count, np.ravel(x.mean), np.ravel(x.var)]) for name, x in self._shared.items()}
        return {name: combined(x, self._known[name], -1) if name in self._known else x for name, x in now.items()}

    def put(self, statistics: Statistics, freeze: bool) -> None:
        for name in self._shared.keys() & statistics.keys():
            shared = self._shared[name]
            self._known[name] = moments = statistics[name]
            shared.count = float(moments[0])
            shared.mean, shared.var = moments[1:].reshape(2, *np.shape(shared.mean)).copy()
            for wrapper in self._wrappers[name] if freeze else ():
                wrapper.update_running_mean = False
