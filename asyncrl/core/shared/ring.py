"""Typed records from producer processes to one consumer."""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.core.checks import whole
from asyncrl.core.host import cpu_count
from asyncrl.core.shared._ccolumn import Column
from asyncrl.core.shared._cring import Lanes, control_bytes
from asyncrl.core.shared.segment import Field, Shared, parse_field

Record = dict[str, np.ndarray]
SPIN_SECONDS = 50e-6


def _views(lanes: Lanes, row: int) -> Record:
    return {name: column.array[row, ...] for name, column in lanes.columns.items()}


class Ring(Shared[Lanes]):
    """A queue in shared memory that carries records, which are dicts of arrays, from producers to one consumer.

    Args:
        fields: The (shape, dtype) of each name in a record.
        slots: Unread records that a producer may have before it must wait.
        producers: Number of producers. Each writes to a lane of its own, whose records arrive in order.
    """

    _TO_COPY = "Take its records out with get()"

    def __init__(self, fields: Mapping[str, Field], *, slots: int = 64, producers: int = 1) -> None:
        if not isinstance(fields, Mapping) or not fields:
            raise ValueError(f"fields must map at least one name to (shape, dtype), got {fields!r:.80}")
        self._fields = {name: parse_field(name, field) for name, field in fields.items()}
        self._slots = whole("slots", slots)
        self._producers = whole("producers", producers)
        self._held: deque[Record] = deque()  # taken by a get_batch that could not finish
        self._create("the Ring", "Lower slots")

    def _attach(self) -> Lanes:
        rows = self._producers * self._slots
        fields = {name: ((rows, *shape), dtype) for name, (shape, dtype) in self._fields.items()}
        arrays = self._segment.arrays({None: ((control_bytes(self._producers),), np.uint8), **fields})
        columns = {name: Column(arrays[name], f"field {name!r}") for name in fields}
        spin = SPIN_SECONDS if self._producers < cpu_count() else 0.0
        return Lanes(arrays[None], columns, self._slots, self._producers, spin)

    def writer(self, lane: int = 0) -> "Writer":
        """Return the writer of lane number `lane`, for this process or for a child that it is handed to.

        A lane whose owner has ended can be taken again, and carries on where it stopped.
        """
        if whole("lane", lane, 0) >= self._producers:
            raise ValueError(f"this ring has lanes 0 to {self._producers - 1}; got {lane}")
        self._open().own(lane, os.getpid(), 0)
        self._open().reopen(lane)
        return Writer(self, lane)

    def get(self, *, timeout: float | None = None) -> Record:
        """Return a copy of the next record, or raise TimeoutError if none comes within `timeout` seconds.

        It raises EOFError once every lane is finished and drained. If a producer ended without calling `finish`, it
        raises WorkerError once, after that producer's last record.
        """
        lanes = self._open()
        return self._held.popleft() if self._held else lanes.get(timeout)

    def get_batch(self, size: int, *, timeout: float | None = None) -> Record:
        """Return the next `size` records, stacked along a new first axis, or fewer if every lane has finished.

        It raises as `get` does, with `timeout` seconds for the whole batch. An error loses no records.
        """
        lanes = self._open()
        size = whole("size", size)
        batch = {name: np.empty((size, *shape), dtype) for name, (shape, dtype) in self._fields.items()}
        with lanes.reading:
            filled = np.array(0, np.int64)
            while filled < size and self._held:
                for name, value in self._held.popleft().items():
                    batch[name][filled] = value
                filled += 1
            try:
                lanes.get_into(list(batch.values()), filled, size, timeout)
            except BaseException as error:
                if not (isinstance(error, EOFError) and filled):
                    self._held.extend({name: batch[name][row, ...] for name in batch} for row in range(filled))
                    raise
        return {name: array[:filled] for name, array in batch.items()}

    @contextmanager
    def read(self, *, timeout: float | None = None) -> Iterator[Record]:
        """Give the next record as views that last until the `with` block ends. It waits up to `timeout` seconds."""
        lanes = self._open()
        with lanes.reading:
            if self._held:
                yield self._held.popleft()
                return
            row = lanes.peek(timeout)
            try:
                yield _views(lanes, row)
            finally:
                lanes.release(row)

    def close(self) -> None:
        if (lanes := self._views) is not None:
            lanes.close()
        super().close()


class Writer:
    """The producer's end of one lane. A wait for room raises BrokenPipeError if the consumer has gone."""

    def __init__(self, ring: Ring, lane: int) -> None:
        self._ring = ring
        self._lane = lane
        self._taken_by = os.getpid()

    def put(self, record: Mapping[str, ArrayLike], *, timeout: float | None = None) -> None:
        """Copy one `record` in, waiting up to `timeout` seconds while the lane is full."""
        self._ring._open().put(self._lane, self._taken_by, record, timeout)

    @contextmanager
    def reserve(self, *, timeout: float | None = None) -> Iterator[Record]:
        """Give views of the next record, to fill in place. It is sent only if the `with` block raises no error.

        While the lane is full, it waits up to `timeout` seconds.
        """
        lanes = self._ring._open()
        with lanes.writing[self._lane]:
            lanes.own(self._lane, os.getpid(), self._taken_by)
            row = lanes.reserve(self._lane, timeout)
            views = _views(lanes, row)
            slot = dict(views)
            yield slot
            if any(value is not views.get(name) for name, value in slot.items()):  # slot["reward"] = 1.0
                lanes.fill(row, {name: np.array(value) for name, value in slot.items()})
            lanes.commit(self._lane)

    def finish(self) -> None:
        """Say that this lane will carry no more records."""
        lanes = self._ring._open()
        with lanes.writing[self._lane]:
            lanes.own(self._lane, os.getpid(), self._taken_by)
            lanes.finish(self._lane)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            self.finish()
