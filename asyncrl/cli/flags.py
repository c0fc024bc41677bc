"""The command line's flags. Nothing here imports torch, so `--help` answers at once."""

import argparse
import ast
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asyncrl import __version__

SETTING_FLAGS = ("algo", "steps", "workers", "device", "seed", "target_return", "time_limit", "model")


def literal(text: str) -> Any:
    """1e6, 1_000_000, 64,64, [1, 2] and true are values; anything else is text."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.strip().lower(), text.strip()))
    except (ValueError, SyntaxError, TypeError):
        return text


def assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return name.strip(), literal(value)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """argparse would take a number such as -1e2 for a flag."""
    joined: list[str] = []
    for word in argv:
        if re.match(r"-\.?\d", word) and joined and re.fullmatch(r"--[\w-]+", joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return parser().parse_args(joined)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="asyncrl", description="Fast asynchronous reinforcement learning.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, about: str, **options: Any) -> Any:
        # No abbreviations: a later flag could make one ambiguous, and so break a script.
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False, **options).add_argument

    pairs: dict[str, Any] = {"type": assignment, "action": "append", "default": [], "metavar": "KEY=VALUE"}
    run = command("run", "train an agent", epilog="docs/settings.md lists the --set keys.")
    run("env", nargs="?", metavar="ENV", help="a gymnasium id, module:Id-v0, module:factory or FILE.py:factory")
    run("--algo", metavar="A", help="ppo (default), another of docs/algorithms.md, or your own as FILE.py:Class")
    run("--steps", type=literal, metavar="N", help="env steps in all, a resumed run's earlier ones included")
    run("--workers", type=literal, metavar="N", help="processes (default: by the cores); 0 is serial and repeatable")
    run("--device", metavar="D", help="auto (default), cpu, cuda or cuda:N")
    run("--seed", type=literal, metavar="N", help="default: random")
    run("--target-return", type=literal, metavar="R", help="stop when the last 100 episodes' mean reaches R")
    run("--time-limit", type=literal, metavar="SECONDS", help="stop this long after the first env step")
    run("--set", **pairs, help="any setting; may be repeated")
    run("--env-arg", **pairs, help="a keyword argument for the env; may be repeated")
    run("--config", type=Path, metavar="FILE.toml", help="settings from a file; flags take precedence")
    run("--out", type=Path, metavar="DIR", help="a folder for the settings, metrics and checkpoints")
    run("--resume", type=Path, metavar="DIR", help="carry on with the run in DIR")
    run("--auto-resume", action="store_true", help="carry on if --out holds a run, otherwise start one")
    run("--init", type=Path, metavar="DIR", help="start a new run from the best weights of the one in DIR")
    run("--ranks", type=literal, metavar="N", help="train one agent with N ranks on this machine")
    run("--seeds", type=literal, metavar="1,2,3", help="independent runs side by side, and their mean and spread")
    run("--json", action="store_true", help="print the summary as one JSON object")
    run("--model", metavar="FILE.py:factory", help="your own encoder")
    run("--wrapper", action="append", metavar="module:Name", help="wraps the env; also FILE.py:name; may be repeated")

    evaluate = command("eval", "score a trained policy")
    evaluate("run", type=Path, metavar="DIR", help="a run folder, a folder of them, or a checkpoint file")
    evaluate("--episodes", type=int, default=20, metavar="N", help="default 20")
    evaluate("--seed", type=int, default=0, metavar="N", help="default 0")
    evaluate("--checkpoint", choices=("best", "latest"), default="best", help="default best")
    evaluate("--stochastic", action="store_true", help="sample actions instead of taking the best")
    evaluate("--env", metavar="ENV", help="another env with the same spaces")
    evaluate("--env-arg", **pairs, help="a keyword argument for the env, on top of the run's own")
    evaluate("--video", type=Path, metavar="FILE", help="record the first episode as .mp4 or .gif")
    evaluate("--json", action="store_true", help="print the scores as one JSON object")
    evaluate(
        "--max-episode-steps", type=literal, metavar="N", help="cut episodes short at this length (default 50,000)"
    )
    evaluate("--algo", metavar="FILE.py:Class", help="the run's own algorithm, if it has moved or is not trusted")
    evaluate("--model", metavar="FILE.py:factory", help="likewise, its model")
    evaluate("--wrapper", action="append", metavar="module:Name", help="in place of the run's own; may be repeated")

    plot = command("plot", "draw learning curves; runs that differ only in seed form a band")
    plot("runs", type=Path, nargs="+", metavar="DIR", help="run folders, or folders of them")
    plot("--x", choices=("steps", "seconds"), default="steps", help="default steps")
    plot("--y", action="append", metavar="KEY", help="a key of metrics.jsonl (default: the return and the info keys)")
    plot("--out", type=Path, default=Path("plot.png"), metavar="FILE", help="default plot.png")
    return top
