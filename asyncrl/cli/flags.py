"""The command line's flags. Nothing here imports torch, so `--help` answers at once."""

import argparse
import ast
import re
from collections.abc import Callable, Sequence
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


def player(text: str) -> tuple[str, str]:
    return assignment(text)[0], text.partition("=")[2]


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

    def command(name: str, about: str, **options: Any) -> Callable[..., object]:
        # No abbreviations: a later flag could make one ambiguous, and so break a script.
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False, **options).add_argument

    pairs = {"type": assignment, "action": "append", "default": [], "metavar": "KEY=VALUE"}
    players = {"type": player, "action": "append", "default": [], "metavar": "TEAM=PLAYER"}
    wrappers = {"action": "append", "metavar": "module:Name"}
    curriculum = {"action": argparse.BooleanOptionalAction}
    run = command("run", "This trains an agent.", epilog="docs/settings.md lists the --set keys.")
    run("env", nargs="?", metavar="ENV", help="The env is a gymnasium id, module:Id-v0, module:name or FILE.py:name.")
    run("--algo", metavar="A", help="The algorithm is ppo, another of docs/algorithms.md, or your FILE.py:Class.")
    run("--steps", type=literal, metavar="N", help="The run ends after N env steps, counting those before a resume.")
    run("--workers", type=literal, metavar="N", help="N processes step the envs. With 0, a seed repeats the run.")
    run("--device", metavar="D", help="The trainer runs on auto (the default), cpu, cuda or cuda:N.")
    run("--seed", type=literal, metavar="N", help="This seeds the run. It is random by default.")
    run("--target-return", type=literal, metavar="R", help="The run stops once 100 episodes' mean return reaches R.")
    run("--time-limit", type=literal, metavar="SECONDS", help="The run stops this long after its first env step.")
    run("--set", **pairs, help="This gives any setting. It may be repeated.")
    run("--env-arg", **pairs, help="The env gets this keyword argument. It may be repeated.")
    run("--config", type=Path, metavar="FILE.toml", help="Settings are read from this file, and flags override them.")
    run("--out", type=Path, metavar="DIR", help="The run folder. By default it is a new one under runs/.")
    run("--resume", type=Path, metavar="DIR", help="The run in this folder carries on.")
    run("--auto-resume", action="store_true", help="The run in --out carries on if there is one, or else starts.")
    run("--curriculum", **curriculum, help="Whether a resume repeats what the run's callback did to its envs.")
    run("--init", type=Path, metavar="DIR", help="A new run starts from the last weights of the run in this folder.")
    run("--ranks", type=literal, metavar="N", help="N ranks on this machine train one agent together.")
    run("--seeds", type=literal, metavar="1,2,3", help="Each of these seeds gets a run of its own, side by side.")
    run("--json", action="store_true", help="The summary is printed as one JSON object.")
    run("--model", metavar="FILE.py:factory", help="This factory builds your own encoder.")
    run("--wrapper", **wrappers, help="This wraps each env. It may also be FILE.py:name, and may be repeated.")
    run("--player", **players, help="This team does not learn, and is played by random, a run, or FILE.py:function.")

    score = command("eval", "This scores a trained policy.")
    score("run", type=Path, metavar="DIR", help="This is a run folder, a folder of them, or a checkpoint file.")
    score("--episodes", type=int, metavar="N", help="Episodes or games to play: 20, or in a match 400.")
    score("--seed", type=int, default=0, metavar="N", help="This seeds the envs. It is 0 by default.")
    score("--checkpoint", choices=("best", "latest"), default="latest", help="The default is the latest.")
    score("--stochastic", action="store_true", help="Sample every action. By default a policy acts as it learnt to.")
    score("--deterministic", action="store_true", help="Take the best action.")
    score("--env", metavar="ENV", help="This env, which must have the same spaces, replaces the run's.")
    score("--env-arg", **pairs, help="The env gets this keyword argument, on top of the run's own.")
    score("--curriculum", **curriculum, help="Whether to repeat what the run's callback did to its envs.")
    score("--video", type=Path, metavar="FILE", help="The first episode is recorded in this .mp4 or .gif file.")
    score("--json", action="store_true", help="The scores are printed as one JSON object.")
    score("--max-episode-steps", type=literal, metavar="N", help="An episode is cut at N steps, 50,000 by default.")
    score("--algo", metavar="FILE.py:Class", help="Name the run's algorithm again if it has moved or is not trusted.")
    score("--model", metavar="FILE.py:factory", help="Name the run's model again if it has moved or is not trusted.")
    score("--wrapper", **wrappers, help="This replaces the run's own wrappers. It may be repeated.")
    score("--against", metavar="PLAYER", help="The run plays a match against random, a run, or FILE.py:function.")
    score("--player", **players, help="This team is played by that player, and not by the run. It may be repeated.")

    plot = command("plot", "This draws learning curves. Runs that differ only in their seed form a band.")
    plot("runs", type=Path, nargs="+", metavar="DIR", help="These are run folders, or folders of them.")
    plot("--x", choices=("steps", "seconds"), default="steps", help="The x axis shows steps by default.")
    plot("--y", action="append", metavar="KEY", help="This metric gets a panel. By default the return and infos do.")
    plot("--out", type=Path, default=Path("plot.png"), metavar="FILE", help="The image goes to plot.png by default.")

    check = command("check", "This plays an env at random, and names each way in which it breaks its contract.")
    check("env", metavar="ENV", help="The env is a gymnasium id, module:Id-v0, module:name or FILE.py:name.")
    check("--set", **pairs, help="This gives a setting of the env, such as mask or batched. It may be repeated.")
    check("--env-arg", **pairs, help="The env gets this keyword argument. It may be repeated.")
    check("--wrapper", **wrappers, help="This wraps the env. It may also be FILE.py:name, and may be repeated.")
    check("--json", action="store_true", help="The findings are printed as one JSON object.")

    export = command("export", "This writes a trained policy as one file that runs without asyncrl.")
    export("run", type=Path, metavar="DIR", help="This is a run folder, or a checkpoint file.")
    export("file", type=Path, metavar="FILE", help="This ends in .onnx, or in .pt2 for a torch.export program.")
    export("--checkpoint", choices=("best", "latest"), default="latest", help="The default is the latest.")
    export("--algo", metavar="FILE.py:Class", help="Name the run's algorithm again if it has moved or is not trusted.")
    export("--model", metavar="FILE.py:factory", help="Name the run's model again if it has moved or is not trusted.")
    return top
