"""What a stored run passes on to a resume or an evaluation: its envs, and the scores that still hold."""

import os
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from asyncrl.runs.checkpoint import NO_BEST, Checkpoint
from asyncrl.runs.local import task_digest
from asyncrl.runs.migrations import upgraded_replay
from asyncrl.runs.plain import decode, encode, lost_keys
from asyncrl.runs.replay_files import ReplayFiles
from asyncrl.settings.fields import Settings, pick
from asyncrl.settings.schema import EnvConfig
from asyncrl.train import user_code
from asyncrl.train.envs import Tasks, as_tasks


def remembered(saved: Settings, tasks: Tasks, given: Settings) -> tuple[Tasks, Settings]:
    """Returns a stored run's envs, arguments and wrappers, except for those that are given again."""
    before = pick(EnvConfig, saved)
    if not (tasks or before.env):
        raise ValueError("this run's env was made in Python: pass it again as env=")
    kwargs = dict(before.env_kwargs)
    if lost := [key for key in lost_keys(kwargs) if key not in given.get("env_kwargs", {})]:
        text = f"this run could not keep its env's {', '.join(lost)}"
        if not any(map(callable, tasks)):
            raise ValueError(f"{text}: pass that again in env_kwargs=")
        warnings.warn(f"{text}, so the factory does not get that", stacklevel=2)
        kwargs = {key: value for key, value in kwargs.items() if key not in lost}
    tasks = tasks or [user_code.trusted(str(name), "env") for name in as_tasks(before.env)]
    if (wrappers := given.get("wrappers")) is None:
        wrappers = tuple(user_code.trusted(name, "wrapper") for name in before.wrappers)
    return tasks, {"env_kwargs": {**kwargs, **given.get("env_kwargs", {})}, "wrappers": wrappers}


def task_of(settings: Settings) -> object:
    """Two runs are on the same task if this is equal. A file that has only moved to another folder is the same."""
    config = pick(EnvConfig, settings)
    names = map(str, (*as_tasks(config.env), *config.wrappers))
    code = [os.path.basename(name) if ".py:" in name else name for name in names]
    players = config.players.items() if isinstance(config.players, Mapping) else ()
    opponents = {team: os.path.basename(name) if ".py:" in str(name) else name for team, name in players}
    return code, encode(dict(config.env_kwargs)), opponents, bool(config.pool)


def replay_files(folder: Path | None, resumed: Checkpoint | None, now: Settings, stack: int) -> ReplayFiles:
    before = resumed["settings"] if resumed else now
    upgraded = partial(upgraded_replay, before=before, now=now, stack=stack, task=repr(task_of(before)))
    return ReplayFiles(folder, task_digest(repr(task_of(now))), upgraded)


def carried_over(resumed: Checkpoint, settings: Settings, env_count: int) -> Checkpoint:
    """Returns the checkpoint without the scores, and the envs' attributes, that do not hold for the run's envs now."""
    same_task = task_of(resumed["settings"]) == task_of(settings)
    attributes = {}
    for name, encoded in resumed.get("attributes", {}).items():
        value = decode(encoded)
        fits = not isinstance(value, list | tuple) or len(value) == env_count
        if same_task and fits and not lost_keys({name: value}):
            attributes[name] = encoded
        else:
            reason = "the envs have changed" if not (same_task and fits) else "a checkpoint cannot hold it"
            warnings.warn(f"{name}, which the run's callback had set, is not set again: {reason}", stacklevel=2)
    if same_task and attributes == resumed.get("attributes", {}):
        return resumed
    monitor = resumed["monitor"] | {"recent": [], "on_task": 0, "standing": {}}
    return resumed | {"monitor": monitor, "best": NO_BEST, "attributes": attributes}
