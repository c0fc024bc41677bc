"""The figures of a run: gathering them into rows, and reading metrics.jsonl."""

import json
import math
import os
import sys
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypeAlias, TypedDict

import numpy as np

from asyncrl.core.checks import WorkerError
from asyncrl.runs.window import Episode as Episode
from asyncrl.runs.window import Window

Row: TypeAlias = dict[str, Any]  # The keys are partly the user's, and a value is a number, a flag or None.
WINDOW = 100  # A mean return is taken over this many episodes, or games.
PHASES = ("env", "inference", "learning", "waiting")


class Report(NamedTuple):
    """A learner sends one of these after some rollouts. Its times are those of `time.monotonic`."""

    learner: int
    steps: int  # The whole run has taken this many.
    began: float
    ended: float
    rewarded: bool  # Some reward so far was not 0.
    episodes: list[Episode]  # These have ended since the last report.
    seconds: dict[str, float]  # The learner has spent this long on each phase.
    gauges: dict[str, float]  # These are logged as they last were.
    peaks: dict[str, int]  # These are logged as the highest of any learner.
    sums: dict[str, tuple[float, float]]  # These totals and counts are averaged over a row.
    rivals: bool = False  # Several teams learn, and they have not always had the same return.
    rating: float | None = None  # A run with a pool has this Elo rating.
    clocks: Mapping[int, int] = {}  # Where envs go at their own pace, each slot has given this many steps.
    changes: Mapping[str, Any] = {}  # The run has given these settings other values on its way.


def merged(reports: Sequence[Report]) -> Report:
    """Join the reports of several peers. Their episodes are interleaved, so the last 100 are not all from one."""
    first = reports[0]
    if len(reports) == 1:
        return first
    timed = [((n + 1) / len(each.episodes), x) for each in reports for n, x in enumerate(each.episodes)]
    episodes = [episode for _, episode in sorted(timed, key=lambda pair: pair[0])]
    seconds = {phase: sum(each.seconds[phase] for each in reports) for phase in first.seconds}
    sums = {}
    for name in first.sums:
        totals, counts = zip(*(each.sums[name] for each in reports if name in each.sums), strict=True)
        sums[name] = sum(totals), sum(counts)
    clocks = {slot: steps for each in reports for slot, steps in each.clocks.items()}
    rewarded = any(each.rewarded for each in reports)
    return first._replace(episodes=episodes, seconds=seconds, sums=sums, rewarded=rewarded, clocks=clocks)


def numbered_from(first_slot: int, episodes: list[Episode]) -> list[Episode]:
    """Number one learner's envs among those of the whole run."""
    return [each | {"env": each["env"] + first_slot} for each in episodes] if first_slot else episodes


class Standing(TypedDict, total=False):
    """These tell whether the mean return of a game's agents measures how well they play, and what does if not."""

    totals: tuple[float, float]  # The sum of a game's returns has always been in this range.
    rivals: bool
    rating: float


class Progress(TypedDict):
    steps: int
    seconds: float
    episodes: int
    recent: list[Episode]
    on_task: NotRequired[int]
    standing: NotRequired[Standing]


class Restarts:
    """Counts the workers that have been replaced. This call may add `allowed` to the run's `earlier` ones."""

    def __init__(self, allowed: int, earlier: int, count: int = 0) -> None:
        self.earlier = earlier
        self.limit = earlier + allowed
        self.count = max(count, earlier)

    def on_worker_error(self, error: WorkerError) -> None:
        """Count a failed worker as one to replace, or raise its error if no restart is left."""
        if self.count >= self.limit:
            raise error
        self.count += 1
        print(f"asyncrl: restart {self.count} of {self.limit}: {str(error).splitlines()[0]}", file=sys.stderr)


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def counted_keys(episodes: Collection[Episode], summed: Iterable[str], earlier: Iterable[str] = ()) -> list[str]:
    """Return the logged keys that count as 0 in an episode that lacks them: the `summed` ones, and flags."""
    sums = {f"info/{key}" for key in summed}
    names = sorted({*earlier, *(name for episode in episodes for name in episode if "/" in name)})
    return [name for name in names if name in sums or all(episode.get(name, 0) in (0, 1) for episode in episodes)]


