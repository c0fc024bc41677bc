"""Each command, and the exit status of each way to end."""

import argparse
import json
import logging
import os
import signal
import statistics
import sys
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import asyncrl
from asyncrl.cli.check import Findings, check
from asyncrl.cli.flags import PAIR_FLAGS, SETTING_FLAGS, parse
from asyncrl.cli.progress import ProgressBar, score, summary
from asyncrl.core.checks import WorkerError, whole
from asyncrl.core.log import shown
from asyncrl.runs.metrics import headlines
from asyncrl.settings.fields import Settings, as_typed

Row = dict[str, Any]


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keep what envs print, from Python or from C, out of the summary on standard output. Warnings take one line."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"asyncrl: warning: {message}", file=sys.stderr)
            yield
    finally:
        with suppress(ImportError):  # Python can be built without it
            import ctypes

            ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


def train(
    env: str | None, level: int, options: dict[str, Any], show: bool = True
) -> tuple[Row, Settings, Sequence[str]]:
    folder = options["out"] or options["resume"]
    with closing(ProgressBar()) as progress, shown(level if show else logging.WARNING):
        result = asyncrl.run(env, **options, callback=progress.training if show else None)
    row = {**result.metrics, "seed": result.settings["seed"], "time_shares": result.time_shares}
    row |= {"stop_reason": result.stop_reason, "out": str(folder)}
    if "eval_return" in row:
        row["eval_actions"] = result.policy.distribution.way()
    return row, dict(result.settings), result.advice


def given_settings(flags: argparse.Namespace) -> ChainMap[str, Any]:
    """Return what the flags say, on top of what `--config` says."""
    from asyncrl.runs.toml import read_settings

    named = {name: value for name in SETTING_FLAGS if (value := getattr(flags, name, None)) is not None}
    settings = ChainMap(dict(flags.set) | named, read_settings(flags.config) if flags.config else {})
    for flag, key in PAIR_FLAGS.items():
        if (pairs := getattr(flags, flag, None)) and isinstance(earlier := settings.get(key, {}), dict):
            settings[key] = earlier | dict(pairs)
    if flags.wrapper:
        settings["wrappers"] = flags.wrapper
    return settings


def list_settings(flags: argparse.Namespace) -> str:
    from asyncrl.cli.table import aligned
    from asyncrl.train.run import settings_for

    found = settings_for(flags.env, given_settings(flags))
    if flags.json:
        return json.dumps({key: value for key, (value, _) in found.items()}, default=repr)
    return aligned([(f"{key}={as_typed(value)}", text.replace("`", "")) for key, (value, text) in found.items()])


def run(flags: argparse.Namespace) -> str | None:
    if flags.seeds is not None and (flags.ranks is not None or flags.seed is not None):
        raise ValueError("--seeds cannot be combined with --ranks or --seed")
    from asyncrl.cli import launch

    settings = given_settings(flags)
    options = {"settings": settings, "out": flags.out, "resume": flags.resume or flags.auto_resume, "init": flags.init}
    options["curriculum"] = flags.curriculum
    if flags.out or (options["resume"] and not (flags.resume and flags.resume.is_file())):
        return _run(flags, options)
    with launch.new_folder(
        str(flags.env or settings.get("env") or (flags.resume and flags.resume.parent.name)), repr(flags)
    ) as out:
        return _run(flags, options | {"out": out})


def _run(flags: argparse.Namespace, options: dict[str, Any]) -> str | None:
    from asyncrl.cli import launch
    from asyncrl.devices.distributed import peers_from_environment

    rank = peers_from_environment().rank
    task = partial(train, flags.env, logging.DEBUG if flags.verbose else logging.INFO)
    if flags.seeds is not None:
        rows = [row for row, *_ in launch.side_by_side(task, options, flags.seeds)]
        lines = [f"{row['out']}: return {score(row['mean_return'])} after {row['steps']:,} steps" for row in rows]
        reached = {"reached_target": all(row["reached_target"] for row in rows)}
        return report_several(rows, lines, ("steps", "seconds", "steps_per_second", "episodes"), reached, flags.json)
    if flags.ranks is not None and whole("--ranks", flags.ranks) > 1:
        row, *rest = launch.as_ranks(task, options, flags.ranks)
    else:
        row, *rest = task(options, rank == 0)
    return None if rank else json.dumps(row) if flags.json else summary(row, *rest)


