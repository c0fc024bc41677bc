"""Supervised processes for the caller's own function."""

import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

from asyncrl.core.checks import WorkerError
from asyncrl.core.child import PID, Worker
from asyncrl.core.group import Group

_open: "weakref.WeakSet[Workers]" = weakref.WeakSet()


def raise_failures(timeout: float = 0) -> None:
    """Called from every wait on a shared object: the peer may be a worker that failed before it ever took part."""
    for workers in list(_open):
        if workers._group.owner == os.getpid() and workers._group.channels:
            workers._watch(workers._group.poll, timeout)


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
        _open.add(self)

    @property
    def pids(self) -> list[int]:
        """The workers' process ids, by rank."""
        while not self._group.status[:, PID].all() and self._group.channels:
            self._watch(self._group.poll, 0.001)
        return self._group.status[:, PID].tolist()

    def _watch(self, wait: Callable[[Any], Any], timeout: float | None) -> Any:
        try:
            return wait(timeout)
        except WorkerError as error:
            self._failure = self._failure or error
            raise

    def join(self, *, timeout: float | None = None) -> list[Any]:
        """The function's results, by rank. A worker's exception or death stops the others and raises WorkerError.

        After a TimeoutError the workers go on, and `join` may be called again.
        """
        try:
            if self._failure:
                raise self._failure
            if self not in _open and len(self._group.results) < len(self._group.inbox):
                raise ValueError("these Workers were closed before they finished")
            results = self._watch(self._group.join, timeout)
        except WorkerError:
            self.close()
            raise
        self.close()
        return results

    def close(self) -> None:
        """Stops the workers that still run, and every process that they started."""
        _open.discard(self)
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
