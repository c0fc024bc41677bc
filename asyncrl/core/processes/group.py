"""The parent's side of a group of workers: starting, listening, explaining failures, stopping."""

import os
import pickle
import signal
import socket
import struct
import sys
import time
import weakref
from collections import deque
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, BinaryIO

from asyncrl.core.checks import WorkerError, unknown, whole
from asyncrl.core.host import PROC, read_text, signals_blocked, stopped
from asyncrl.core.processes import template
from asyncrl.core.processes.child import BUSY, CALLS, DUMP_STACK, EXIT_CODE, PID
from asyncrl.core.shared._csync import memory_file
from asyncrl.core.shared.segment import Segment

MAX_WORKERS = 1024
GRACEFUL_SECONDS = 10.0  # for workers to clean up, when nothing has gone wrong
LOOK_SECONDS = 0.05  # the least time between two checks for a stall
TEMPLATE = -1  # stands for the template process where a rank is expected


def fork_would_break_torch() -> bool:
    """True once CUDA has started, or `backward()` has run with a GPU in sight: a forked child could do neither."""
    torch = sys.modules.get("torch")
    if torch is None or torch.cuda.is_initialized():
        return torch is not None
    return any(read_text(name).startswith("pt_autograd") for name in PROC.glob("self/task/*/comm"))


def _stop(owner: int, control: socket.socket, pid: int, grace: list[float]) -> None:
    if os.getpid() == owner:
        with control, suppress(OSError):
            control.send(pickle.dumps(grace[0]))
        with suppress(ChildProcessError):  # the host may ignore SIGCHLD, or reap children itself
            while os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):
                os.kill(pid, signal.SIGCONT)


