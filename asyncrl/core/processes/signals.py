"""Turning the signals that end a job into exceptions, for as long as a run lasts."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self

from asyncrl.core.host import GROUP_SIGNALS

ENDING = (signal.SIGTERM, *GROUP_SIGNALS)  # A terminal, a scheduler or torchrun ends a job with these.
ALWAYS = (signal.SIGINT, signal.SIGTERM)  # A host's own handler for any other signal is left in place.


class Terminated(SystemExit):
    """A signal other than SIGINT raises this, as SIGINT raises KeyboardInterrupt."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class _Uninterrupted:
    """A signal's exception waits until this block is over, so that what it changes is never saved half done."""

    def __init__(self) -> None:
        self._is_inside = False
        self._postponed: BaseException | None = None

    def __enter__(self) -> None:
        self._is_inside = threading.current_thread() is threading.main_thread()

    def __exit__(self, *error: object) -> None:
        self._is_inside = False
        if postponed := self._postponed:
            self._postponed = None
            raise postponed

    def interrupt(self, error: BaseException) -> None:
        if not self._is_inside:
            raise error
        self._postponed = error


uninterrupted = _Uninterrupted()


class Signals:
    """The first signal to end the job raises; later ones, and any after `hold`, let the run save and clean up first.

    A signal that is ignored, as under nohup, stays ignored.
    """

    def __init__(self) -> None:
        self.holding = False
        self.received: BaseException | None = None
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in ENDING:
            handler = signal.getsignal(number)
            ours = isinstance(getattr(handler, "__self__", None), Signals)
            if handler == signal.SIG_DFL or ours or (callable(handler) and number in ALWAYS):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def _handle(self, number: int, frame: object) -> None:
        self.received = self.received or (KeyboardInterrupt() if number == signal.SIGINT else Terminated(number))
        if not self.holding:
            self.holding = True
            uninterrupted.interrupt(self.received)

    def hold(self) -> None:
        self.holding = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        # A signal to the whole group kills workers too; the signal is the cause, not their deaths.
        if self.received and error is not self.received and not isinstance(error, OSError):
            raise self.received from None
