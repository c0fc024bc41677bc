"""What a run keeps as it goes: rows of metrics, and checkpoints."""

import math
import time
from collections.abc import Callable
from typing import Any

from asyncrl.train.checkpoint import Checkpoint
from asyncrl.train.folder import RunFolder
from asyncrl.train.job import Job, Restarts
from asyncrl.train.monitor import WINDOW, Monitor


class Recorder:
    """`header` is the part of a checkpoint that never changes. `write_back` brings the agent up to date."""

    def __init__(
        self,
        job: Job,
        header: Checkpoint,
        resumed: Checkpoint | None,
        folder: RunFolder | None,
        restarts: Restarts,
    ) -> None:
        self.job, self.header, self.folder, self.restarts = job, header, folder, restarts
        self.write_back: Callable[[], None] = lambda: None
        self.monitor = Monitor(job.settings.target_return, resumed["monitor"] if resumed else None)
        # A lucky start must not stay the best for ever, so a fuller window of episodes beats a higher mean.
        self.best: tuple[int, float] = tuple(resumed["best"]) if resumed else (-1, 0.0)
        self._unsaved_best: Checkpoint | None = None
        self._logged_steps, self._logged_at, self._saved_at = self.monitor.steps, -math.inf, time.monotonic()
        self._opening = self.checkpoint() if folder else None

    def checkpoint(self) -> Checkpoint:
        self.write_back()
        agent, monitor = self.job.agent.state(), self.monitor.state()
        agent["tallies"]["steps"].fill_(monitor["steps"])  # Hogwild's workers are a little ahead of their reports
        return {**self.header, "agent": agent, "monitor": monitor, "restarts": self.restarts.count, "best": self.best}

    def row(self) -> dict[str, Any]:
        return {**self.monitor.row(), "total_steps": self.job.settings.steps, "restarts": self.restarts.count}

    def log(self, *, final: bool = False) -> dict[str, Any] | None:
        """Makes a row if one is due, and returns it."""
        s, now = self.job.settings, time.monotonic()
        if self.monitor.steps == self._logged_steps or (now - self._logged_at < s.log_seconds and not final):
            return None
        self._logged_steps, self._logged_at, row = self.monitor.steps, now, self.row()
        if self.folder:
            if self._opening:  # not sooner, so that a run that cannot start leaves no folder in the next one's way
                self.folder.begin(self._opening)
                self._opening = None
            score = min(row["episodes"], WINDOW), row["mean_return"] or 0.0
            if score >= self.best or score[0] < WINDOW:
                self.best = score
                self._unsaved_best = self.checkpoint()
            self.folder.log(row)
            if now - self._saved_at >= s.checkpoint_seconds and not final:
                self.save()
        return row

    def save(self) -> None:
        if self.folder and not self._opening:
            self.folder.save(self.checkpoint(), self._unsaved_best)
            self._unsaved_best, self._saved_at = None, time.monotonic()
