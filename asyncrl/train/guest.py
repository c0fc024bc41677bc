"""A run is a guest in the user's process: it borrows the signals, cores and random state, and gives them back."""

import os
import random
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch

from asyncrl.core.host import GROUP_SIGNALS

ENDING = (signal.SIGTERM, *GROUP_SIGNALS)  # what a terminal, a scheduler or torchrun sends to end a job
ALWAYS = (signal.SIGINT, signal.SIGTERM)  # a host that has a handler for one of the rest keeps it


class Terminated(SystemExit):
    """A signal, raised as SIGINT raises KeyboardInterrupt."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class Signals:
    """The first signal to end the job raises; later ones, and any after `hold`, let the run save and clean up first.

    One that is ignored, as under nohup, stays ignored.
    """

    def __init__(self) -> None:
        self.holding = False
        self.received: BaseException | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in ENDING if threading.current_thread() is threading.main_thread() else ():
            handler = signal.getsignal(number)
            ours = isinstance(getattr(handler, "__self__", None), Signals)
            if handler == signal.SIG_DFL or ours or (callable(handler) and number in ALWAYS):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def _handle(self, number: int, frame: object) -> None:
        self.received = self.received or (KeyboardInterrupt() if number == signal.SIGINT else Terminated(number))
        if not self.holding:
            self.holding = True
            raise self.received

    def hold(self) -> None:
        self.holding = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        # A signal to the whole group kills workers too; the signal is the cause, not their deaths.
        if self.received and error is not self.received and not isinstance(error, OSError):
            raise self.received from None


@contextmanager
def borrowed() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state(), torch.get_num_threads()
    cores = os.sched_getaffinity(0)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        torch.set_num_threads(states[3])
        os.sched_setaffinity(0, cores)
