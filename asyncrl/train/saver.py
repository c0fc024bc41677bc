"""What a run keeps as it goes: rows of metrics, and checkpoints."""

import math
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from asyncrl.runs.checkpoint import AgentState, Checkpoint
from asyncrl.runs.folder import BEST, LATEST, RunFolder
from asyncrl.runs.metrics import WINDOW, Metrics, Row
from asyncrl.runs.plain import lost_keys, space_to_plain
from asyncrl.train.backends.cpu import Device
from asyncrl.train.job import Restarts
from asyncrl.train.plan import Plan
from asyncrl.train.state import not_finite, snapshot


class Saver:
    """`state` gives what has been learnt so far. The mode that trains replaces it with its own."""

    def __init__(
        self, plan: Plan, resumed: Checkpoint | None, folder: RunFolder | None, restarts: Restarts, launch: str
    ) -> None:
        self.config = plan.job.config
        self.folder = folder
        self.restarts = restarts
        self.metrics = Metrics(self.config.target_return, resumed["monitor"] if resumed else None)
        first = snapshot(plan.job.algorithm, Device())
        self.state: Callable[[], AgentState] = lambda: first
        self.begun = False  # the folder holds this run
        # A lucky start must not stay the best for ever, so a fuller window of episodes beats a higher mean.
        self._best = (resumed["best"][0], resumed["best"][1]) if resumed else (-1, 0.0)
        self._unsaved_best: Checkpoint | None = None
        self._logged_steps = self.metrics.steps
        self._logged_at = -math.inf
        self._saved_at = time.monotonic()
        self._always_infinite = not_finite(first)  # such as an attention mask
        if folder:
            if lost := lost_keys(plan.settings["env_kwargs"]):
                text = f"the run folder cannot keep the env's {', '.join(lost)}: pass that again to evaluate or resume"
                warnings.warn(text, stacklevel=2)
            self._header: Any = {
                "settings": plan.settings,
                "spaces": tuple(map(space_to_plain, plan.probe.spaces)),
                "own_model": plan.own_model,
                "head": plan.job.algorithm.policy.head,
                "launch": launch,
            }
            self._opening = self._checkpoint()

    def _checkpoint(self) -> Checkpoint:
        agent = self.state()
        if spoiled := not_finite(agent) - self._always_infinite:
            raise FloatingPointError(
                f"{min(spoiled)} is not finite at step {self.metrics.steps:,}, so it was not saved"
            )
        agent = {**agent, "tallies": {**agent["tallies"], "steps": torch.tensor(self.metrics.steps)}}
        progress = {
            "agent": agent,
            "monitor": self.metrics.state(),
            "restarts": self.restarts.count,
            "best": self._best,
        }
        return self._header | progress

    def row(self) -> Row:
        return {**self.metrics.row(), "total_steps": self.config.steps, "restarts": self.restarts.count}

    def _is_due(self) -> bool:
        if period := self.config.log_steps:
            return self.metrics.steps // period > self._logged_steps // period
        return time.monotonic() - self._logged_at >= self.config.log_seconds

    def log(self, *, final: bool = False) -> Row | None:
        """Makes a row if one is due, and returns it. Saves when that is due."""
        row = None
        if self.metrics.steps > self._logged_steps and (final or self._is_due()):
            self._logged_steps = self.metrics.steps
            self._logged_at = time.monotonic()
            row = self.row()
        if self.folder and self.metrics.steps > self._opening["monitor"]["steps"]:
            if not self.begun:  # not sooner, so that a run that cannot start leaves no folder in the next one's way
                self.folder.begin(self._opening)
                self.begun = True
            if row:
                self.folder.log(row)
                self._note_best(row)
            late = time.monotonic() - self._saved_at >= self.config.checkpoint_seconds
            if late and not final and (row or self.config.log_steps):
                self.save()
        return row

    def _note_best(self, row: Row) -> None:
        score = min(row["episodes"], WINDOW), row["mean_return"] or 0.0
        if score >= self._best or score[0] < WINDOW:
            self._unsaved_best = self._checkpoint()
            self._unsaved_best["best"] = self._best = score

    def save(self) -> None:
        if self.folder and self.begun:
            if self._unsaved_best:
                self.folder.save(BEST, self._unsaved_best)
                self._unsaved_best = None
            self.folder.save(LATEST, self._checkpoint())
            self._saved_at = time.monotonic()

    def finish(self, failed: bool) -> Row | None:
        """The last row, if it is new, and the last checkpoint. A spoiled one does not hide what spoiled it."""
        try:
            try:
                return self.log(final=True)
            finally:
                self.save()
        except FloatingPointError as error:
            if not failed:
                raise
            print(f"asyncrl: {error}", file=sys.stderr)
            return None
