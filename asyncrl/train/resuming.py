"""What a stored run passes on to a resume or an evaluation: its envs, and the scores that still hold."""

import inspect
import os
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from asyncrl.runs.checkpoint import NO_BEST, Checkpoint
from asyncrl.runs.curriculum import stored_changes
from asyncrl.runs.local import digest, task_digest
from asyncrl.runs.migrations import upgraded_replay
from asyncrl.runs.plain import encode, is_missing, lost_keys
from asyncrl.runs.redaction import redacted
from asyncrl.runs.replay_files import ReplayFiles
from asyncrl.settings.fields import Settings, pick
from asyncrl.settings.schema import EnvConfig
from asyncrl.train import user_code
from asyncrl.train.envs import Tasks, as_tasks
from asyncrl.train.games.lineup import Lineup


def remembered(saved: Checkpoint, tasks: Tasks, given: Settings, edits: Settings) -> tuple[Tasks, Settings]:
    """Return a stored run's envs, arguments and wrappers, except for those that are given again."""
    before = pick(EnvConfig, saved["settings"] | edits)
    if not (tasks or before.env):
        raise ValueError("this run's env was made in Python: pass it again as env=")
    tasks = tasks or [user_code.from_main(name) for name in user_code.names_in(before.env)]
    own = saved["settings"] | edits if given.get("wrappers") is None else given
    wrappers = {key: own[key] for key in ("wrappers", "wrapper_kwargs")}
    return tasks, {"env_kwargs": {**before.env_kwargs, **given.get("env_kwargs", {})}, **wrappers}


def refuse_missing(settings: Settings) -> None:
    """Ask for each value that a stored run left out, since no default may take its place."""
    reason = "A run stores no secret, and no object that has no plain form"
    if names := [name for name, value in settings.get("env_kwargs", {}).items() if is_missing(value)]:
        raise ValueError(
            f"this run did not keep its env's {', '.join(names)}: give that again with --env-arg or env_kwargs=. "
            f"{reason}, and a saved policy has no env arguments at all."
        )
    for key, flag in (("wrapper_kwargs", "--wrapper"), ("eval_env_kwargs", "--eval-env-arg")):
        if is_missing(settings.get(key)):
            raise ValueError(f"this run did not keep all of its {key}: give those again with {flag}. {reason}.")
    if names := [name for name, value in settings.items() if is_missing(value)]:
        raise ValueError(f"this run did not keep its {', '.join(names)}: give that again with --set. {reason}.")


def env_digest(tasks: Tasks) -> str:
    """Tell apart the factories that have no name, by their code's constants and the plain values that they hold."""

    def described(thing: Any) -> object:
        if isinstance(thing, partial):
            return described(thing.func), encode(redacted({"args": thing.args, "keywords": thing.keywords}))
        if not inspect.isfunction(thing):
            return getattr(thing, "id", getattr(thing, "__qualname__", type(thing).__qualname__))
        code, cells = thing.__code__, inspect.getclosurevars(thing).nonlocals
        held = {name: value for name, value in cells.items() if isinstance(value, int | float | str | Enum)}
        return code.co_qualname, code.co_names, encode([code.co_consts, thing.__defaults__, redacted({"": held})])

    return "" if all(map(user_code.name_of, tasks)) else digest([described(task) for task in tasks])


def task_of(settings: Settings) -> object:
    """Describe a run's envs and opponents. A file that has only moved to another folder is the same."""
    config = pick(EnvConfig, settings)
    names = map(str, (*as_tasks(config.env), *config.wrappers))
    code = [os.path.basename(name) if ".py:" in name else name for name in names]
    players = config.players.items() if isinstance(config.players, Mapping) else ()
    opponents = {team: os.path.basename(name) if ".py:" in str(name) else name for team, name in players}
    return code, encode(dict(config.env_kwargs)), opponents, bool(config.pool), *encode(config.wrapper_kwargs)


def same_task(before: Settings, now: Settings) -> bool:
    """A new secret changes no task. Older runs say nothing of an env that was given as a class or a function."""
    if not (before["env"] or before["env_digest"]):
        before = before | {key: now[key] for key in ("env", "env_digest")}
    return before["env_digest"] == now["env_digest"] and task_of(redacted(before)) == task_of(redacted(now))


def replay_files(folder: Path | None, resumed: Checkpoint | None, now: Settings, stack: int) -> ReplayFiles:
    before, task = resumed["settings"] if resumed else now, task_digest(repr(task_of(redacted(now))))
    upgraded = partial(upgraded_replay, before=before, now=now, stack=stack, tasks={repr(task_of(before)): task})
    return ReplayFiles(folder, task, upgraded)


def carried_over(resumed: Checkpoint, settings: Settings, curriculum: bool | None) -> Checkpoint:
    """Return the checkpoint without the scores, and the changes to the envs, that may not hold for the envs now."""
    is_same = same_task(resumed["settings"], settings)
    attributes = stored_changes(resumed, curriculum, is_same)
    monitor = resumed["monitor"] | {"recent": [], "on_task": 0}
    if any(
        encode(resumed["settings"][key]) != encode(redacted(settings)[key]) for key in ("eval_env", "eval_env_kwargs")
    ):
        resumed = resumed | {"best": NO_BEST}
    if not is_same or attributes != resumed.get("attributes", {}):
        monitor["standing"] = {}
    elif _is_fixed(settings) or monitor["steps"] >= settings["steps"]:  # A run that is over keeps its last figures.
        return resumed
    return resumed | {"monitor": monitor, "best": NO_BEST, "attributes": attributes}


def _is_fixed(settings: Settings) -> bool:
    """The user's own code may have been edited, or may read other data, though its name and arguments are the same."""
    names = [(kind, name) for kind in ("env", "wrappers") for name in user_code.names_in(settings[kind])]
    is_built_in = settings["env"] and all(user_code.is_built_in_name(name, kind) for kind, name in names)
    return is_built_in and set(settings["players"].values()) <= {"random"} and not lost_keys(settings["env_kwargs"])


def refuse_regrouping(resumed: Checkpoint, lineup: Lineup | None, names: Sequence[str]) -> None:
    """Each agent that learns must go on with the weights that it has learnt, if it has any. `names` are a game's."""
    learning = lineup.learning if lineup else {"": range(len(names))}
    teams = {team: [names[agent] for agent in agents if names] for team, agents in learning.items()}
    before = {name: team["agents"] for name, team in resumed.get("teams", {}).items()} or {"one policy": []}
    if list(before) != list(teams) and len(before) + len(teams) > 2:
        text = f"the teams that learn are {', '.join(before)} in the checkpoint, and cannot be"
        raise ValueError(f"{text} {', '.join(teams) or 'one policy'}. Start a new run from it with --init.")
    for (team, earlier), agents in zip(before.items(), teams.values(), strict=True):
        if moved := [agent for agent in agents if agent in resumed.get("agents", ()) and agent not in earlier]:
            raise ValueError(
                f"{', '.join(moved)} would get the weights of {team}, which has {', '.join(earlier)} in the "
                "checkpoint. Keep the run's teams and players, or start a new run from it with --init."
            )
