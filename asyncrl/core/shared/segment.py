"""Shared memory that has no name, so that no kill can leak it."""

import copy
import errno
import fcntl
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from contextvars import ContextVar
from multiprocessing import context, reduction
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from asyncrl.core.checks import ceil_div, whole
from asyncrl.core.host import fits_in_dev_shm, free_memory, readable_size, signals_blocked
from asyncrl.core.shared._csync import memory_file

Field = tuple[tuple[int, ...], DTypeLike]  # a shape and a dtype
Views = TypeVar("Views")
CACHE_LINE = 64
HANDING_OVER = ContextVar("handing_over", default=False)  # true while pickling for a live process of the same family


def parse_field(name: str, field: Any) -> tuple[tuple[int, ...], np.dtype]:
    """Check a (shape, dtype) pair from the user."""
    try:
        shape, dtype = field
        shape = tuple(whole("a dimension", n, 0) for n in ([shape] if np.ndim(shape) == 0 else shape))
        dtype = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name!r} must be a (shape, dtype) pair, such as ((4,), 'float32'): {error}") from None
    if dtype.kind not in "biufc":
        raise ValueError(f"{name!r} has dtype {dtype}; only numbers and booleans can be shared")
    return shape, dtype.newbyteorder("=")


def require_memory(what: str, nbytes: int, remedy: str) -> None:
    if nbytes > (free := free_memory()):
        raise OSError(f"{what} needs {readable_size(nbytes)} of memory and {readable_size(free)} is free. {remedy}.")


def _shared_file() -> int:
    """Open a file with no name. It lies in /dev/shm, unless the system has none."""
    untracked: dict[str, Any] = {"track": False} if sys.version_info >= (3, 13) else {}
    name = f"psm_{os.urandom(8).hex()}"
    try:
        from multiprocessing import resource_tracker, shared_memory

        if not untracked:
            # Python's resource tracker should outlast a signal to the group. Starting it unblocks some signals and
            # takes milliseconds, so that must be over before the file has a name.
            with signals_blocked():
                resource_tracker.ensure_running()
        with signals_blocked():
            named: Any = shared_memory.SharedMemory(name, create=True, size=1, **untracked)
            with closing(named):
                named.unlink()
                os.ftruncate(named._fd, 0)
                return os.dup(named._fd)
    except (ImportError, OSError):
        return memory_file()
    finally:  # a signal that another thread took can still interrupt this one
        with suppress(OSError):
            os.unlink(f"/dev/shm/{name}")


def _reserve(fd: int, nbytes: int) -> None:
    try:
        os.posix_fallocate(fd, 0, nbytes)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EPERM):
            raise
        # Writing reserves pages too. The lock keeps these zeros off what another process has grown and filled.
        fcntl.lockf(fd, fcntl.LOCK_EX)
        try:
            while (size := os.fstat(fd).st_size) < nbytes:
                os.pwrite(fd, bytes(min(nbytes - size, 1 << 20)), size)
        finally:
            fcntl.lockf(fd, fcntl.LOCK_UN)


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


