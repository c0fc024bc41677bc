"""Supervised processes for the caller's own function."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NoReturn, Self

from asyncrl.core.checks import WorkerError, deadline_after
from asyncrl.core.processes.child import PID, Worker
from asyncrl.core.processes.group import Group

_open: "weakref.WeakValueDictionary[int, Workers]" = weakref.WeakValueDictionary()


def raise_failures(timeout: float = 0) -> None:
    """Raise the failure of any open Workers. Every wait on a shared object calls it, as its peer may have died."""
    for reference in _open.valuerefs():  # A copy, since another thread may start Workers meanwhile
        if (workers := reference()) and workers._group.owner == os.getpid():
            workers._poll(timeout)


def _call(fn: Callable[..., object], args: tuple[object, ...], worker: Worker) -> object:
    return fn(worker.rank, *args)


class Workers:
    """Runs a function in supervised processes, each with one maths thread.

    Args:
        fn: The function, which each process calls as `fn(rank, *args)`.
        count: Number of processes. Their ranks run from 0 to `count - 1`.
        args: Further arguments, the same for every process. They may include shared objects, such as a Ring.
        seed: Source of the processes' seeds for `random`, numpy and torch. Each process gets a different one.
        start: "fork", "spawn" (a fresh interpreter, for a function that uses CUDA) or "auto", which forks unless this
            process has used torch in a way that a fork does not survive.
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
        self._closed = False
        self._polling = threading.RLock()  # reentrant, since a signal handler may call `close`
        _open[id(self)] = self

    @property
    def pids(self) -> list[int]:
        """The workers' process ids, by rank."""
        while not self._group.status[:, PID].all() and self._group.channels and not self._closed:
            self._poll(0.001)
        return self._group.status[:, PID].tolist()

    def _poll(self, timeout: float) -> None:
        """Take in the workers' messages, unless another thread is doing so for the whole of `timeout`."""
        if self._closed or not self._polling.acquire(timeout=timeout):
            return
        try:
            if self._group.channels:
                self._group.poll(timeout)
        except WorkerError as error:
            self._failure = self._failure or error
            raise
        finally:
            self._polling.release()

    def join(self, *, timeout: float | None = None) -> list[Any]:
        """Wait for the results and return them by rank. If a worker fails, it stops the rest and raises WorkerError.

        After `timeout` seconds it raises TimeoutError; the workers go on, and `join` may be called again.
        """
        group = self._group
        deadline = deadline_after(timeout)
        while group.channels and not (self._failure or self._closed):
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
        """Stop the workers that still run, and every process that they started."""
        self._closed = True
        _open.pop(id(self), None)
        if self._group.owner == os.getpid():
            with self._polling:
                self._group.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("Workers cannot be copied or pickled: they belong to the process that started them")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
