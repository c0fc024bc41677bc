"""Timing an env's first calls, to tell whether it waits for something else, and whether its steps are uneven."""

import math
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

STEPS = 16  # An env is timed for this many steps,
MOST_STEPS = 512  # or for this many if it has slept in a few calls only,
SECONDS = 0.5  # but for no longer than this once it has taken three.
LEAST_TIMED = 100e-6  # A timed step follows a sleep, so a shorter time is mostly that of filling the caches,
CHEAP_STEP = 15e-6  # and counts as this, which a cheap env in Python takes once it is warm.
LEAST_WAIT = 100e-6  # A step that waits for less is not worth a process of its own.
LONG_SECONDS = 0.05  # A call that takes this long holds up the other envs, however rare it is.
LEAST_WORK = 2e-3  # Where steps compute for less, acting on them one at a time would cost more than their unevenness.
# Steps are uneven if their standard deviation is above this share of their mean: where they wait, and where they do
# not. A machine's own noise must not make them so, since envs that step together can be repeated.
UNEVEN = {True: 0.5, False: 1.0}


class Call(NamedTuple):
    """The seconds for which one call has computed, and those for which it has slept."""

    work: float
    wait: float

    def has_slept(self) -> bool:
        return self.wait > max(self.work, LEAST_WAIT)


class Timing(NamedTuple):
    waits: bool = False
    unevenness: str = ""  # If the envs would hold each other up, this says how.
    step: float = 0.0  # The seconds that a step computes for, to the nearest power of ten, which noise seldom moves.


class Calls(NamedTuple):
    """An env's timed calls. The first of each kind may load things, and so says little."""

    resets: list[Call]
    steps: list[Call]

    def are_too_few(self) -> bool:
        is_in_doubt = any(map(Call.has_slept, [*self.resets, *self.steps[1:]])) and not self._waits_often()
        has_time = sum(map(sum, self._later())) < SECONDS
        return len(self.steps) < 3 or (has_time and len(self.steps) < (MOST_STEPS if is_in_doubt else STEPS))

    def _later(self) -> list[Call]:
        return [*self.resets[1:], *self.steps[1:]]

    def is_reset_in_doubt(self) -> bool:
        """Tell whether the verdict would rest on a long first reset alone."""
        return len(self.resets) == 1 and sum(self.resets[0]) > LONG_SECONDS and not self._waits_often()

    def _waits_often(self) -> bool:
        """One or two sleeps may only have read a file."""
        calls = self._later()
        are_many = sum(map(Call.has_slept, calls)) > min(2, len(calls) // 2)
        return are_many and Call(*map(statistics.fmean, zip(*calls, strict=True))).has_slept()

    def judged(self) -> Timing:
        if len(self.steps) < 3:
            return Timing()
        reset, steps = self.resets[-1], self.steps[1:]
        waits = self._waits_often() or any(call.wait > max(call.work, LONG_SECONDS) for call in (reset, *steps))
        seconds = list(map(sum, steps))
        mean = statistics.fmean(seconds)
        work = statistics.median(call.work for call in steps)
        step = CHEAP_STEP if work < LEAST_TIMED else 10.0 ** round(math.log10(work))
        if not waits and mean < LEAST_WORK:
            return Timing(step=step)
        if sum(reset) > max(LEAST_WORK if waits else LONG_SECONDS, 10 * mean):
            return Timing(waits, f"a reset takes {_ms(sum(reset))} ms, and a step {_ms(mean)} ms", step)
        if statistics.pstdev(seconds) > UNEVEN[waits] * mean:
            return Timing(waits, f"steps take from {_ms(min(seconds))} to {_ms(max(seconds))} ms", step)
        return Timing(waits, step=step)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{int(seconds < 0.01)}f}"


def timed(function: Callable[..., Any], calls: list[Call]) -> Callable[..., Any]:
    """Time off the CPU counts as a wait only if the call gave the CPU up, so a busy machine makes no env wait.

    Only this thread's time is work, since a BLAS library's idle threads spin for a while after they have started.
    """

    def switches() -> int:
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    time.sleep(1e-4)
    are_counted = switches() > 0  # Some sandboxes count none.

    def call(*args: Any, **kwargs: Any) -> Any:
        before, start, work = switches(), time.perf_counter(), time.thread_time()
        result = function(*args, **kwargs)
        work, wall = time.thread_time() - work, time.perf_counter() - start
        calls.append(Call(work, max(wall - work, 0) if switches() > before or not are_counted else 0))
        return result

    return call
