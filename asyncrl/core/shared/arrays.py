"""Live named arrays in one flat block of shared memory."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.core.checks import conform, unknown
from asyncrl.core.shared._csync import atomic_add
from asyncrl.core.shared.segment import Shared, parse_field


def fields_of(arrays: Mapping[str, ArrayLike]) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    if not isinstance(arrays, Mapping) or not arrays:
        raise ValueError(f"expected a dict with at least one named array, got {arrays!r:.80}")
    return {name: parse_field(name, (np.shape(value), np.asarray(value).dtype)) for name, value in arrays.items()}


class SharedArrays(Shared[dict[str, np.ndarray]], Mapping[str, np.ndarray]):
    """A dict of arrays in shared memory, which every process reads and writes in place, with no lock.

    `arrays` maps each name to its initial value, which is copied and fixes the array's shape and dtype.
    """

    _TO_COPY = "Use dict(arrays), which holds ordinary arrays"
    _COPIES = True

    def __init__(self, arrays: Mapping[str, ArrayLike]) -> None:
        self._fields = fields_of(arrays)
        self._create("the SharedArrays")
        for name, value in arrays.items():
            self[name] = value

    def _attach(self) -> dict[str, np.ndarray]:
        return self._segment.arrays(self._fields, align=1)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._fields:
            raise KeyError(unknown("array", name, self._fields))
        return self._open()[name]

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        if value is not self[name]:  # `arrays[name] += x` has written in place already
            self[name][...] = conform(repr(name), value, *self._fields[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def add(self, name: str, value: ArrayLike) -> None:
        """Add `value`, an array or one number, to the array `name`. Each element's addition is atomic."""
        array = self[name]
        if np.ndim(value) == 0:
            value = np.broadcast_to(value, array.shape)
        atomic_add(array, conform(repr(name), value, array.shape, array.dtype))
