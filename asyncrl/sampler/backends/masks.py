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

NAMES = ("action_mask", "action_masks")  # A mask under one of these is found unasked, and may be left out at any step.
INFO_MASKS = [f"info:{name}" for name in NAMES]
NO_MASK = "none"
REMEDY = f". To train without the mask, set mask={NO_MASK}."


def info_mask(info: Mapping[str, Any]) -> str:
    """Return the source of the mask that an info has under a usual name, or ""."""
    return next((f"info:{name}" for name in NAMES if info.get(name) is not None), "")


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
            raise Mismatch(f"its actions are {action_space}, which cannot be masked by {source}{REMEDY}")
        if self.kind == "obs":
            by_name = _paths_by_name(layout.obs)
            if self.name not in by_name:
                raise Mismatch(unknown("observation key", self.name, by_name))
            self.path = by_name[self.name]
        self.size = sum(layout.choices)
        self.remedy = REMEDY if layout.strict else ""
        self.is_new = True
        self.starts = np.cumsum(layout.choices) - layout.choices
        self.discrete = Space(tuple(leaf for leaf in layout.actions.leaves if leaf.kind != "Box"), ())

    def read(self, obs: Any, info: Any, method: Callable[[str], Any], needed: np.ndarray) -> np.ndarray:
        """Return int8 [len(needed), size]. A row that is not `needed` becomes all true if missing or all false."""
        try:
            found, given = self._find(obs, info, method)
            if found is None and self.name in NAMES:
                return np.ones((len(needed), self.size), np.int8)
            is_one_row = len(needed) == len(self.starts) == 1 and type(found) is np.ndarray and not self.is_new
            if is_one_row and found.shape == (self.size,) and found.dtype != object and np.count_nonzero(found):
                return (found != 0).view(np.int8)[None]  # Most envs' masks need no more.
            values = np.concatenate([np.reshape(part, (len(needed), -1)) for part in self._parts(found)], 1)
            if values.shape[1] != self.size:
                raise Mismatch(f"its action mask has {values.shape[1]} entries for {self.size} actions")
            if self.is_new and (values.dtype.kind not in "biuf" or values.min() < 0):  # as when it is added to logits
                raise Mismatch(f"its action mask must be 1 for a legal action and 0 for any other, got {found!r:.80}")
            self.is_new = False
        except Mismatch as error:
            if needed.any():
                raise Mismatch(f"{error}{self.remedy}") from None
            return np.ones((len(needed), self.size), np.int8)
        mask = values != 0
        if given is not None:
            mask[~given] = True
        usable = np.logical_or.reduceat(mask, self.starts, 1)
        if not usable.all():
            unusable = ~usable.all(1)
            if (unusable & needed).any():
                text = f"its action mask is all false: no action is legal{self.remedy}"
                raise Mismatch(text, int((unusable & needed).argmax()))
            mask[unusable] = True
        return mask.view(np.int8)

    def _find(self, obs: Any, info: Any, method: Callable[[str], Any]) -> tuple[Any, np.ndarray | None]:
        """Return the mask, and if only some copies of a batched env may have given one, which did."""
        if self.kind == "method":
            return method(self.name), None
        if self.kind == "obs":
            return reduce(getitem, self.path, obs), None
        if self.name in NAMES:
            return info.get(self.name), info.get(f"_{self.name}")
        if not (found := locate(info, self.name)):
            raise Mismatch(f"its info has no action mask {self.name!r}; the keys are {list(info)}")
        return getitem(*found), None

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
