"""What runs inside a worker process: its set-up, its task, and the report of its result or error."""

import faulthandler
import multiprocessing
import os
import pickle
import random
import re
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy as np

from asyncrl.core.checks import WorkerError
from asyncrl.core.host import PROC, read_text
from asyncrl.core.processes.signals import uninterrupted
from asyncrl.core.shared.segment import HANDING_OVER

# A worker's row of the status array, one cache line. BUSY is the number of the env that it is inside, plus one.
PID, EXIT_CODE, BUSY, CALLS = range(4)
STATUS_WORDS = 8
DUMP_STACK = signal.SIGRTMIN + 6  # not SIGUSR1 or SIGUSR2, which schedulers send
MATHS_LIBRARY = re.compile(r"(openblas|libmkl_rt|lib[gi]?omp)[^/]*$")
THREAD_SETTERS = (
    "scipy_openblas_set_num_threads64_",
    "scipy_openblas_set_num_threads",
    "openblas_set_num_threads",
    "MKL_Set_Num_Threads",
    "omp_set_num_threads",
)
FORK_FAULTS = ("forked subprocess", "autograd's threading", "initialization error")


@dataclass
class Worker:
    rank: int
    channel: Connection
    status: np.ndarray
    cleanup: ExitStack = field(default_factory=ExitStack)  # runs after the report, so a slow close delays no error

    def send(self, value: object, kind: str = "message") -> None:
        self.channel.send_bytes(dumps((kind, value)))


def dumps(value: object) -> bytes:
    """Pickles by name where possible, so that a class from a notebook stays the same class across a fork."""
    token = HANDING_OVER.set(True)
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        return cloudpickle.dumps(value)
    finally:
        HANDING_OVER.reset(token)


def seed_globals(*entropy: int) -> None:
    """Seeds `random`, numpy and torch's CPU generator. With no entropy given, the system supplies it."""
    seed = int(np.random.SeedSequence(entropy or None).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def one_maths_thread() -> None:
    """Limits maths libraries to one thread. With more, a forked child hangs if its parent has used OpenMP."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    mapped = {line.split(None, 5)[-1] for line in read_text(PROC / "self/maps").splitlines()}
    for path in filter(MATHS_LIBRARY.search, mapped):
        for name in THREAD_SETTERS:
            with suppress(AttributeError, ImportError, OSError):
                import ctypes  # Python can be built without it

                getattr(ctypes.CDLL(path), name)(1)


def describe(who: str, error: BaseException) -> str:
    """Return one line that says what `who` raised, followed by the traceback."""
    text = f"{who} raised {type(error).__name__}: {error}"
    if isinstance(error, RuntimeError) and any(fault in str(error) for fault in FORK_FAULTS):
        text += '\nA forked process cannot use CUDA once its parent has: pass start="spawn" to Workers.'
    return f"{text}\n\n{''.join(traceback.format_exception(error)).rstrip()}"


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


class Stopped(SystemExit):
    """SIGTERM raises this in a worker, so that its `finally` blocks run."""


def _stop(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    uninterrupted.interrupt(Stopped(128 + number))


def work(load: Callable[[], Callable[[Worker], object]], worker: Worker, entropy: list[int], stack_fd: int) -> NoReturn:
    """Run a worker process from start to exit. Signals are blocked when it is called."""
    code = 1
    try:
        with worker.cleanup:
            try:
                signal.signal(signal.SIGTERM, _stop)
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
                faulthandler.enable(stack_fd, all_threads=False)
                faulthandler.register(DUMP_STACK, stack_fd, all_threads=False)
                multiprocessing.current_process().daemon = False  # so that an env may start processes
                task = load()
                one_maths_thread()
                seed_globals(*entropy)
                if torch := sys.modules.get("torch"):
                    torch.manual_seed(torch.initial_seed())  # queues the same seed for CUDA, without starting it
                worker.send(task(worker), "result")
                code = 0
            except Stopped:
                code = -signal.SIGTERM
            except BaseException as error:
                named = isinstance(error, WorkerError)
                worker.send(str(error) if named else describe(f"worker {worker.rank}", error), "error")
            signal.signal(signal.SIGTERM, lambda *_: None)
    finally:
        flush_output()
        if code < 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        os._exit(code)
