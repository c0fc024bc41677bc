"""Reading infos: nested keys, and the values that an episode logs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from asyncrl.core.checks import Mismatch

Found: TypeAlias = tuple[int | np.ndarray, Any]  # a slot and its value, or slots and theirs
# An episode logs "cut": 1.0 if max_episode_steps ended it, and its "return" if the rewards are not the env's own.
SUCCESS = "is_success"  # It logs this key of its last info unasked, if it has it.
BUILT_IN = ("cut", "return", f"info/{SUCCESS}")


def locate(info: object, key: str) -> tuple[Mapping[str, Any], str] | None:
    """Return the dict that holds `key`, and its name there. A dot enters a nested dict, or is part of a name."""
    if not isinstance(info, Mapping):
        return None
    if key in info:
        return info, key
    for index, letter in enumerate(key):
        if letter == "." and (found := locate(info.get(key[:index]), key[index + 1 :])):
            return found
    return None


class EpisodeLog:
    """Keeps, for each slot's episode, the last value of some info keys, the sum of others, and what is BUILT_IN."""

    def __init__(self, last: Sequence[str], summed: Sequence[str], slots: int) -> None:
        self.keys = [*last, *summed]
        self.first_summed = len(last)
        self.is_used = bool(self.keys)
        self.values = np.zeros((slots, len(self.keys) + len(BUILT_IN)))
        self.seen = np.zeros(self.values.shape, bool)

    def add(self, info: Any, find: Callable[[Any, str], Iterator[Found]]) -> None:
        for index, key in enumerate(self.keys):
            for slots, found in find(info, key):
                shape = () if isinstance(slots, int) else slots.shape
                values = np.asarray(found)
                if values.size != (shape[0] if shape else 1) or values.dtype.kind not in "biuf":
                    raise Mismatch(f"its info[{key!r}] must be one number to be logged, got {found!r:.80}")
                before = self.values[slots, index] if index >= self.first_summed else 0
                self.values[slots, index] = before + values.reshape(shape)
                self.seen[slots, index] = True

    def add_success(self, found: Iterator[Found], finished: Sequence[int] | np.ndarray) -> bool:
        """Take in the flags of the episodes that have just finished, and tell whether there were any."""
        has_any = False
        for slots, flags in found:
            slots, flags = np.ravel(slots), np.ravel(flags)
            if flags.shape == slots.shape and flags.dtype.kind in "biuf" and (ended := np.isin(slots, finished)).any():
                self.count(BUILT_IN[-1], slots[ended], flags[ended])
                has_any = True
        return has_any

    def count(self, name: str, slots: int | slice | np.ndarray, amounts: Any = 1) -> None:
        index = len(self.keys) + BUILT_IN.index(name)
        self.values[slots, index] += amounts
        self.seen[slots, index] = True

    def take(self, slots: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return and clears the values and their seen flags, each [slots, keys]."""
        taken = self.values[slots], self.seen[slots]
        self.values[slots] = 0
        self.seen[slots] = False
        return taken
