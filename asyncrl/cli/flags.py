"""The command line's flags. Nothing here imports torch, so `--help` answers at once."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from asyncrl import __version__
from asyncrl.settings.fields import literal

SETTING_FLAGS = ("algo", "steps", "workers", "device", "seed", "target_return", "time_limit", "model", "eval_env")
PAIR_FLAGS = {"env_arg": "env_kwargs", "eval_env_arg": "eval_env_kwargs", "player": "players"}
ALGORITHMS = "ppo (the default), impala, dqn, pqn, sac, a3c, nstep-q, one-step-q, sarsa"
RUN_EPILOG = "To list the keys of --set, with their values for an env: asyncrl settings ENV --algo A"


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
    flags, strays = (top := parser()).parse_known_args(joined)
    if strays:
        top.error(
            f"unrecognized arguments: {' '.join(strays)}{_as_setting(strays[0], joined) if 'set' in flags else ''}"
        )
    return flags


def _as_setting(word: str, argv: Sequence[str]) -> str:
    """Return the end of a message that says how to give an unknown flag, if it is a setting's name."""
    from asyncrl.algos.foreign import translation
    from asyncrl.train.user_code import BUILT_IN_FIELDS

    name, equals, value = word.removeprefix("--").partition("=")
    name, following = name.replace("-", "_"), [*argv[argv.index(word) + 1 :], "--"][0]
    if word.startswith("--") and name in BUILT_IN_FIELDS:
        value = value if equals else "true" if following.startswith("--") else following
        return f". It is a setting: write --set {name}={value}"
    return translation(name) or ". A setting is given as --set KEY=VALUE"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="asyncrl", description="Fast asynchronous reinforcement learning.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, about: str, **options: Any) -> Callable[..., object]:
        # No abbreviations: a later flag could make one ambiguous, and so break a script.
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False, **options).add_argument

    pairs = {"type": assignment, "action": "append", "default": [], "metavar": "KEY=VALUE"}
    players = {"type": player, "action": "append", "default": [], "metavar": "TEAM=PLAYER"}
    curriculum = {"action": argparse.BooleanOptionalAction}
    env_help = "A gymnasium id, module:Id-v0, module:name or FILE.py:name."

    def env_flags(add: Callable[..., object]) -> None:
        add("--env-arg", **pairs, help="Keyword argument of the env. It may be repeated.")
        wrapper = "Wrapper of each env: module:Name, FILE.py:name or 'module:Name(key=value)'. It may be repeated."
        add("--wrapper", action="append", metavar="WRAPPER", help=wrapper)

    def setting_flags(add: Callable[..., object]) -> None:
        add("env", nargs="?", metavar="ENV", help=env_help)
        add("--algo", metavar="A", help=f"Algorithm: {ALGORITHMS}, or your own as FILE.py:Class.")
        add("--set", **pairs, help="Any setting, such as lr=1e-3. It may be repeated.")
        add("--config", type=Path, metavar="FILE.toml", help="File of settings, which the flags override.")
        add("--model", metavar="FILE.py:factory", help="Factory of your own encoder.")
        env_flags(add)

    def checkpoint_flags(add: Callable[..., object]) -> None:
        add("--checkpoint", choices=("best", "latest"), default="latest", help="Checkpoint, by default the latest.")
        add("--algo", metavar="FILE.py:Class", help="The run's algorithm, if it has moved or is not trusted.")
        add("--model", metavar="FILE.py:factory", help="The run's model, if it has moved or is not trusted.")

    run = command("run", "Train an agent.", epilog=RUN_EPILOG)
    setting_flags(run)
    run("--steps", type=literal, metavar="N", help="Env steps in all, counting those before a resume.")
    run(
        "--target-return",
        type=literal,
        metavar="R",
        help="Mean return of 100 episodes to stop at. With no other limit, it is the env's reward_threshold.",
    )
    run("--time-limit", type=literal, metavar="SECONDS", help="Time from the first env step to stop after.")
    run("--workers", type=literal, metavar="N", help="Processes that step the envs. With 0, a seed repeats the run.")
    run("--device", metavar="D", help="The trainer's device: auto (the default), cpu, cuda or cuda:N.")
    run("--seed", type=literal, metavar="N", help="Seed of the run. It is random by default.")
    run("--seeds", type=literal, metavar="1,2,3", help="Seeds that each get a run of their own, side by side.")
    run("--ranks", type=literal, metavar="N", help="Ranks on this machine that train one agent together.")
    run("--out", type=Path, metavar="DIR", help="The run folder. By default it is a new one under runs/.")
    run(
        "--resume",
        type=Path,
        metavar="RUN",
        help="Run folder to carry on, or checkpoint file to go on from in a new one.",
    )
    run("--auto-resume", action="store_true", help="Carry on the run in --out if there is one, or else start it.")
    run("--curriculum", **curriculum, help="Whether a resume repeats what the run's callback did to its envs.")
    run("--init", type=Path, metavar="RUN", help="Run folder or checkpoint whose weights a new run starts from.")
    run("--eval-env", metavar="ENV", help="Env that is played in the background, and by which best.pt goes.")
    run("--eval-env-arg", **pairs, help="Keyword argument of that env, or of a copy of the run's. It may be repeated.")
    run("--player", **players, help="Player of a team that does not learn: random, a run, or FILE.py:function.")
    run("--verbose", action="store_true", help="Also print the reasons for the preset and the layout.")
    run("--json", action="store_true", help="Print the summary as one JSON object.")

    settings = command("settings", "List an algorithm's settings, with the values that a run on an env would have.")
    setting_flags(settings)
    settings("--json", action="store_true", help="Print the values as one JSON object.")

    score = command("eval", "Score a trained policy, or print the table of a tree of runs.")
    score("runs", type=Path, nargs="+", metavar="RUN", help="A run folder, a checkpoint file, or trees of run folders.")
    score("--episodes", type=int, metavar="N", help="Episodes or games to play: 20, or in a match 400.")
    score("--seed", type=int, default=0, metavar="N", help="Seed of the envs. It is 0 by default.")
    checkpoint_flags(score)
    score("--stochastic", action="store_true", help="Sample every action. By default a policy acts as it learnt to.")
    score("--deterministic", action="store_true", help="Take the best action.")
    score("--env", metavar="ENV", help="Env in place of the run's, with the same spaces.")
    env_flags(score)
    score("--curriculum", **curriculum, help="Whether to repeat what the run's callback did to its envs.")
    score("--video", type=Path, metavar="FILE", help="An .mp4 or .gif file for the first episode.")
    score(
        "--max-episode-steps", type=literal, metavar="N", help="Length at which an episode is cut: 50,000 by default."
    )
    score("--against", metavar="PLAYER", help="Opponent in a match: random, a run, or FILE.py:function.")
    score("--player", **players, help="Player of a team, in place of the run's. It may be repeated.")
    score("--csv", action="store_true", help="Print the table as CSV.")
    score("--json", action="store_true", help="Print the scores as one JSON object.")

    plot = command("plot", "Draw learning curves: the mean over each group of seeds, with its confidence interval.")
    plot("runs", type=Path, nargs="+", metavar="DIR", help="Run folders, or trees of them.")
    plot("--x", choices=("steps", "seconds"), default="steps", help="The x axis, by default steps.")
    plot("--y", action="append", metavar="KEY", help="Metric for a panel. By default the return and infos get one.")
    plot("--out", type=Path, default=Path("plot.png"), metavar="FILE", help="The image file, by default plot.png.")

    check = command("check", "Play an env at random, and name each way in which it breaks its contract.")
    check("env", metavar="ENV", help=env_help)
    check("--set", **pairs, help="Setting of the env, such as mask or batched. It may be repeated.")
    env_flags(check)
    check("--json", action="store_true", help="Print the findings as one JSON object.")

    export = command("export", "Write a trained policy as one file that runs without asyncrl.")
    export("run", type=Path, metavar="RUN", help="A run folder, or a checkpoint file.")
    export("file", type=Path, metavar="FILE", help="An .onnx file, or a .pt2 file for a torch.export program.")
    checkpoint_flags(export)
    return top
