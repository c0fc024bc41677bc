"""Timing an env's first calls, to tell whether it waits for something else, and whether its steps are uneven."""

import resource
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

STEPS = 16  # An env is timed for this many steps,
SECONDS = 0.5  # or for this long if it has taken three.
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


class Timing(NamedTuple):
    waits: bool = False
    unevenness: str = ""  # If the envs would hold each other up, this says how.


class Calls(NamedTuple):
    """An env's timed calls. The first of each kind may load things, and so says little."""

    resets: list[Call]
    steps: list[Call]

    def are_too_few(self) -> bool:
        return len(self.steps) < 3 or (len(self.steps) < STEPS and sum(map(sum, self.steps[1:])) < SECONDS)

    def is_reset_in_doubt(self) -> bool:
        """Tell whether the verdict would rest on a long first reset alone."""
        return len(self.resets) == 1 and sum(self.resets[0]) > LONG_SECONDS and not self._always_waits()

    def _always_waits(self) -> bool:
        steps = self.steps[1:] or [Call(0, 0)]
        return statistics.median(x.wait for x in steps) > max(statistics.fmean(x.work for x in steps), LEAST_WAIT)

    def judged(self) -> Timing:
        if len(self.steps) < 3:
            return Timing()
        reset, steps = self.resets[-1], self.steps[1:]
        waits = self._always_waits() or any(call.wait > max(call.work, LONG_SECONDS) for call in (reset, *steps))
        seconds = list(map(sum, steps))
        mean = statistics.fmean(seconds)
        if not waits and mean < LEAST_WORK:
            return Timing()
        if sum(reset) > max(LONG_SECONDS, 10 * mean):
            return Timing(waits, f"a reset takes {_ms(sum(reset))} ms, and a step {_ms(mean)} ms")
        if statistics.pstdev(seconds) > UNEVEN[waits] * mean:
            return Timing(waits, f"steps take from {_ms(min(seconds))} to {_ms(max(seconds))} ms")
        return Timing(waits)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{int(seconds < 0.01)}f}"


def timed(function: Callable[..., Any], calls: list[Call]) -> Callable[..., Any]:
    """Time off the CPU counts as a wait only if the call gave the CPU up, so a busy machine makes no env wait."""

    def switches() -> int:
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    time.sleep(1e-4)
    are_counted = switches() > 0  # Some sandboxes count none.

    def call(*args: Any, **kwargs: Any) -> Any:
        before, start, work = switches(), time.perf_counter(), time.process_time()
        result = function(*args, **kwargs)
        work, wall = time.process_time() - work, time.perf_counter() - start
        calls.append(Call(work, max(wall - work, 0) if switches() > before or not are_counted else 0))
        return result

    return call
