"""What a person sees of a run: a bar or plain lines on standard error, then a summary."""

import math
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

LINE_SECONDS = 10.0
BAR = "{percentage:3.0f}%|{bar}| {desc}"


def score(value: float | None) -> str:
    return "none yet" if value is None else f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


class Progress:
    """A callback for `run`."""

    def __init__(self) -> None:
        self.bar: Any = None
        self.printed_at = -math.inf

    def __call__(self, row: Mapping[str, Any]) -> None:
        done, rate = min(row["steps"] / row["total_steps"], 1), row["steps_per_second"]
        left = tqdm.format_interval(max(row["total_steps"] - row["steps"], 0) / rate) if rate else "?"
        text = f"{row['steps']:,} steps, return {score(row['mean_return'])}, {rate:,.0f} steps/s, {left} left"
        if sys.stderr.isatty():
            if self.bar is None:
                tqdm.monitor_interval = 0  # no thread
                self.bar = tqdm(total=1, bar_format=BAR, dynamic_ncols=True)
            self.bar.n = done
            self.bar.set_description_str(text)
        elif time.monotonic() - self.printed_at >= LINE_SECONDS:
            self.printed_at = time.monotonic()
            print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def advice(shares: Mapping[str, float], settings: Mapping[str, Any]) -> str:
    slowest = max(shares, key=lambda phase: shares[phase])
    if slowest in ("env", "waiting"):
        return "The envs set the pace: more --workers would help, if there are cores for them."
    if slowest == "inference":
        return f"Inference sets the pace: --set num_envs={2 * settings['num_envs']} would batch more of it."
    remedy = {"ppo": "fewer epochs or minibatches", "dqn": "a lower replay_ratio or a larger batch_size"}
    return f"Learning sets the pace: {remedy.get(settings['algo'], 'a longer rollout')} (--set) would help."


def summary(row: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    target = settings["target_return"]
    verdict = "" if target is None else f"; target {target:g} {'reached' if row['reached_target'] else 'not reached'}"
    lines = [
        "{steps:,} steps in {seconds:,.1f} s ({steps_per_second:,.0f} steps/s), seed {seed}".format_map(row),
        f"mean return {score(row['mean_return'])} over the last {min(row['episodes'], 100)} of "
        f"{row['episodes']:,} episodes{verdict}",
    ]
    shown = ("lag", "max_lag", "replay_ratio", "eval_return", "restarts")
    if others := [f"{name} {score(value)}" for name, value in row.items() if "/" in name or (name in shown and value)]:
        lines.append(", ".join(others))
    if any((shares := row["time_shares"]).values()):
        lines.append("time: " + ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items()))
        lines.append(advice(shares, settings))
    return "\n".join(lines)
