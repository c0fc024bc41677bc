"""Supervised processes for the caller's own function."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self

from asyncrl.core.checks import WorkerError
from asyncrl.core.child import PID, Worker
from asyncrl.core.group import Group

_open: "weakref.WeakSet[Workers]" = weakref.WeakSet()


def raise_failures(timeout: float = 0) -> None:
    """Called from every wait on a shared object: the peer may be a worker that failed before it ever took part."""
    for workers in list(_open):
        if workers._group.owner == os.getpid() and workers._group.channels and not workers._polling.locked():
            workers._poll(timeout)


def _call(fn: Callable[..., Any], args: tuple[Any, ...], worker: Worker) -> Any:
    return fn(worker.rank, *args)


class Workers:
    """Calls `fn(rank, *args)` in `count` processes, each seeded and with one maths thread.

    `start` is "fork", "spawn" (a fresh interpreter, for a function that uses CUDA) or "auto", which forks unless
    this process has used torch in a way that a fork does not survive.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        count: int = 1,
        args: Sequence[Any] = (),
        seed: int | None = None,
        start: Literal["auto", "fork", "spawn"] = "auto",
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be callable, got {fn!r}")
        self._group = Group(partial(_call, fn, tuple(args)), count, seed=seed, start=start)
        self._failure: WorkerError | None = None
        self._polling = threading.Lock()  # one thread may join while another waits on a shared object
        _open.add(self)

    @property
    def pids(self) -> list[int]:
        """The workers' process ids, by rank."""
        while not self._group.status[:, PID].all() and self._group.channels:
            self._poll(0.001)
        return self._group.status[:, PID].tolist()

    def _poll(self, timeout: float) -> None:
        with self._polling:
            try:
                self._group.poll(timeout)
            except WorkerError as error:
                self._failure = self._failure or error
                raise

    def join(self, *, timeout: float | None = None) -> list[Any]:
        """The function's results, by rank. A worker's exception or death stops the others and raises WorkerError.

        After a TimeoutError the workers go on, and `join` may be called again.
        """
        group, deadline = self._group, time.monotonic() + (math.inf if timeout is None else timeout)
        while group.channels and not self._failure:
            with suppress(WorkerError):
                self._poll(max(0, min(0.1, deadline - time.monotonic())))
                if group.channels and time.monotonic() >= deadline:
                    raise TimeoutError(f"workers {sorted(group.channels)} are still running after {timeout} s")
        self.close()
        if self._failure:
            raise self._failure
        if len(group.results) < len(group.inbox):
            raise ValueError("these Workers were closed before they finished")
        return [result for _, result in sorted(group.results.items())]

    def close(self) -> None:
        """Stops the workers that still run, and every process that they started."""
        _open.discard(self)
        self._group.stop()  # first, since it ends any other thread's poll
        with self._polling:
            self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
