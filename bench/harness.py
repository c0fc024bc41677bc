"""Runs contenders in turn, each trial in a fresh process, and prints medians, ranges and ratios."""

import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

# A trial returns its figure, or a dict with "value" and anything else worth printing.
Trial = partial[Any]


def rate(step: Callable[[], object], count: int, seconds: float = 1.5) -> float:
    """`count` times the calls in a second, after a fifth as long to warm up."""
    for duration in (seconds / 5, seconds):
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration:
            step()
            calls += 1
    return calls * count / elapsed


def run_trial(trial: Trial, **more: Any) -> dict[str, Any]:
    order = json.dumps([trial.func.__module__, trial.func.__name__, trial.args, trial.keywords | more])
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "bench.harness", order], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"the trial {order} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1]) | {"launch_to_exit": time.perf_counter() - start}


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: Iterable[float]) -> str:
    values = sorted(values)
    extremes = f" ({figure(values[0])} to {figure(values[-1])})" if len(values) > 1 else ""
    return figure(statistics.median(values)) + extremes


class Table:
    """The contenders take turns in every round, because a machine's speed drifts. `seeded` passes the round on."""

    def __init__(self, title: str, trials: Mapping[str, Trial], rounds: int = 3, *, seeded: bool = False) -> None:
        self.title = title
        self.rows: dict[str, list[dict[str, Any]]] = {name: [] for name in trials}
        print(f"\n## {title}", flush=True)
        for seed in range(1, rounds + 1):
            for name, trial in trials.items():
                self.rows[name].append(run_trial(trial, **({"seed": seed} if seeded else {})))
        for name, rows in list(self.rows.items()):
            if "missing" in rows[0]:
                print(f"{name:44} missing: {self.rows.pop(name)[0]['missing']}")
                continue
            notes = [f"launch to exit {spread(row['launch_to_exit'] for row in rows)} s"] if "steps" in rows[0] else []
            if "arrived" in rows[0]:
                notes.append(f"{sum(row['arrived'] for row in rows)} of {rounds} arrive")
                notes.append(f"{spread(row['steps'] for row in rows)} steps")
            notes += [row["note"] for row in rows if "note" in row]
            print(f"{name:44} {spread(self.values(name)):34} {'; '.join(notes)}".rstrip(), flush=True)

    def values(self, name: str) -> list[float]:
        return [row["value"] for row in self.rows[name]]

    def median(self, name: str) -> float:
        return statistics.median(self.values(name))

    def ratio(self, ours: str, peers: Sequence[str], bar: float | None = None, *, sooner: bool = False) -> None:
        """Ours against the best of `peers`, as the ratio of medians."""
        if not (present := [name for name in self.rows if name.startswith(tuple(peers))]):
            print(f"  {ours} against {', '.join(peers)}: the peer is missing")
            return
        best = (min if sooner else max)(present, key=self.median)
        ratio = (self.median(ours) / self.median(best)) ** (-1 if sooner else 1)
        verdict = "" if bar is None else f", bar {bar:g}×: {'met' if ratio >= bar else 'SHORT'}"
        print(f"  {ours} against {best}: {ratio:.2f}×{' sooner' if sooner else ''}{verdict}", flush=True)


if __name__ == "__main__":
    module, function, args, kwargs = json.loads(sys.argv[1])
    try:
        result = getattr(importlib.import_module(module), function)(*args, **kwargs)
    except ModuleNotFoundError as error:
        result = {"missing": str(error)}
    print("\n" + json.dumps(result if isinstance(result, dict) else {"value": result}), flush=True)
