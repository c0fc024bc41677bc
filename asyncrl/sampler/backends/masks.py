"""Reads action masks from wherever an env keeps them."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl.core.checks import Mismatch, unknown
from asyncrl.core.spaces import Path, Space
from asyncrl.sampler.backends.infos import locate
from asyncrl.sampler.layout import Layout, describe


def _paths_by_name(space: Space) -> dict[str, Path]:
    paths = [leaf.path[:end] for leaf in space.leaves for end in range(len(leaf.path) + 1)]
    return {".".join(map(str, path)): path for path in paths if path}


def has_source(observation_space: gym.Space, source: str) -> bool:
    """Only a mask in the observation can be seen to be missing before the env has been reset."""
    return not source.startswith("obs:") or source.removeprefix("obs:") in _paths_by_name(describe(observation_space))


class ActionMask:
    """Turns an env's mask into one flat row, with an entry for each choice of each discrete action, in order."""

    def __init__(self, source: str, layout: Layout, action_space: gym.Space) -> None:
        self.kind, _, self.name = source.partition(":")
        if self.kind not in ("obs", "info", "method"):
            raise Mismatch(f"the action mask must be named as obs:KEY, info:KEY or method:NAME, got {source!r}")
        if not layout.choices:
            raise Mismatch(f"its actions are {action_space}, which cannot be masked")
        if self.kind == "obs":
            by_name = _paths_by_name(layout.obs)
            if self.name not in by_name:
                raise Mismatch(unknown("observation key", self.name, by_name))
            self.path = by_name[self.name]
        self.size = sum(layout.choices)
        self.starts = np.cumsum(layout.choices) - layout.choices
        self.discrete = Space(tuple(leaf for leaf in layout.actions.leaves if leaf.kind != "Box"), ())

    def read(self, obs: Any, info: Any, method: Callable[[str], Any], needed: np.ndarray) -> np.ndarray:
        """Returns int8 [len(needed), size]. A row that is not `needed` becomes all true if missing or all false."""
        try:
            found = self._find(obs, info, method)
            is_one_row = len(needed) == len(self.starts) == 1 and type(found) is np.ndarray
            if is_one_row and found.shape == (self.size,) and found.dtype != object and np.count_nonzero(found):
                return (found != 0).view(np.int8)[None]  # Most envs' masks need no more.
            mask = np.concatenate([np.reshape(part, (len(needed), -1)) for part in self._parts(found)], 1) != 0
            if mask.shape[1] != self.size:
                raise Mismatch(f"its action mask has {mask.shape[1]} entries for {self.size} actions")
        except Mismatch:
            if needed.any():
                raise
            return np.ones((len(needed), self.size), np.int8)
        usable = np.logical_or.reduceat(mask, self.starts, 1)
        if not usable.all():
            unusable = ~usable.all(1)
            if (unusable & needed).any():
                raise Mismatch("its action mask is all false: no action is legal", int((unusable & needed).argmax()))
            mask[unusable] = True
        return mask.view(np.int8)

    def _find(self, obs: Any, info: Any, method: Callable[[str], Any]) -> Any:
        if self.kind == "method":
            return method(self.name)
        if self.kind == "obs":
            return reduce(getitem, self.path, obs)
        if not (found := locate(info, self.name)):
            raise Mismatch(f"its info has no action mask {self.name!r}; the keys are {list(info)}")
        return getitem(*found)

    def _parts(self, mask: Any) -> Iterator[Any]:
        """A mask may be nested as gymnasium's `sample` takes it, with None for a continuous part."""
        if mask is None:
            raise Mismatch("its action mask is None")
        if isinstance(mask, Mapping):
            mask = tuple(self.discrete.split(mask, "its action mask"))
        if isinstance(mask, tuple):
            for part in mask:
                if part is not None:
                    yield from self._parts(part)
        elif getattr(mask, "dtype", None) == np.dtype(object):  # how gymnasium batches lists and tuples
            yield [np.zeros(self.size) if row is None else np.hstack(row) for row in mask]
        else:
            yield mask