class Group:
    """Runs `task(worker)` in `count` processes.

    A worker fails if it spends over `stall` seconds inside one env call, in the middle of a message, or stopped.
    """

    def __init__(
        self, task: template.Task, count: int, *, seed: int | None, start: str = "fork", stall: float | None = None
    ) -> None:
        if whole("the number of workers", count) > MAX_WORKERS:
            raise ValueError(f"the number of workers must be at most {MAX_WORKERS}; got {count}")
        if start not in ("auto", "fork", "spawn"):
            raise ValueError(unknown("start method", start, ("auto", "fork", "spawn")))
        self.seed = None if seed is None else whole("seed", seed, 0)
        self.stall = stall
        self.owner = os.getpid()
        self.launched = 0
        self.results: dict[int, Any] = {}
        self.inbox: list[deque[Any]] = [deque() for _ in range(count)]
        self.channels: dict[int, Connection] = {}  # of the workers that are yet to report
        self.stacks: dict[int, BinaryIO] = {}
        self.still: dict[int, tuple[int, float]] = {}  # by rank: its count of env calls, and the seconds spent there
        self.stalled: dict[int, str] = {}  # by rank: the error that `poll` is yet to raise
        self.looked = time.monotonic()
        segment = Segment("the workers' status")
        self.status = template.status_array(segment, count)
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.grace = [template.GRACE_SECONDS]
        # Blocked until the template has its own handlers, and until this process knows how to stop it.
        with signals_blocked(), theirs, closing(segment):
            if start == "spawn" or (start == "auto" and fork_would_break_torch()):
                self.template = template.spawn(task, theirs, segment, count)
            else:
                self.template = template.fork(task, theirs, self.status)
            self.stop = weakref.finalize(self, _stop, self.owner, self.control, self.template, self.grace)
        try:
            for rank in range(count):
                self.start(rank)
        except BaseException:
            self.close()
            raise

    def start(self, rank: int) -> None:
        """Start a worker, or replace one. A replacement gets a new seed, so that it does not fail the same way."""
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever socket.setdefaulttimeout says
        theirs.setblocking(True)
        if self.stall:  # the kernel starts these afresh when this process is stopped and continued
            limit = struct.pack("ll", *divmod(int(min(max(self.stall, 0.1), 1e6) * 1e6), 10**6))
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        self.channels[rank] = Connection(ours.detach())
        self.stacks[rank] = open(memory_file(), "rb")  # noqa: SIM115
        self.inbox[rank].clear()
        self.still.pop(rank, None)
        self.stalled.pop(rank, None)
        order = pickle.dumps((rank, [] if self.seed is None else [self.seed, self.launched]))
        self.launched += 1
        with theirs, suppress(BrokenPipeError):  # a dead template shows as a dead worker
            socket.send_fds(self.control, [order], [theirs.fileno(), self.stacks[rank].fileno()])

    def send(self, rank: int, message: bytes) -> None:
        """Send a message to a worker. If the worker is dead or stalled, the next `poll` raises."""
        try:
            self.channels[rank].send_bytes(message)
        except BlockingIOError:
            self.stalled[rank] = self._explain_stall(rank)
        except ConnectionError:
            pass

    def poll(self, timeout: float = 0) -> None:
        """Take in what the workers have sent. Raise WorkerError, once, for each one that fails."""
        ready = wait(list(self.channels.values()), timeout)
        if self.stall:
            self._look_for_stalls(self.stall)
        for rank, channel in list(self.channels.items()):
            if rank in self.stalled:
                kind, value = "error", self.stalled.pop(rank)
            elif channel in ready:
                kind, value = self._read(rank)
            else:
                continue
            if kind == "message":
                self.inbox[rank].append(value)
            elif kind == "result":
                self.results[rank] = value
                self.channels.pop(rank).close()
            else:
                self.channels.pop(rank).close()
                error = WorkerError(value)
                error.rank = rank
                raise error

    def _read(self, rank: int) -> tuple[str, Any]:
        try:
            data = self.channels[rank].recv_bytes()
        except BlockingIOError:
            return "error", self._explain_stall(rank)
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

    def _look_for_stalls(self, limit: float) -> None:
        gap = time.monotonic() - self.looked
        if gap < LOOK_SECONDS or not self.channels:
            return
        self.looked += gap
        # Over a long gap the whole run may have been suspended, this process too, so little of it counts.
        gap = min(gap, max(limit / 10, 0.15))
        for rank in self.channels:
            row = self.status[rank]
            if self._time_still(rank, int(row[CALLS]), bool(row[BUSY]) or stopped(int(row[PID])), gap) > limit:
                self.stalled[rank] = self.stalled.get(rank) or self._explain_stall(rank)
        if self._time_still(TEMPLATE, 0, stopped(self.template), gap) > limit:
            os.kill(self.template, signal.SIGCONT)  # only it can replace or end a worker
            message = f"the workers' supervisor (process {self.template}) has been stopped for {limit:g} s"
            self.stalled.setdefault(min(self.channels), f"{message}, by a signal or a debugger")

    def _time_still(self, rank: int, calls: int, waiting: bool, gap: float) -> float:
        seen, seconds = self.still.pop(rank, (None, 0.0))
        if not waiting:
            return 0.0
        seconds = seconds + gap if calls == seen else 0.0
        self.still[rank] = calls, seconds
        return seconds

    def _explain_stall(self, rank: int) -> str:
        pid = int(self.status[rank, PID])
        text = f"{self._who(rank)} has not answered for {self.stall:g} s"
        if stopped(pid):
            return f"{text}: a signal or a debugger has stopped its process, {pid}"
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, DUMP_STACK)
            time.sleep(0.1)
        return f"{text}; raise stall_limit if it is merely slow{self._stack(rank)}"

    def _who(self, rank: int) -> str:
        busy = self.status[rank, BUSY]
        return f"env {busy - 1} (worker {rank})" if busy else f"worker {rank}"

    def _stack(self, rank: int) -> str:
        text = os.pread(self.stacks[rank].fileno(), 4096, 0).decode(errors="replace")
        return text and "\n\n" + text.partition("\nExtension modules")[0].strip()

    def close(self, *, graceful: bool = False, more_seconds: float = 0) -> None:
        """Send SIGTERM, then SIGKILL after a grace period, and return once no descendant is left."""
        if graceful:
            self.grace[0] = GRACEFUL_SECONDS + more_seconds
        self.stop()
        for channel in self.channels.values():
            channel.close()
        for stack in self.stacks.values():
            stack.close()
        self.channels.clear()
        self.status = self.status.copy()
