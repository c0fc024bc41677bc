"""What a callback does to an env, and a way to see what a method has done to an object."""

from collections import deque
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Contents: TypeAlias = dict[str, str]  # The repr of each plain value, by its path from an object.
MOST_VALUES = 5000  # An env may hold a whole data set, so only this many values nearest to it are looked at,
MOST_ITEMS = 256  # and no container that is longer than this is opened.


class Change(NamedTuple):
    """An attribute and its value, or a method, its (args, kwargs) and the number of `calls` in a row."""

    name: str
    value: Any
    calls: int = 0

    @property
    def by_env(self) -> bool:
        return not self.calls and isinstance(self.value, list | tuple)


def contents_of(root: object) -> Contents:
    """Return the numbers and texts in an object's attributes, in theirs, and in its containers."""
    contents: Contents = {}
    queue: deque[tuple[str, Any]] = deque([("", root)])
    opened = {}  # This holds each object too, so that no other takes its id.
    for _ in range(MOST_VALUES):
        if not queue:
            break
        path, value = queue.popleft()
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.size <= MOST_ITEMS):
            value = value.tolist()
        if value is None or isinstance(value, int | float | str):
            contents[path] = repr(value)
        elif id(value) not in opened and not isinstance(value, type | ModuleType):
            opened[id(value)] = value
            if not isinstance(value, dict | list | tuple | set | frozenset | deque):
                parts = getattr(value, "__dict__", {}).items()
            elif len(value) > MOST_ITEMS:
                parts = [("length", len(value))]
            else:
                parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            queue.extend((f"{path}.{key}", part) for key, part in parts)
    return contents


def differences(before: Contents, after: Contents) -> Contents:
    """Return the values that are new. One that has gone is None."""
    return {path: after.get(path, "None") for path in before | after if before.get(path) != after.get(path)}
