"""Runs contenders in turn, each in a process of its own, and prints medians, ranges and ratios."""

import importlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

# A trial returns its figure, or a dict with "value" and anything else worth printing. Or it returns a Meter, and
# then it is set up once and measured in many short turns.
Trial = partial[Any]
Meter = Callable[[], float]
TURN_SECONDS, TURNS = 0.25, 21
ROWS: list[list[str]] = []  # The running benchmark's figures, as cells of these columns:
COLUMNS = "measure", "contender", "figure", "notes"


def meter(step: Callable[[], object], count: int = 1) -> Meter:
    """Measures `count` times the calls in a second, after a short warm-up."""

    def measure() -> float:
        for duration in (TURN_SECONDS / 5, TURN_SECONDS):
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < duration:
                step()
                calls += 1
        return calls * count / elapsed

    return measure


class Contender:
    """A trial in a process group of its own, which is stopped between turns so that it cannot even spin."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.process: Any = None

    def turn(self, **more: Any) -> dict[str, Any]:
        trial, start = self.trial, time.perf_counter()
        order = json.dumps([trial.func.__module__, trial.func.__name__, trial.args, trial.keywords | more])
        if self.process:
            os.killpg(self.process.pid, signal.SIGCONT)
            print(file=self.process.stdin, flush=True)
        else:
            python = Path(sys.executable)
            if own := getattr(sys.modules[trial.func.__module__], "ENVIRONMENT", ""):
                python = Path(sys.prefix, own, "bin", "python")
                if not python.with_name("installed").exists():
                    return {"missing": f"the environment {own}, which `make bench` installs"}
            self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors, "text": True}
            self.process = subprocess.Popen([python, "-m", __name__, order], start_new_session=True, **pipes)
        if not (line := next((line for line in self.process.stdout if line.startswith('{"')), None)):
            self.errors.seek(0)
            raise SystemExit(f"the trial {order} failed:\n{self.errors.read()[-3000:]}")
        if "turn" in (result := json.loads(line)):
            os.killpg(self.process.pid, signal.SIGSTOP)
            return result
        self.process.wait()
        self.close()
        return result | {"launch_to_exit": time.perf_counter() - start}

    def close(self) -> None:
        if self.process:
            with self.process, self.errors, suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process = None


def figure(value: float) -> str:
    if abs(value) >= 100_000:
        return f"{value / 1e6:.3g}M" if abs(value) >= 999_500 else f"{value / 1e3:.0f}k"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: Iterable[float]) -> str:
    values = sorted(values)
    extremes = f" ({figure(values[0])} to {figure(values[-1])})" if len(values) > 1 else ""
    return figure(statistics.median(values)) + extremes


class Table:
    """The contenders take turns in every round, because a machine's speed drifts. `seeded` passes the round on."""

    def __init__(self, title: str, trials: Mapping[str, Trial], rounds: int = TURNS, *, seeded: bool = False) -> None:
        self.title = title
        self.rows: dict[str, list[dict[str, Any]]] = {name: [] for name in trials}
        self._cells: dict[str, list[str]] = {}
        print(f"\n## {title}", flush=True)
        with ExitStack() as cleanup:
            contenders = {name: cleanup.enter_context(closing(Contender(trial))) for name, trial in trials.items()}
            for seed in range(1, rounds + 1):
                for name, rows in self.rows.items():
                    if not (rows and "missing" in rows[0]):
                        rows.append(contenders[name].turn(**({"seed": seed} if seeded else {})))
        for name, rows in list(self.rows.items()):
            if "missing" in rows[0]:
                print(f"{name:44} missing: {self.rows.pop(name)[0]['missing']}")
                continue
            notes = []
            if "arrived" in rows[0]:
                notes.append(f"{figure(statistics.median(row['steps'] for row in rows) / 1000)}k steps")
                if (count := sum(row["arrived"] for row in rows)) < rounds:
                    notes.append(f"{count} of {rounds} arrive")
            if "compiled" in rows[0]:
                notes.append(f"compiled in {max(row['compiled'] for row in rows):.0f} s")
            notes += dict.fromkeys(row["note"] for row in rows if "note" in row)
            self._cells[name] = ["" if self._cells else title, name, spread(self.values(name)), "; ".join(notes)]
            ROWS.append(self._cells[name])
            notes += [f"launch to exit {spread(row['launch_to_exit'] for row in rows)} s"] if "steps" in rows[0] else []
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
        cells = self._cells[best]
        gain = (
            f"{ratio:.0%} of it"
            if ratio < 1 and not sooner
            else f"**{figure(ratio)}×**"
            if ratio >= 1
            else f"{ratio:.2f}×"
        )
        cells[-1] = "; ".join(
            filter(None, [cells[-1], f"{ours.removeprefix('asyncrl ')}: {gain}{' as fast' * sooner}"])
        )


if __name__ == "__main__":
    module, function, args, kwargs = json.loads(sys.argv[1])
    try:
        result = getattr(importlib.import_module(module), function)(*args, **kwargs)
    except ModuleNotFoundError as error:
        result = {"missing": str(error)}
    while callable(result):
        print("\n" + json.dumps({"value": result(), "turn": True}), flush=True)
        input()
    print("\n" + json.dumps(result if isinstance(result, dict) else {"value": result}), flush=True)
