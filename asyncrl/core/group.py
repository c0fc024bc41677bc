"""The parent's side of a group of workers: starting, listening, explaining failures, stopping."""

import os
import pickle
import signal
import socket
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from asyncrl.core import template
from asyncrl.core._csync import memory_file
from asyncrl.core.checks import WorkerError, unknown, whole
from asyncrl.core.child import BUSY, CALLS, DUMP_STACK, EXIT_CODE, PID
from asyncrl.core.segment import Segment

MAX_WORKERS = 1024
GRACEFUL_SECONDS = 10.0  # for workers to clean up, when nothing has gone wrong


def fork_would_break_torch() -> bool:
    """True once CUDA has started, or `backward()` has run with a GPU in sight: a forked child could do neither."""
    torch = sys.modules.get("torch")
    if torch is None or torch.cuda.is_initialized():
        return torch is not None
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name.read_bytes().startswith(b"pt_autograd"):
                return True
    return False


def _stop(owner: int, control: socket.socket, join: Callable[[], object], grace: list[float]) -> None:
    if os.getpid() == owner:
        with control, suppress(OSError):
            control.send(pickle.dumps(grace[0]))
        with suppress(ChildProcessError):
            join()


class Group:
    """Runs `task(worker)` in `count` processes. `stall` is the longest that one may stay inside an env."""

    def __init__(
        self, task: template.Task, count: int, *, seed: int | None, start: str = "fork", stall: float | None = None
    ) -> None:
        if whole("the number of workers", count) > MAX_WORKERS:
            raise ValueError(f"the number of workers must be at most {MAX_WORKERS}; got {count}")
        if start not in ("auto", "fork", "spawn"):
            raise ValueError(unknown("start method", start, ("auto", "fork", "spawn")))
        self.seed, self.stall = None if seed is None else whole("seed", seed, 0), stall
        self.owner, self.launched = os.getpid(), 0
        self.results: dict[int, Any] = {}
        self.inbox: list[deque[Any]] = [deque() for _ in range(count)]
        self.channels: dict[int, Connection] = {}  # of the workers that are yet to report
        self.stacks: dict[int, Any] = {}
        self.progress: dict[int, tuple[int, float]] = {}  # by rank: its count of env calls, and since when
        segment = Segment("the workers' status")
        self.status = template.status_array(segment, count)
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.grace = [template.GRACE_SECONDS]
        # Blocked until the template has its own handlers, and until this process knows how to stop it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            if start == "spawn" or (start == "auto" and fork_would_break_torch()):
                join = template.spawn(task, theirs, segment, count)
            else:
                join = template.fork(task, theirs, self.status)
            self.stop = weakref.finalize(self, _stop, self.owner, self.control, join, self.grace)
        finally:
            theirs.close()
            segment.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for rank in range(count):
                self.start(rank)
        except BaseException:
            self.close()
            raise

    def start(self, rank: int) -> None:
        """Starts a worker, or replaces one. A replacement gets a new seed, so as not to repeat its fate."""
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever socket.setdefaulttimeout says
        theirs.setblocking(True)
        self.channels[rank] = Connection(ours.detach())
        self.stacks[rank] = open(memory_file(), "rb")  # noqa: SIM115
        self.inbox[rank].clear()
        self.progress.pop(rank, None)
        order = pickle.dumps((rank, [] if self.seed is None else [self.seed, self.launched]))
        self.launched += 1
        with theirs, suppress(BrokenPipeError):  # a dead template shows as a dead worker
            socket.send_fds(self.control, [order], [theirs.fileno(), self.stacks[rank].fileno()])

    def send(self, rank: int, message: bytes) -> None:
        with suppress(ConnectionError):  # `poll` will say why
            self.channels[rank].send_bytes(message)

    def poll(self, timeout: float = 0) -> None:
        """Takes in what the workers have sent. Raises WorkerError, once, for each one that fails."""
        ready = wait(list(self.channels.values()), timeout)
        for rank, channel in list(self.channels.items()):
            kind, value = self._read(rank) if channel in ready else ("error", self._stalled(rank))
            if kind == "message":
                self.inbox[rank].append(value)
            elif kind == "result":
                self.results[rank] = value
                self.channels.pop(rank).close()
            elif value:
                self.channels.pop(rank).close()
                error = WorkerError(value)
                error.rank = rank
                raise error

    def _read(self, rank: int) -> tuple[str, Any]:
        try:
            data = self.channels[rank].recv_bytes()
        except (EOFError, OSError):
            code = int(self.status[rank, EXIT_CODE])
            name = next((number.name for number in signal.Signals if number == -code), f"signal {-code}")
            how = f"was killed by {name}" if code < 0 else f"exited with status {code}" if code else "ended early"
            hint = "; the system may be out of memory" if code == -signal.SIGKILL else ""
            return "error", f"{self._who(rank)} {how}{hint}{self._stack(rank)}"
        try:
            return pickle.loads(data)
        except Exception as error:
            return "error", f"worker {rank} sent a value that cannot be unpickled: {error!r}"

    def _stalled(self, rank: int) -> str | None:
        calls, now = int(self.status[rank, CALLS]), time.monotonic()
        seen, since = self.progress.get(rank, (None, now))
        if calls != seen or not self.status[rank, BUSY]:
            self.progress[rank] = calls, now
        elif self.stall and now - since > self.stall:
            with suppress(ProcessLookupError):
                os.kill(self.status[rank, PID], DUMP_STACK)
            time.sleep(0.1)
            limit = f"{self.stall:g} s; raise stall_limit if it is merely slow"
            return f"{self._who(rank)} has not answered for {limit}{self._stack(rank)}"
        return None

    def _who(self, rank: int) -> str:
        busy = self.status[rank, BUSY]
        return f"env {busy - 1} (worker {rank})" if busy else f"worker {rank}"

    def _stack(self, rank: int) -> str:
        text = os.pread(self.stacks[rank].fileno(), 4096, 0).decode(errors="replace")
        return text and "\n\n" + text.partition("\nExtension modules")[0].strip()

    def close(self, *, graceful: bool = False) -> None:
        """Sends SIGTERM, then SIGKILL after a grace period, and returns once no descendant is left."""
        if graceful:
            self.grace[0] = GRACEFUL_SECONDS
        self.stop()
        for file in (*self.channels.values(), *self.stacks.values()):
            file.close()
        self.channels.clear()
        self.status = self.status.copy()