class Segment:
    """Zeroed bytes, with every page reserved: a sparse segment would end in SIGBUS.

    The bytes lie in /dev/shm if they fit there, and otherwise in anonymous memory. A segment may reach other processes
    before its size is known, so it holds a file of each kind until one process has chosen by its first `grow`. One
    that will grow again must be `anonymous`, since /dev/shm may be full by then.

    An array made from `bytes` keeps its mapping alive, so it stays valid after `close`.
    """

    def __init__(self, what: str, remedy: str = "Ask for less", *, anonymous: bool = False) -> None:
        self._adopt([memory_file()] if anonymous else [_shared_file(), memory_file()], what, remedy)

    def _adopt(self, fds: list[int], what: str, remedy: str) -> None:
        self._fds = fds
        self._what = what
        self._remedy = remedy
        self._release = weakref.finalize(self, _close_all, fds)
        self.bytes = np.zeros(0, np.uint8)

    def _choose_file(self, nbytes: int) -> None:
        in_dev_shm, anonymous = self._fds
        if not any(os.fstat(fd).st_size for fd in self._fds) and fits_in_dev_shm(nbytes):
            try:
                _reserve(in_dev_shm, nbytes)
            except OSError:  # Someone else took the room meanwhile.
                os.ftruncate(in_dev_shm, 0)
        unused = anonymous if os.fstat(in_dev_shm).st_size else in_dev_shm
        self._fds.remove(unused)
        os.close(unused)

    def grow(self, nbytes: int) -> np.ndarray:
        """Map at least `nbytes`. Any process may call it at any time: a segment never shrinks."""
        if nbytes > len(self.bytes):
            if not self._fds:
                raise ValueError(f"{self._what} is closed")
            if (more := nbytes - sum(os.fstat(fd).st_size for fd in self._fds)) > 0:
                require_memory(self._what, more, self._remedy)
            if len(self._fds) > 1:
                self._choose_file(nbytes)
            if nbytes > os.fstat(self._fds[0]).st_size:
                _reserve(self._fds[0], nbytes)
            self.bytes = np.frombuffer(mmap.mmap(self._fds[0], 0), np.uint8)
        return self.bytes

    def arrays(self, fields: Mapping[Any, Field], align: int = CACHE_LINE) -> dict[Any, np.ndarray]:
        """Lay `fields` out from the start. Every process that gives the same fields sees the same arrays."""
        spans = []
        end = 0
        for shape, dtype in fields.values():
            step = max(align, np.dtype(dtype).alignment)
            start = ceil_div(end, step) * step
            end = start + math.prod(shape) * np.dtype(dtype).itemsize
            spans.append(slice(start, end))
        data = self.grow(max(end, 1))
        return {
            name: data[span].view(dtype).reshape(shape)
            for span, (name, (shape, dtype)) in zip(spans, fields.items(), strict=True)
        }

    def close(self) -> None:
        self._release()
        self.bytes = np.zeros(0, np.uint8)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = type(self)(self._what, self._remedy)
        twin.grow(len(self.bytes))[:] = self.bytes
        return twin

    def __getstate__(self) -> tuple[list[Any], str, str]:
        if not self._fds:
            raise ValueError(f"{self._what} is closed")
        return [reduction.DupFd(fd) for fd in self._fds], self._what, self._remedy

    def __setstate__(self, state: tuple[list[Any], str, str]) -> None:
        self._adopt([fd.detach() for fd in state[0]], *state[1:])


class Shared(Generic[Views]):
    """An object that lives in one segment: a context manager that can be handed to another process.

    A subclass builds its views in `_attach` and keeps them in `_views`. Its other attributes must pickle.
    """

    _segment: Segment
    _views: Views | None = None
    _TO_COPY: str  # tells the user how to get at the data, when a copy or a pickle is refused
    _COPIES = False  # whether a copy of the bytes is a sound object, whatever other processes are doing

    def __init_subclass__(cls) -> None:
        reduction.register(cls, cls._hand_over)  # for multiprocessing's queues, pipes and pools

    def _create(self, what: str, remedy: str = "Ask for less") -> None:
        self._segment = Segment(what, remedy)
        try:
            self._views = self._attach()
        except BaseException:
            self._segment.close()
            raise

    def _attach(self) -> Views:
        raise NotImplementedError

    def _open(self) -> Views:
        if (views := self._views) is None:
            raise ValueError(f"this {type(self).__name__} is closed")
        return views

    def close(self) -> None:
        """Release this process's handle. Other processes keep theirs, and arrays already taken stay valid.

        A thread of this process that waits on the object gets a ValueError.
        """
        self._views = None
        self._segment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        self._open()
        if not self._COPIES:
            raise TypeError(
                f"a {type(self).__name__} cannot be copied, since others may be writing to it. {self._TO_COPY}."
            )
        twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def _hand_over(self) -> tuple[Callable[..., object], tuple[type], dict[str, Any]]:
        return object.__new__, (type(self),), self.__getstate__()

    def __reduce__(self) -> tuple[Callable[..., object], tuple[type], dict[str, Any]]:
        if context.get_spawning_popen() is None and not HANDING_OVER.get():
            raise TypeError(
                f"a {type(self).__name__} cannot be pickled, since its data stays in shared memory. {self._TO_COPY}. "
                "To share it with another process, pass it to Workers or through multiprocessing."
            )
        return self._hand_over()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_views"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._views = self._attach()
