"""Noticing that a run has stalled or collapsed, for its summary."""

import statistics
import warnings
from collections.abc import Callable, Mapping

from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import WINDOW, Metrics, Row
from asyncrl.settings.schema import EnvConfig

NO_SCORE = (
    "The agents play against each other, so their mean return does not show how well, and best.pt holds the newest "
    "weights. In a game of two sides, --set pool=8 gives a rating, and asyncrl eval --against plays a match."
)


def warn_if_fruitless(first: AgentState, last: AgentState, metrics: Metrics, replay_start: int | None) -> None:
    counts = [name for name in first["optimizer"] if name.endswith("/updates")]
    if counts and all(first["optimizer"][name] == last["optimizer"][name] for name in counts):
        cause = f", since replay_start is {replay_start:,} steps" if replay_start else ""
        warnings.warn(f"this run made no update{cause}", RuntimeWarning, stacklevel=3)
    if not metrics.episodes:
        text = "no episode ended, so there is no return to report. Run for more steps, or give the env a time limit."
        warnings.warn(text, RuntimeWarning, stacklevel=3)


class Advisor:
    """Watches the rows of one call of `run`."""

    def __init__(self, metrics: Metrics, envs: EnvConfig) -> None:
        self.metrics = metrics
        self.info_keys = (*envs.info_last, *envs.info_sum)
        self.is_new_run = metrics.steps == 0
        self.first: Row = {}  # This holds each figure's first value.
        self.peak: Row = {}

    def add(self, row: Row) -> None:
        self.first = {key: value for key, value in row.items() if value is not None} | self.first

    def note_peak(self) -> None:
        metrics = self.metrics
        if metrics.on_task >= WINDOW and metrics.score >= self.peak.get("mean_return", metrics.score):
            self.peak = {"mean_return": metrics.score, "steps": metrics.steps}

    def forget_peak(self) -> None:
        """The task has changed, so the returns so far say nothing about those to come."""
        self.peak = {}
        self.is_new_run = False

    def _trouble(self, row: Row) -> str:
        if self.first and not self.metrics.rewarded:
            return "No reward was ever seen. Try more exploration, or a shaped reward."
        if row["reached_target"] or not self.peak or row["mean_return"] is None or "rating" in self.metrics.standing:
            return ""
        first, peak, now = self.first["mean_return"], self.peak["mean_return"], row["mean_return"]
        noise = 0.4 * statistics.pstdev(episode["return"] for episode in self.metrics.recent)  # 4 standard errors
        if peak - now > max(2 * noise, (peak - first) / 2):
            return f"The return fell from {peak:.4g} at step {self.peak['steps']:,}; best.pt holds the best weights."
        if self.is_new_run and row["episodes"] >= 3 * WINDOW and now - first <= noise:
            return "The return has not risen."
        if self.metrics.target is not None and self.peak["steps"] < row["steps"] / 2:
            return f"The return has not risen since step {self.peak['steps']:,}."
        return ""

    def advice(self, row: Row, advise: Callable[[Mapping[str, float]], list[str]]) -> list[str]:
        """`advise` is the algorithm's reading of its own metrics. This also warns of what was never logged."""
        unseen = [repr(key) for key in self.info_keys if f"info/{key}" not in self.first]
        if unseen and "mean_return" in self.first:
            warnings.warn(f"no episode's info has had {', '.join(unseen)}, so it is not logged", stacklevel=2)
        target = self.metrics.target
        mixed = self.metrics.on_task < WINDOW <= len(self.metrics.recent)
        if mixed and target is not None and row["mean_return"] >= target:
            text = f"target_return does not count as reached: a callback changed the envs in the last {WINDOW} episodes"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        if self.metrics.episodes >= WINDOW and not self.metrics.has_score:
            return [NO_SCORE]
        trouble = self._trouble(row)
        return [trouble, *advise({key: value for key, value in row.items() if value is not None})] if trouble else []