def report_several(rows: list[Row], lines: list[str], names: Sequence[str], more: Row, as_json: bool) -> str:
    """Give the mean and the standard deviation over runs of their return, their info keys, and `names`."""
    scores = ["mean_return", *dict.fromkeys(name for row in rows for name in headlines(row))]
    means: Row = {}
    for name in (*names, *scores):
        values = [row[name] for row in rows if row.get(name) is not None]
        means[name] = statistics.fmean(values) if values else None
        means[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else None
    if as_json:
        return json.dumps({**means, **more, "runs": rows})
    spreads = (f"{name} {score(means[name])} ± {score(means[f'{name}_std'] or 0)}" for name in scores)
    return "\n".join([*lines, ", ".join(spreads).replace("_", " ", 1) + " (standard deviation)"])


def evaluate(flags: argparse.Namespace) -> str:
    from asyncrl.cli import table
    from asyncrl.runs.folder import read_run, runs_in
    from asyncrl.runs.groups import grouped

    if flags.stochastic and flags.deterministic:
        raise ValueError("--stochastic cannot be combined with --deterministic")
    if flags.csv and flags.json:
        raise ValueError("--csv cannot be combined with --json")
    if flags.episodes is None:
        flags.episodes = 20 if flags.against is None else 400
    names = "episodes", "seed", "checkpoint", "env", "video", "algo", "model", "max_episode_steps", "against"
    options = {name: value for name in names if (value := getattr(flags, name)) is not None}
    options |= {"env_kwargs": dict(flags.env_arg), "wrappers": flags.wrapper, "players": dict(flags.player)}
    options["curriculum"] = flags.curriculum
    options["deterministic"] = flags.deterministic or (False if flags.stochastic else None)

    def scores_of(path: Path) -> Row:
        with closing(ProgressBar(first_line=1.0)) as progress:
            return asyncrl.evaluate(path, **options, callback=partial(progress.evaluating, flags.episodes))

    def line(scores: Row) -> str:
        others = "".join(f", {name} {score(value)}" for name, value in scores.items() if "/" in name)
        cut = f", {scores['cut']} of them cut short at --max-episode-steps" if scores["cut"] else ""
        spread = f"{score(scores['mean_return'])} ± {score(scores['std_return'])}"
        way = f"{scores['actions']} actions"
        if "wins" in scores:
            low, high = scores["interval"]
            counts = "{wins} wins, {draws} draws and {losses} losses: {win_rate:.1%} of the points".format_map(scores)
            interval = f"95% interval {low:.1%} to {high:.1%}, from {scores['independent_games']} independent games"
            return f"{counts} ({interval})\nmean return {spread}{cut}{others} ({way})"
        unit = "games" if "games" in scores else "episodes"
        return f"mean return {spread} over {scores['episodes']} {unit}{cut}{others} ({way})"

    def with_length(path: Path) -> Row:
        monitor = read_run(path, flags.checkpoint)["monitor"]
        return {"run": str(path), **scores_of(path), "steps": monitor["steps"], "seconds": monitor["seconds"]}

    first = flags.runs[0]
    inside = runs_in(first)
    is_one = len(flags.runs) == 1 and inside in ([], [first])
    if is_one and not flags.csv:
        scores = scores_of(first)
        return json.dumps(scores) if flags.json else line(scores)
    groups = {first.name: [first]} if is_one and not inside else grouped(flags.runs)
    if flags.video and not is_one:
        raise ValueError(f"--video takes one run, such as {next(iter(groups.values()))[0]}")
    runs = {label: [{"group": label, **with_length(path)} for path in paths] for label, paths in groups.items()}
    rows = [table.group_row(label, own) for label, own in runs.items()]
    if flags.json:
        return report_several(
            [run for own in runs.values() for run in own], [], ["mean_length"], {"groups": rows}, True
        )
    if cut := sum(run["cut"] for own in runs.values() for run in own):
        warnings.warn(f"{cut} episodes were cut short at --max-episode-steps", stacklevel=1)
    return table.as_csv(rows) if flags.csv else table.as_text(rows)


def plot(flags: argparse.Namespace) -> str:
    from asyncrl.runs.plot import draw

    draw(flags.runs, flags.x, flags.y).savefig(flags.out)
    return str(flags.out)


def export(flags: argparse.Namespace) -> str:
    policy = asyncrl.load(flags.run, checkpoint=flags.checkpoint, model=flags.model, algo=flags.algo)
    return asyncrl.export(policy, flags.file)


COMMANDS: dict[str, Callable[[argparse.Namespace], object]] = {
    "run": run,
    "settings": list_settings,
    "eval": evaluate,
    "plot": plot,
    "check": check,
    "export": export,
}


def main(argv: Sequence[str] | None = None) -> int:
    flags = parse(sys.argv[1:] if argv is None else argv)
    if (previous := signal.getsignal(signal.SIGTERM)) != signal.SIG_IGN:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        with output_to_stderr():
            report = COMMANDS[flags.command](flags)
        if report:
            print(report)
        return 1 if isinstance(report, Findings) and report.faults else 0
    except (KeyboardInterrupt, SystemExit) as stop:
        previous = signal.SIG_IGN  # the process is on its way out
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        code = stop.code if isinstance(stop, SystemExit) else 130
        message = "interrupted" if code == 130 else "terminated"
        status = code if isinstance(code, int) and code > 128 else 143
    except (ValueError, FileExistsError) as error:
        message, status = f"error: {error}", 2
    except (WorkerError, OSError, FloatingPointError, MemoryError) as error:
        message, status = f"error: {error}", 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    with suppress(OSError):  # the terminal may have gone
        print(f"asyncrl: {message}", file=sys.stderr)
    return status
