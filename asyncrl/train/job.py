"""What the two modes are given, and what they send back."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.checks import WorkerError
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import Report
from asyncrl.train.envs import Envs
from asyncrl.train.settings import RunConfig


@dataclass
class Job:
    """`algorithm` is on the CPU, and has not started."""

    config: RunConfig
    envs: Envs
    algorithm: Algorithm
    steps: int  # taken by earlier attempts

    def seed(self, learner: int, slots: int, steps: int) -> int:
        """The first of a learner's env seeds. It moves with the step count, so a resumed run sees new episodes.

        It stays within 31 bits, since envs hand it to `np.random.seed` and to C libraries.
        """
        return (self.config.seed * 1_000_003 + steps) % 2**30 + learner * slots


class Mode(Protocol):
    """Hogwild or the trainer. Iterating trains."""

    def __iter__(self) -> Iterator[Report]: ...
    def state(self) -> AgentState: ...
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]: ...
    def set_attr(self, name: str, values: Any) -> None: ...


@dataclass
class Restarts:
    allowed: int
    count: int = 0

    def on_worker_error(self, error: WorkerError) -> None:
        """Counts a failed worker as one to replace, or raises its error if no restart is left."""
        if self.count >= self.allowed:
            raise error
        self.count += 1
        print(f"asyncrl: restart {self.count} of {self.allowed}: {str(error).splitlines()[0]}", file=sys.stderr)
