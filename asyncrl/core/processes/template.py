"""The template: one single-threaded process that forks every worker of a group, and outlives them all.

It is made before the parent pins memory or starts CUDA or gloo, so a worker can be replaced safely at any time.
It runs none of the user's code, so it always notices when the parent dies, and then ends every descendant.
"""

import gc
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import context, popen_spawn_posix
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from asyncrl.core.host import GROUP_SIGNALS, children
from asyncrl.core.processes.child import EXIT_CODE, PID, STATUS_WORDS, Worker, flush_output, work
from asyncrl.core.shared._csync import adopt_orphans, memory_file, signal_when_orphaned
from asyncrl.core.shared.segment import Segment

Task = Callable[[Worker], object]
GRACE_SECONDS = 1.0  # between SIGTERM and SIGKILL, unless the parent asks for more


def status_array(segment: Segment, count: int) -> np.ndarray:
    return segment.arrays({"status": ((count, STATUS_WORDS), np.int64)})["status"]


def fork(task: Task, control: socket.socket, status: np.ndarray) -> int:
    """Start a template as a copy of this process. Return its pid."""
    parent = os.getpid()
    flush_output()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, and importing numpy starts one
        pid = os.fork()
    if pid == 0:
        Template(lambda: task, control, status, parent).serve()
    return pid


class _Inherited(list[int]):
    """Collects the descriptors of shared objects as they are pickled, as multiprocessing's own spawn does."""

    DupFd = popen_spawn_posix._DupFd

    def duplicate_for_child(self, fd: int) -> int:
        self.append(fd)
        return fd


def spawn(task: Task, control: socket.socket, status: Segment, count: int) -> int:
    """Start a template as a fresh interpreter. Each worker unpickles the task, so the template imports no torch."""
    import cloudpickle

    inherited: Any = _Inherited([control.fileno()])
    context.set_spawning_popen(inherited)
    try:
        setup = pickle.dumps((cloudpickle.dumps(task), control.fileno(), status, count, os.getpid()))
    finally:
        context.set_spawning_popen(None)
    with open(memory_file(), "w+b") as file:
        file.write(setup)
        file.seek(0)
        code = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as t; t.resume()"
        process = subprocess.Popen([sys.executable, "-c", code], stdin=file, pass_fds=inherited)
    process.returncode = 0  # the group reaps it, so Popen must neither do so nor warn
    return process.pid


def resume() -> NoReturn:
    task, control, status, count, parent = pickle.load(sys.stdin.buffer)
    Template(lambda: pickle.loads(task), socket.socket(fileno=control), status_array(status, count), parent).serve()


class Template:
    def __init__(self, load: Callable[[], Task], control: socket.socket, status: np.ndarray, parent: int) -> None:
        self.load = load
        self.control = control
        self.status = status
        self.parent = parent
        self.workers: dict[int, tuple[int, socket.socket]] = {}  # by pid: the rank, and its end of its channel

    def serve(self) -> NoReturn:
        try:
            gc.freeze()  # keeps the parent's pages shared, and its garbage unfinalised
            adopt_orphans()
            signal_when_orphaned(signal.SIGCONT)  # so that it cleans up even if it has been stopped
            self.alarm, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
            # Workers inherit these. A handler, unlike SIG_IGN, does not reach the programs that an env starts.
            heeded = [number for number in GROUP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
            for number in (signal.SIGTERM, signal.SIGCHLD, *heeded):
                signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            self.end(self.follow_orders())
        finally:
            os._exit(0)

    def follow_orders(self) -> float:
        """Start workers until told to stop or orphaned. Return the grace period."""
        while os.getppid() == self.parent:
            if self.sleep(0.2, self.control.fileno()):
                message, fds, _, _ = socket.recv_fds(self.control, 4096, 2)
                if not fds:
                    return pickle.loads(message) if message else GRACE_SECONDS
                rank, entropy = pickle.loads(message)
                self.start(rank, entropy, *fds)
        return GRACE_SECONDS

    def sleep(self, seconds: float, *fds: int) -> bool:
        """Sleeps until one of `fds` is readable (True) or a child ends, and reports the workers that have."""
        poller = select.poll()
        for fd in (self.alarm, *fds):
            poller.register(fd, select.POLLIN)
        ready = [fd for fd, _ in poller.poll(seconds * 1000) if fd != self.alarm]
        with suppress(BlockingIOError):
            os.read(self.alarm, 4096)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self.workers:
                    rank, channel = self.workers.pop(ended[0])
                    self.status[rank, EXIT_CODE] = os.waitstatus_to_exitcode(ended[1])
                    channel.shutdown(socket.SHUT_RDWR)  # an end of file, even if a grandchild holds the socket
                    channel.close()
        return bool(ready)

    def start(self, rank: int, entropy: list[int], channel: int, stack: int) -> None:
        for pid, (other, _) in self.workers.items():
            if other == rank:  # being replaced
                os.kill(pid, signal.SIGKILL)
        while any(other == rank for other, _ in self.workers.values()):
            self.sleep(0.01)
        self.status[rank] = 0
        for fd in (channel, stack):
            os.set_inheritable(fd, False)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        pid = os.fork()
        if pid == 0:
            signal_when_orphaned(signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self.control, *(end for _, end in self.workers.values())):
                inherited.close()
            self.status[rank, PID] = os.getpid()
            work(self.load, Worker(rank, Connection(channel), self.status[rank]), entropy, stack)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self.workers[pid] = rank, socket.socket(fileno=channel)
        os.close(stack)

    def end(self, grace: float) -> None:
        for pid in self.workers:
            os.kill(pid, signal.SIGTERM)
            os.kill(pid, signal.SIGCONT)
        deadline = time.monotonic() + grace
        while self.workers and time.monotonic() < deadline:
            self.sleep(0.05)
        with suppress(ChildProcessError):
            # waitid raises once no child is left. Without /proc, the orphans among them cannot be found.
            while os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) or self.workers or children():
                for pid in {*self.workers, *children()}:
                    os.kill(pid, signal.SIGKILL)
                self.sleep(0.01)
