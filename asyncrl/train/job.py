"""What the two modes are given, and what they send back."""

import sys
import time
from dataclasses import dataclass, field

from asyncrl.core.checks import WorkerError
from asyncrl.sampler.collect import Rollout
from asyncrl.sampler.host import Factory
from asyncrl.train.agent import Agent
from asyncrl.train.settings import Settings


@dataclass
class Job:
    factory: Factory
    settings: Settings
    agent: Agent
    stack: int  # the frames in an observation, where it is known to be a stack of them

    def seed(self, learner: int) -> int:
        """The first of a learner's env seeds. It moves with the step count, so a resumed run sees new episodes.

        It stays within 31 bits, since envs hand it to `np.random.seed` and to C libraries.
        """
        return (self.settings.seed * 1_000_003 + self.agent.steps) % 2**30 + learner * self.settings.num_envs


@dataclass
class Report:
    """What a learner has done since its last report. Times are `time.monotonic()`."""

    began: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    steps: int = 0  # of the whole run
    episodes: list[dict[str, float]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # the learner's totals, by what they went on
    gauges: dict[str, float] = field(default_factory=dict)
    learner: int = 0

    def add(self, rollout: Rollout, steps: int) -> None:
        self.episodes += rollout.episodes
        self.ended, self.steps = time.monotonic(), steps


@dataclass
class Restarts:
    allowed: int
    count: int = 0

    def forgive(self, error: WorkerError) -> None:
        """Counts a failed worker as one to replace, or raises its error if no restart is left."""
        if self.count >= self.allowed:
            raise error
        self.count += 1
        print(f"asyncrl: restart {self.count} of {self.allowed}: {str(error).splitlines()[0]}", file=sys.stderr)
