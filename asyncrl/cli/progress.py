"""What a person sees of a run: a bar or plain lines on standard error, then a summary."""

import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from asyncrl.runs.metrics import headlines

LINE_SECONDS = 10.0
PHASES = {
    "env": "env (stepping or waiting)",
    "inference": "inference",
    "learning": "learning",
    "waiting": "waiting for other learners",
}
REASONS = {
    "steps": "it reached its steps",
    "target_return": "it reached its target return",
    "time_limit": "its time was up",
    "callback": "its callback asked it to",
}
SOLVED = "it reached the env's own reward threshold (give --steps to train on)"
BAR = "{percentage:3.0f}%|{bar}| {desc}"


def score(value: float | None) -> str:
    return "none yet" if value is None else f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


class ProgressBar:
    """Shows a bar on a terminal, and otherwise prints a line now and then."""

    def __init__(self, first_line: float = 0.0) -> None:
        self.bar: tqdm | None = None
        self.terminal = sys.stderr.isatty()
        self.due = time.monotonic() + first_line

    def training(self, row: Mapping[str, Any]) -> None:
        rate = row["steps_per_second"]
        left = tqdm.format_interval(max(row["total_steps"] - row["steps"], 0) / rate) if rate else "?"
        shown = [name for name in row if name == "rating" or name.endswith("/mean_return")] or ["mean_return"]
        scores = ", ".join(f"{name.replace('mean_', '').replace('/', ' ')} {score(row[name])}" for name in shown)
        text = f"{row['steps']:,} steps, {scores}, {rate:,.0f} steps/s, {left} left"
        self.show(row["steps"] / row["total_steps"], text, 0.0)

    def evaluating(self, episodes: int, row: Mapping[str, int]) -> None:
        self.show(row["episodes"] / episodes, f"{row['episodes']} of {episodes} episodes, {row['steps']:,} steps", 0.1)

    def show(self, done: float, text: str, pause: float) -> None:
        if time.monotonic() < self.due:
            return
        self.due = time.monotonic() + (pause if self.terminal else LINE_SECONDS)
        if not self.terminal:
            print(text, file=sys.stderr, flush=True)
            return
        if self.bar is None:
            tqdm.monitor_interval = 0  # no thread
            self.bar = tqdm(total=1, bar_format=BAR, dynamic_ncols=True)
        self.bar.n = min(done, 1)
        self.bar.set_description_str(text)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def pace(row: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    shares = row["time_shares"]
    slowest = max(shares, key=lambda phase: shares[phase])
    if slowest == "env":
        more = "learners" if settings.get("learners", 1) > 1 else "--workers"
        return f"The envs set the pace: more {more} would help, if there are cores for them."
    if slowest == "waiting":
        return "Another rank or learner sets the pace: an equal share of the cores for each would help."
    if slowest == "inference":
        return f"Inference sets the pace: --set num_envs={2 * settings['num_envs']} would batch more of it."
    remedy = "a lower replay_ratio" if "replay_ratio" in row else "a smaller network, or fewer updates for each step,"
    return f"Learning sets the pace: {remedy} would help."


def summary(row: Mapping[str, Any], settings: Mapping[str, Any], advice: Sequence[str]) -> str:
    target = settings["target_return"]
    goal = "target rating" if "rating" in row else "target"
    verdict = "" if target is None else f"; {goal} {target:g} {'reached' if row['reached_target'] else 'not reached'}"
    is_solved = row["stop_reason"] == "target_return" and settings["default_target"]
    lines = [
        "{steps:,} steps in {seconds:,.1f} s ({steps_per_second:,.0f} steps/s), seed {seed}".format_map(row),
        f"mean return {score(row['mean_return'])} over the last {min(row['episodes'], 100)} of "
        f"{row['episodes']:,} episodes{verdict}",
        f"The run stopped because {SOLVED if is_solved else REASONS[row['stop_reason']]}, and is saved in {row['out']}",
    ]
    shown = ("lag", "max_lag", "replay_ratio", "restarts")
    names = [*headlines(row), *(name for name in row if name in shown and row[name])]
    if "eval_return" in row:
        lines.append(
            f"the last weights score {score(row['eval_return'])} in evaluation ({row['eval_actions']} actions)"
        )
    if others := [f"{name} {score(row[name])}" for name in names]:
        lines.append(", ".join(others))
    if any((shares := row["time_shares"]).values()):
        lines.append("time: " + ", ".join(f"{PHASES[phase]} {share:.0%}" for phase, share in shares.items() if share))
        lines.append(pace(row, settings))
    return "\n".join([*lines, *advice])
