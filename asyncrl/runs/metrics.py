"""The figures of a run: gathering them into rows, and reading metrics.jsonl."""

import json
import math
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]
WINDOW = 100  # episodes in a mean
PHASES = ("env", "inference", "learning", "waiting")


@dataclass
class Report:
    """What a learner has done since its last report. Times are `time.monotonic()`."""

    began: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    steps: int = 0  # of the whole run
    episodes: list[dict[str, float]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # the learner's totals, by what they went on
    gauges: dict[str, float] = field(default_factory=dict)  # as they last were
    sums: dict[str, tuple[float, int]] = field(default_factory=dict)  # totals and counts, to be averaged
    rewarded: bool = False  # some reward so far was not 0
    learner: int = 0


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def episode_means(episodes: Iterable[Mapping[str, float]]) -> Row:
    """ "mean_return", "mean_length" and the user's own "info/..." keys."""
    columns: dict[str, list[float]] = {"return": [], "length": []}
    for episode in episodes:
        for name, value in episode.items():
            if name in columns or "/" in name:
                columns.setdefault(name, []).append(value)
    means = {name: finite(sum(values) / len(values)) if values else None for name, values in columns.items()}
    return {name if "/" in name else f"mean_{name}": mean for name, mean in means.items()}


class Metrics:
    def __init__(self, target: float | None, state: Mapping[str, Any] | None = None) -> None:
        """`state` is what an earlier attempt's `state()` returned."""
        state = state or {"steps": 0, "seconds": 0.0, "episodes": 0, "recent": []}
        self.target = target
        self.steps: int = state["steps"]
        self.episodes: int = state["episodes"]
        self.recent: deque[dict[str, float]] = deque(state["recent"], WINDOW)
        self.gauges: dict[str, float | None] = {}
        self.rewarded = False
        self.began, self.ended = math.inf, -math.inf
        self._earlier = state["seconds"]
        self._sums: dict[str, tuple[float, int]] = {}  # since the last row
        self._means: dict[str, float | None] = {}
        self._phases: dict[int, dict[str, float]] = {}  # by learner

    def add(self, report: Report) -> None:
        self.steps = max(self.steps, report.steps)
        self.episodes += len(report.episodes)
        self.began = min(self.began, report.began)
        self.ended = max(self.ended, report.ended)
        self.recent.extend(report.episodes[-WINDOW:])
        self.rewarded |= report.rewarded
        for name, value in report.gauges.items():
            self.gauges[name] = finite(max(value, self.gauges.get(name) or 0) if name == "max_lag" else value)
        for name, (total, count) in report.sums.items():
            before = self._sums.get(name, (0.0, 0))
            self._sums[name] = before[0] + total, before[1] + count
        if report.seconds:
            self._phases[report.learner] = report.seconds

    @property
    def seconds(self) -> float:
        """From the first env step to the last, earlier attempts included."""
        return self._earlier + max(self.ended - self.began, 0)

    @property
    def reached_target(self) -> bool:
        if self.target is None or len(self.recent) < WINDOW:
            return False
        return sum(episode["return"] for episode in self.recent) / WINDOW >= self.target

    def row(self) -> Row:
        """Each diagnostic is its mean since the last row, or as it was if there has been no update since."""
        self._means |= {name: total / count if count else None for name, (total, count) in self._sums.items()}
        self._sums = {}
        return {
            "steps": self.steps,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "episodes": self.episodes,
            **episode_means(self.recent),
            "reached_target": self.reached_target,
            **self.gauges,
            **self._means,
        }

    def time_shares(self) -> dict[str, float]:
        totals = {phase: sum(each.get(phase, 0) for each in self._phases.values()) for phase in PHASES}
        return {phase: seconds / (sum(totals.values()) or 1) for phase, seconds in totals.items()}

    def state(self) -> dict[str, Any]:
        return {"steps": self.steps, "seconds": self.seconds, "episodes": self.episodes, "recent": list(self.recent)}


def _rows(path: Path) -> Iterator[tuple[Row, int]]:
    """Each row, and the offset of its end. A last line that a kill cut short is left out."""
    with path.open("rb") as file:
        end = 0
        for number, line in enumerate(file, 1):
            end += len(line)
            try:
                if line.strip():
                    row = json.loads(line)
                    row["steps"] = int(row["steps"])
                    yield row, end
            except (ValueError, LookupError, TypeError):
                if line.endswith(b"\n"):
                    raise OSError(f"{path}, line {number}, is not a row of metrics: {line[:60]!r}") from None


def read_metrics(path: Path) -> Iterator[Row]:
    """A row at a time, since a long run's would not fit in memory."""
    return (row for row, _ in _rows(path))


def cut_after(path: Path, steps: int) -> None:
    """Drops the rows that a checkpoint of `steps` steps does not cover, and leaves the file ready for more."""
    path.touch()
    end = max((end for row, end in _rows(path) if row["steps"] <= steps), default=0)
    with path.open("r+b") as file:
        file.truncate(end)
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            os.pwrite(file.fileno(), b"\n", end)
