"""Each command, and the exit status of each way to end."""

import argparse
import ctypes
import json
import os
import signal
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from typing import Any

import asyncrl
from asyncrl.cli.flags import SETTING_FLAGS, parser
from asyncrl.cli.progress import Progress, score, summary
from asyncrl.core.checks import WorkerError, whole
from asyncrl.train.config import read_config
from asyncrl.train.settings import checked


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keeps what envs print, from Python or from C, out of the summary on standard output."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


def train(env: str | None, options: dict[str, Any], show: bool = True) -> tuple[dict[str, Any], Any]:
    with closing(Progress()) as progress:
        result = asyncrl.run(env, **options, callback=progress if show else None)
    return {**result.metrics, "seed": result.settings["seed"], "time_shares": result.time_shares}, result.settings


def run(flags: argparse.Namespace) -> str | None:
    settings = read_config(flags.config) if flags.config else {}
    named = {name: value for name in SETTING_FLAGS if (value := getattr(flags, name)) is not None}
    settings |= checked(dict(flags.set) | named)
    settings["env_kwargs"] = {**settings.get("env_kwargs", {}), **dict(flags.env_arg)}
    options = {"settings": settings, "out": flags.out, "resume": flags.resume or flags.auto_resume, "init": flags.init}
    if flags.seeds is not None and (flags.ranks is not None or flags.seed is not None):
        raise ValueError("--seeds cannot be combined with --ranks or --seed")
    from asyncrl.train import launch
    from asyncrl.train.team import Team

    if flags.seeds is not None:
        rows = [row for row, _ in launch.side_by_side(partial(train, flags.env), options, flags.seeds)]
        return report_seeds(rows, flags.json)
    if flags.ranks is not None and whole("--ranks", flags.ranks) > 1:
        row, resolved = launch.as_ranks(partial(train, flags.env), options, flags.ranks)
    else:
        row, resolved = train(flags.env, options, show=Team().rank == 0)
    return None if Team().rank else json.dumps(row) if flags.json else summary(row, resolved)


def report_seeds(rows: list[dict[str, Any]], as_json: bool) -> str:
    means: dict[str, Any] = {}
    for name in ("steps", "seconds", "steps_per_second", "episodes", "mean_return"):
        values = [row[name] for row in rows if row[name] is not None]
        means[name] = statistics.fmean(values) if values else None
        means[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else None
    if as_json:
        return json.dumps({**means, "reached_target": all(row["reached_target"] for row in rows), "runs": rows})
    lines = [f"seed {row['seed']}: return {score(row['mean_return'])} after {row['steps']:,} steps" for row in rows]
    spread = f"{score(means['mean_return'])} ± {score(means['mean_return_std'] or 0)}"
    return "\n".join([*lines, f"mean return {spread} (standard deviation)"])


def evaluate(flags: argparse.Namespace) -> str:
    same = {name: getattr(flags, name) for name in ("episodes", "seed", "checkpoint", "env", "video")}
    scores = asyncrl.evaluate(flags.run, **same, deterministic=not flags.stochastic, env_kwargs=dict(flags.env_arg))
    others = "".join(f", {name} {score(value)}" for name, value in scores.items() if "/" in name)
    spread = f"{score(scores['mean_return'])} ± {score(scores['std_return'])}"
    return json.dumps(scores) if flags.json else f"mean return {spread} over {scores['episodes']} episodes{others}"


def plot(flags: argparse.Namespace) -> str:
    from asyncrl.train.plot import draw

    draw(flags.runs, flags.x, flags.y).savefig(flags.out)
    return str(flags.out)


def main(argv: Sequence[str] | None = None) -> int:
    flags = parser().parse_args(argv)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        with output_to_stderr():
            report = {"run": run, "eval": evaluate, "plot": plot}[flags.command](flags)
        if report:
            print(report)
        return 0
    except (KeyboardInterrupt, SystemExit) as stop:
        previous = signal.SIG_IGN  # the process is on its way out
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        message, status = ("interrupted", 130) if isinstance(stop, KeyboardInterrupt) else ("terminated", 143)
    except (ValueError, FileExistsError) as error:
        message, status = f"error: {error}", 2
    except (WorkerError, OSError, FloatingPointError, MemoryError) as error:
        message, status = f"error: {error}", 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"asyncrl: {message}", file=sys.stderr)
    return status
