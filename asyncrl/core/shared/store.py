"""Whole versions of named arrays, from one writer to any number of readers."""

import os
import time
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.core.checks import Mismatch, WorkerError, conform, same_keys
from asyncrl.core.host import alive
from asyncrl.core.processes.workers import raise_failures
from asyncrl.core.shared._csync import Words
from asyncrl.core.shared.arrays import fields_of
from asyncrl.core.shared.segment import Shared

# A version goes to a buffer that is not the newest, so a writer that dies spoils nothing. With three, a reader
# has two whole writes in which to finish its copy.
BUFFERS = 3
HANDOVER_SECONDS = 1.0  # for another process to take over from a writer that has gone
LATEST, LOCK, WRITER, HOLDS = 8, 9, 10, 11  # words after the bell; HOLDS + b is the version in buffer b


class Store(Shared[tuple[Words, dict[str, np.ndarray]]]):
    """Holds numbered versions of named arrays. A reader never sees a mix of two, and never blocks the one writer.

    `arrays` maps each name to its value in version 0, which fixes its shape and dtype.
    """

    _TO_COPY = "Use store.pull()[1], which is a copy of its arrays"

    def __init__(self, arrays: Mapping[str, ArrayLike]) -> None:
        self.fields = fields_of(arrays)
        self._create("the Store")
        for name, buffers in self._open()[1].items():
            buffers[0] = arrays[name]

    def _attach(self) -> tuple[Words, dict[str, np.ndarray]]:
        fields = {name: ((BUFFERS, *shape), dtype) for name, (shape, dtype) in self.fields.items()}
        arrays = self._segment.arrays({None: ((HOLDS + BUFFERS,), np.int64), **fields})
        return Words(arrays.pop(None)), arrays

    @property
    def version(self) -> int:
        """The number of the newest whole version."""
        return self._open()[0].load(LATEST)

    def publish(self, arrays: Mapping[str, ArrayLike]) -> int:
        """Write `arrays`, which must have every name in the store, as the next version. Return its number."""
        words, buffers = self._open()
        same_keys(arrays, self.fields)
        values = {name: conform(repr(name), arrays[name], *field) for name, field in self.fields.items()}
        if other := words.claim(LOCK):
            raise RuntimeError(f"a Store has one writer at a time, and process or thread {other} is publishing now")
        try:
            words.store(WRITER, os.getpid())
            version = words.load(LATEST) + 1
            spare = version % BUFFERS
            words.store(HOLDS + spare, -1)
            for name, value in values.items():
                buffers[name][spare] = value
            words.store(HOLDS + spare, version)
            words.store(LATEST, version)
        finally:
            words.store(LOCK, 0)
        words.ring()
        return version

    def pull(
        self,
        *,
        out: Mapping[str, np.ndarray] | None = None,
        newer_than: int | None = None,
        timeout: float | None = None,
    ) -> tuple[int, dict[str, np.ndarray]]:
        """Return the newest version's number and a copy of its arrays, written into `out` if that is given.

        Given a version number as `newer_than`, it first waits for a later version. The wait raises TimeoutError
        after `timeout` seconds, and WorkerError if the writer has gone.
        """
        words, buffers = self._open()
        if out is None:
            out = {name: np.empty(*field) for name, field in self.fields.items()}
        same_keys(out, self.fields)
        for name, field in self.fields.items():
            if not isinstance(out[name], np.ndarray) or (out[name].shape, out[name].dtype) != field:
                raise Mismatch(f"out[{name!r}] must be an array of shape {field[0]} and dtype {field[1]}")

        patience = time.monotonic() + HANDOVER_SECONDS

        def check_writer() -> None:
            self._open()  # another thread may have closed it
            writer = words.load(WRITER)
            gone = writer and time.monotonic() > patience and not alive(writer)
            raise_failures()
            if gone and newer_than is not None and words.load(LATEST) <= newer_than:
                raise WorkerError(f"the Store's writer (process {writer}) has gone; no newer version will come")

        if newer_than is not None and not words.wait_above(LATEST, newer_than, timeout, check_writer):
            raise TimeoutError(f"no version after {newer_than} was published within {timeout} s")
        while True:
            version = words.load(LATEST)
            for name, array in out.items():
                array[...] = buffers[name][version % BUFFERS]
            if words.load(HOLDS + version % BUFFERS) == version:
                return version, dict(out)
