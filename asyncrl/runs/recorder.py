"""What a run keeps as it goes: rows of metrics, and checkpoints."""

import math
import sys
import time
from collections.abc import Callable

import torch

from asyncrl.runs.advice import Advisor
from asyncrl.runs.checkpoint import NO_BEST, AgentState, Checkpoint, Header
from asyncrl.runs.curriculum import Curriculum
from asyncrl.runs.folder import BEST, LATEST, RunFolder
from asyncrl.runs.metrics import WINDOW, Games, Metrics, Report, Restarts, Row
from asyncrl.settings.fields import pick
from asyncrl.settings.schema import EnvConfig, RunConfig

# The weights are tried for the best checkpoint each time the run has grown by this share, or by this many steps.
# The clock has no part in it, so a seed repeats best.pt too.
BEST_SHARE, BEST_STEPS = 0.03, 50_000


def not_finite(state: AgentState) -> set[str]:
    return {name for part in state.values() for name, x in part.items() if not x.isfinite().all()}


class Recorder:
    """`state` returns what has been learnt so far. Without a `folder`, there are rows and no checkpoints."""

    def __init__(
        self,
        header: Header,
        state: Callable[[], AgentState],
        resumed: Checkpoint | None,
        restarts: Restarts,
        folder: RunFolder | None,
        games: Games,
    ) -> None:
        self.config = pick(RunConfig, header.settings)
        self.header = header
        self.state = state
        self.restarts = restarts
        self.folder = folder
        envs = pick(EnvConfig, header.settings)
        self.metrics = Metrics(self.config.target_return, resumed["monitor"] if resumed else None, games, envs.info_sum)
        self.advisor = Advisor(self.metrics, envs)
        # A lucky start must not stay the best for ever, so a fuller window of episodes beats a higher mean.
        self._best = (resumed["best"][0], resumed["best"][1]) if resumed else NO_BEST
        self.curriculum = Curriculum(resumed.get("attributes", {}) if resumed else {})
        self._unsaved_best: Checkpoint | None = None
        self._is_validated = bool(self.config.eval_env or self.config.eval_env_kwargs)  # That decides the best.
        self._candidate: Checkpoint | None = None
        self._last_row: Row = {}
        self._added: Row = {}
        self._first_steps = self.metrics.steps
        self._kept_steps = self.metrics.steps
        self._logged_steps = self.metrics.steps
        self._tried_steps = self.metrics.steps
        self._logged_at = -math.inf
        self._saved_at = time.monotonic()
        self._always_infinite = not_finite(state())  # An attention mask is one such buffer.
        # The folder gets this with the first step, so a run that cannot start leaves nothing in the next one's way.
        self._opening = self._checkpoint() if folder else None

    def _checkpoint(self) -> Checkpoint:
        agent, steps = self.state(), self.metrics.steps
        if spoiled := not_finite(agent) - self._always_infinite:
            raise FloatingPointError(f"{min(spoiled)} is not finite at step {steps:,}, so it was not saved")
        return Checkpoint(
            **self.header.entries(),  # type: ignore[typeddict-item]
            agent={**agent, "tallies": {**agent["tallies"], "steps": torch.tensor(steps)}},
            monitor=self.metrics.state(),
            restarts=self.restarts.count,
            best=self._best,
            attributes=self.curriculum.state(),
        )

    def row(self) -> Row:
        return {**self.metrics.row(), "total_steps": self.config.steps, "restarts": self.restarts.count, **self._added}

    def add_to_row(self, news: Row) -> None:
        """Add a callback's or an evaluation's metrics to the last row."""
        if taken := news.keys() & (self._last_row.keys() - self._added.keys()):
            raise ValueError(f"the run has a metric named {min(taken)} already")
        self._added |= news
        self._last_row |= news
        if self.folder and news:
            self.folder.log(self._last_row, news)

    def change_task(self) -> None:
        self.metrics.change_task()
        self.advisor.forget_peak()
        if not self._is_validated:
            self._best = NO_BEST

    def state_to_score(self) -> AgentState:
        """Return the newest weights for an evaluation, whose result goes to `validated` if it has envs of its own."""
        if not (self._is_validated and self.folder):
            return self.state()
        self._candidate = self._checkpoint()
        return self._candidate["agent"]

    def validated(self, score: float | None) -> None:
        if self.folder and self._candidate and score is not None and (WINDOW, score) >= self._best:
            self._candidate["best"] = self._best = WINDOW, score
            self._unsaved_best = self._candidate

    def time_is_up(self) -> bool:
        return time.monotonic() - self.metrics.began >= (self.config.time_limit or math.inf)

    def limit_reached(self) -> str:
        """Return the setting that ends the run now, or "" if none does."""
        return "target_return" if self.metrics.reached_target else "time_limit" if self.time_is_up() else ""

    def record(self, report: Report) -> Row | None:
        """Take in a report, and write a row and a checkpoint if they are due. Return the row."""
        self.metrics.add(report)
        if any(self.header.settings[key] != value for key, value in report.changes.items()):
            self.header.settings.update(report.changes)
            if self._opening:
                self._opening["settings"].update(report.changes)
            elif self.folder:
                self.folder.write_settings(self.header.settings)
        steps, period, keep = self.metrics.steps, self.config.log_steps, self.config.checkpoint_steps
        if period:
            row = self._log(steps // period > self._logged_steps // period)
        else:
            row = self._log(time.monotonic() - self._logged_at >= self.config.log_seconds)
        if (row and period) or steps - self._tried_steps >= min(BEST_SHARE * steps, BEST_STEPS):
            self._try_best()
        if (row or period) and time.monotonic() - self._saved_at >= self.config.checkpoint_seconds:
            self.save()
        if self.folder and keep and steps // keep > self._kept_steps // keep:
            self.folder.save(f"step-{steps}.pt", self._checkpoint())
            self._kept_steps = steps
        return row

    def _log(self, due: bool) -> Row | None:
        if self.folder and self._opening and self.metrics.steps > self._first_steps:
            self.folder.begin(self._opening)
            self._opening = None
        if not due or self.metrics.steps == self._logged_steps:
            return None
        self._logged_steps = self.metrics.steps
        self._logged_at = time.monotonic()
        self._added = {}
        row = self._last_row = self.row()
        self.advisor.add(row)
        if self.folder:
            self.folder.log(row)
        return row

    def _try_best(self) -> None:
        if self.metrics.steps == self._tried_steps:
            return
        self._tried_steps = self.metrics.steps
        self.advisor.note_peak()
        score = min(self.metrics.on_task, WINDOW), self.metrics.score
        if self._is_validated:
            return
        if self.folder and (score >= self._best or score[0] < WINDOW or not self.metrics.has_score):
            self._unsaved_best = self._checkpoint()
            self._unsaved_best["best"] = self._best = score

    def save(self) -> None:
        if self.folder and not self._opening:
            if self._unsaved_best:
                self.folder.save(BEST, self._unsaved_best)
                self._unsaved_best = None
            self.folder.save(LATEST, self._checkpoint())
            self._saved_at = time.monotonic()

    def finish(self, failed: bool) -> Row | None:
        """Write the last checkpoint, and return the last row if it is new.

        If the run has `failed`, weights that cannot be saved are only reported, so as not to hide the first error.
        """
        try:
            try:
                row = self._log(True)
                self._try_best()
                return row
            finally:
                self.save()
        except (FloatingPointError, ValueError) as error:
            if not failed:
                raise
            print(f"asyncrl: {error}", file=sys.stderr)
            return None