def episode_means(episodes: Iterable[Episode], counted: Collection[str] = ()) -> Row:
    """Return "mean_return", "mean_length" and each "info/..." key's mean over the episodes that have it or count it."""
    columns: dict[str, list[float]] = {"return": [], "length": []}
    zeros = dict.fromkeys(counted, 0.0)
    for episode in episodes:
        for name, value in (zeros | episode).items():
            if name in columns or "/" in name:
                columns.setdefault(name, []).append(value)
    means = {name: finite(sum(values) / len(values)) if values else None for name, values in columns.items()}
    return {name if "/" in name else f"mean_{name}": mean for name, mean in means.items()}


def episode_scores(episodes: list[Episode], summed: Iterable[str] = ()) -> Row:
    """Return what an evaluation reports."""
    returns = [episode["return"] for episode in episodes]
    spread = {"std_return": float(np.std(returns or [0])), "returns": returns}
    cut = sum(episode.get("cut") == 1 for episode in episodes)
    return {"episodes": len(episodes), **episode_means(episodes, counted_keys(episodes, summed)), **spread, "cut": cut}


def headlines(keys: Collection[str]) -> list[str]:
    """Return the keys that are shown beside the mean return. Of a team's own, only its return is."""
    teams = tuple(key.removesuffix("mean_return") for key in keys if key.endswith("/mean_return"))
    named = [key for key in keys if key.endswith("/mean_return") or ("/" in key and not key.startswith(teams))]
    return [*(key for key in ("rating", "win_rate") if key in keys), *named]


class Games:
    """Counts the episodes of one game's agents as one, since they are not independent.

    An env has `agents` slots, and the episodes of `learning` of them are reported.
    """

    def __init__(self, agents: int, learning: int) -> None:
        self.agents = agents
        self.learning = learning
        self._ended: dict[int, set[int]] = {}  # by env: the agents that have had their episode in its last game

    def is_first(self, episode: Episode) -> bool:
        """Take in an episode, and tell whether it is the first of its game to end."""
        if self.learning == 1:
            return True
        env, agent = divmod(int(episode["env"]), self.agents)
        if is_first := agent in self._ended.get(env, {agent}):
            self._ended[env] = set()
        self._ended[env].add(agent)
        return is_first


