"""The figures of a run, gathered from its reports."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from asyncrl.train.job import Report

WINDOW = 100  # episodes in a mean
PHASES = ("env", "inference", "learning", "waiting")


def episode_means(episodes: Iterable[Mapping[str, float]]) -> dict[str, Any]:
    """ "mean_return", "mean_length" and the user's own "info/..." keys. JSON has no NaN, so that becomes None."""
    columns: dict[str, list[float]] = {"return": [], "length": []}
    for episode in episodes:
        for name, value in episode.items():
            columns.setdefault(name, []).append(value)
    columns.pop("env", None)
    means = {name: sum(values) / len(values) if values else math.nan for name, values in columns.items()}
    return {name if "/" in name else f"mean_{name}": x if math.isfinite(x) else None for name, x in means.items()}


class Monitor:
    def __init__(self, target: float | None, state: Mapping[str, Any] | None = None) -> None:
        """`state` is what an earlier run's `state()` returned."""
        state = state or {"steps": 0, "seconds": 0.0, "episodes": 0, "recent": []}
        self.target, self.steps, self.episodes = target, state["steps"], state["episodes"]
        self.earlier = state["seconds"]
        self.recent: deque[dict[str, float]] = deque(state["recent"], WINDOW)
        self.gauges: dict[str, float] = {}
        self.began, self.ended = math.inf, -math.inf
        self._phases: dict[int, dict[str, float]] = {}  # by learner

    def add(self, report: Report) -> None:
        self.steps, self.episodes = max(self.steps, report.steps), self.episodes + len(report.episodes)
        self.began, self.ended = min(self.began, report.began), max(self.ended, report.ended)
        self.recent.extend(report.episodes)
        worst = max(self.gauges.get("max_lag", 0), report.gauges.get("max_lag", 0))
        self.gauges |= report.gauges | ({"max_lag": worst} if "max_lag" in report.gauges else {})
        if report.seconds:
            self._phases[report.learner] = report.seconds

    @property
    def seconds(self) -> float:
        """From the first env step to the last, earlier attempts included."""
        return self.earlier + max(self.ended - self.began, 0)

    @property
    def reached_target(self) -> bool:
        if self.target is None or len(self.recent) < WINDOW:
            return False
        return sum(episode["return"] for episode in self.recent) / WINDOW >= self.target

    def row(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "episodes": self.episodes,
            **episode_means(self.recent),
            "reached_target": self.reached_target,
            **self.gauges,
        }

    def time_shares(self) -> dict[str, float]:
        totals = {phase: sum(each.get(phase, 0) for each in self._phases.values()) for phase in PHASES}
        return {phase: seconds / (sum(totals.values()) or 1) for phase, seconds in totals.items()}

    def state(self) -> dict[str, Any]:
        return {"steps": self.steps, "seconds": self.seconds, "episodes": self.episodes, "recent": list(self.recent)}