class Metrics:
    def __init__(self, target: float | None, state: Progress | None, games: Games, summed: Collection[str]) -> None:
        """`state` is what `state()` returned before the run was resumed."""
        state = state or {"steps": 0, "seconds": 0.0, "episodes": 0, "recent": []}
        self.target = target
        self._games = games
        self._summed = summed
        self._counted: list[str] = []  # These stay in the rows, at 0, when no recent episode has them.
        self.steps = state["steps"]
        self.episodes = state["episodes"]
        self.recent: deque[Episode] = deque(state["recent"], WINDOW * games.learning)
        self.on_task = state.get("on_task", len(self.recent))  # The last this many episodes are of the present task.
        self.standing = state.get("standing", Standing()).copy()
        self._window: Window | None = None
        self._task_changed_at = -math.inf
        self._renewed: set[tuple[int, float]] | None = None  # These envs have begun an episode since that change.
        self.gauges: dict[str, float | None] = {}
        self.rewarded = False
        self.began = math.inf
        self.ended = -math.inf
        self._earlier = state["seconds"]
        self._sums: dict[str, tuple[float, float]] = {}  # since the last row
        self._means: dict[str, float | None] = {}
        self._phases: dict[int, dict[str, float]] = {}  # by learner

    def change_task(self) -> None:
        """From now on, the episodes that have already begun count for neither the target nor the best checkpoint."""
        self.on_task = 0
        self._task_changed_at = time.monotonic()
        self._renewed = set()
        if self._window:
            self._window.mark()

    def _count(self, report: Report) -> None:
        firsts = list(map(self._games.is_first, report.episodes))
        self.episodes += sum(firsts)
        if self._renewed is None:
            self.on_task += sum(firsts)
        elif report.ended > self._task_changed_at:
            for episode, is_first in zip(report.episodes, firsts, strict=True):
                env = report.learner, episode["env"]
                self.on_task = self.on_task + is_first if env in self._renewed else 0
                self._renewed.add(env)

    def _note_standing(self, report: Report) -> None:
        standing = self.standing
        if report.rating is not None:
            standing["rating"] = report.rating
        if report.rivals:
            standing["rivals"] = True
        if totals := [episode["game_return"] for episode in report.episodes if "game_return" in episode]:
            totals += standing.get("totals", ())
            standing["totals"] = min(totals), max(totals)

    def add(self, report: Report) -> None:
        self._count(report)
        self._note_standing(report)
        self.steps = max(self.steps, report.steps)
        self.began = min(self.began, report.began)
        self.ended = max(self.ended, report.ended)
        if report.clocks:
            size = WINDOW * self._games.learning
            self._window = window = self._window or Window(size, self.recent)
            self.recent = deque(window.add(report.episodes, report.clocks), size)
            self.on_task = min(self.on_task, sum(map(window.began_after_mark, self.recent)) // self._games.learning)
        else:
            self.recent.extend(report.episodes)
        self.rewarded |= report.rewarded
        self.gauges |= {name: finite(value) for name, value in report.gauges.items()}
        self.gauges |= {name: max(value, self.gauges.get(name) or 0) for name, value in report.peaks.items()}
        for name, (total, count) in report.sums.items():
            before = self._sums.get(name, (0.0, 0))
            self._sums[name] = before[0] + total, before[1] + count
        self._phases[report.learner] = report.seconds

    @property
    def seconds(self) -> float:
        """This is the time from the first env step to the last, counting the time before a resume."""
        return self._earlier + max(self.ended - self.began, 0)

    @property
    def constant_sum(self) -> bool:
        """The agents' returns differ, but apart from rounding they have had the same sum in every game."""
        if "totals" not in self.standing or not self.recent:
            return False
        least, most = self.standing["totals"]
        returns = [episode["return"] for episode in self.recent]
        return most - least < 1e-4 * (max(returns) - min(returns))

    @property
    def has_score(self) -> bool:
        """Between opponents that all learn, one's gain is another's loss, and only a rating shows progress."""
        return "rating" in self.standing or not (self.constant_sum or self.standing.get("rivals"))

    @property
    def score(self) -> float:
        """The best checkpoint and the target go by this."""
        mean = sum(episode["return"] for episode in self.recent) / max(len(self.recent), 1)
        return self.standing.get("rating", finite(mean) or 0.0)

    @property
    def reached_target(self) -> bool:
        return self.target is not None and self.on_task >= WINDOW and self.score >= self.target

    def row(self) -> Row:
        """Each diagnostic is its mean since the last row, or as it was if there has been no update since."""
        self._means |= {name: total / count if count else None for name, (total, count) in self._sums.items()}
        self._sums = {}
        self._counted = counted_keys(self.recent, self._summed, self._counted)
        return {
            "steps": self.steps,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "episodes": self.episodes,
            **episode_means(self.recent, self._counted),
            "reached_target": self.reached_target,
            **({"rating": self.standing["rating"]} if "rating" in self.standing else {}),
            **self.gauges,
            **self._means,
        }

    def time_shares(self) -> dict[str, float]:
        totals = {phase: sum(each.get(phase, 0) for each in self._phases.values()) for phase in PHASES}
        return {phase: seconds / (sum(totals.values()) or 1) for phase, seconds in totals.items()}

    def state(self) -> Progress:
        recent = list(self.recent)
        progress = Progress(
            steps=self.steps, seconds=self.seconds, episodes=self.episodes, recent=recent, on_task=self.on_task
        )
        return progress | {"standing": self.standing.copy()} if self.standing else progress


def _rows(path: Path) -> Iterator[tuple[Row, int]]:
    """Yield each row, and the offset of its end. A last line that a kill cut short is left out."""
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
    """Yield one row at a time, since a long run's rows would not fit in memory."""
    return (row for row, _ in _rows(path))


def cut_after(path: Path, steps: int) -> None:
    """Drop the rows that a checkpoint of `steps` steps does not cover, and leaves the file ready for more."""
    path.touch()
    end = max((end for row, end in _rows(path) if row["steps"] <= steps), default=0)
    with path.open("r+b") as file:
        file.truncate(end)
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            os.pwrite(file.fileno(), b"\n", end)
