"""The names of the user's own code: storing them, and refusing those that someone else's checkpoint gives."""

import os
import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import cloudpickle
from torch import nn

from asyncrl.algos import BUILT_IN
from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.checks import unknown
from asyncrl.runs.checkpoint import Checkpoint
from asyncrl.runs.plain import is_missing
from asyncrl.runs.redaction import redacted
from asyncrl.sampler.factories import find_spec, load_object
from asyncrl.settings.fields import Settings
from asyncrl.settings.resolve import cleaned, fields_for
from asyncrl.settings.schema import ARGUMENTS, SHARED, RunConfig

Model: TypeAlias = Callable[[Any], nn.Module]
BUILT_IN_FIELDS = {name: field for each in BUILT_IN.values() for name, field in fields_for(each).items()}
FLAGS = {
    "env": "--env",
    "eval_env": "--eval-env",
    "wrappers": "--wrapper",
    "algo": "--algo",
    "model": "--model",
    "players": "--player",
}
BUILT_IN_CODE = {
    "env": r"pettingzoo:[\w-]+/[\w-]+|pettingzoo\.[a-z]+\.\w+_v\d+:(parallel_|raw_)?env",
    "wrappers": r"gymnasium\.wrappers:[A-Z]\w+",
}


def name_of(thing: object) -> str:
    """Return a name that finds a class or a function again from any folder, or "" if it has none."""
    if isinstance(thing, str):
        path, _, name = thing.rpartition(":")
        return f"{os.path.abspath(path)}:{name}" if path.endswith(".py") else thing
    module = sys.modules.get(getattr(thing, "__module__", ""))
    name, file = getattr(thing, "__qualname__", ""), getattr(module, "__file__", None)
    if not (module and file and file.endswith(".py")) or getattr(module, name, None) is not thing:
        return ""
    if module.__name__ == "__main__" and "__main__" not in Path(file).read_text(errors="replace"):
        return ""  # importing it would run the whole script again
    packaged = module.__name__ != "__main__" and (module.__package__ or _is_installed(Path(file)))
    return f"{module.__name__ if packaged else os.path.abspath(file)}:{name}"


def algorithm_name(algorithm: type[Algorithm]) -> str:
    """A class that cannot be imported is named with a leading colon, and is found again only in this process."""
    built_in = next((name for name, each in BUILT_IN.items() if each is algorithm), None)
    return built_in or name_of(algorithm) or f":{algorithm.__qualname__}"


def load(name: str) -> Any:
    thing = load_object(name)
    module = sys.modules.get(getattr(thing, "__module__", ""))
    if module and name.rpartition(":")[0].endswith(".py") and not _is_installed(Path(module.__file__ or "")):
        cloudpickle.register_pickle_by_value(module)  # a fresh interpreter could not import it by its name
    return thing


def from_main(name: str) -> Any:
    """Return the running script's own object if it has this name, since a second import would lack its state."""
    thing = getattr(sys.modules.get("__main__"), name.rpartition(":")[2], None)
    return thing if callable(thing) and name_of(thing) == name else name


def _subclasses(base: type[Algorithm]) -> Iterator[type[Algorithm]]:
    for each in reversed(base.__subclasses__()):
        yield each
        yield from _subclasses(each)


def find_algorithm(algo: str | type[Algorithm], *, stored: bool = False) -> type[Algorithm]:
    """`stored` says that the name came from a checkpoint."""
    found: Any = algo
    if isinstance(algo, str):
        if algo in BUILT_IN:
            return BUILT_IN[algo]
        if ":" not in algo:
            raise ValueError(unknown("algo", algo, BUILT_IN) + " Your own is FILE.py:Class.")
        for each in _subclasses(Algorithm):
            if stored and (algo.startswith(":") or each.__module__ == "__main__") and algorithm_name(each) == algo:
                return each
        if algo.startswith(":"):
            raise ValueError(f"this run's algorithm, {algo[1:]}, was made in Python: pass it again as algo=")
        found = load(algo)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise ValueError(f"algo must be a name or a subclass of asyncrl.Algorithm; got {found!r:.80}")
    return found


def algorithm_for(asked: str | type[Algorithm] | None, resumed: str, edits: Settings) -> type[Algorithm]:
    """A resumed run, whose algorithm was named `resumed`, may find that class in another file, but not change it."""
    edited = edits.get("algo", resumed)
    algorithm = find_algorithm(asked) if asked else find_algorithm(edited or RunConfig().algo, stored=True)
    for name in (algorithm_name(algorithm), edited):
        if resumed and re.split("[:.]", name)[-1] != re.split("[:.]", resumed)[-1]:
            raise ValueError(f"algo is {resumed!r} in the checkpoint, and cannot be {name!r}")
    return algorithm


def check_stored(settings: Settings, algorithm: type[Algorithm]) -> None:
    """Refuse a checkpoint's settings that this release cannot obey. The user's algorithm may have dropped a key."""
    own = fields_for(algorithm) if algorithm_name(algorithm) == settings["algo"] else SHARED
    try:
        if settings["algo"] in BUILT_IN:
            cleaned(settings, BUILT_IN_FIELDS)
        else:
            cleaned({key: value for key, value in settings.items() if key in own and not is_missing(value)}, own)
    except ValueError as error:
        raise ValueError(f"this checkpoint may be from a newer release, since it has a bad setting: {error}") from None


def find_model(model: Model | str | None, stored: str, own_model: bool | None) -> Model | None:
    """`stored` and `own_model` are what a checkpoint says of it, if there is one."""
    if own_model is not None and model and not own_model:
        raise ValueError("this run was trained with the built-in network: leave model= out")
    if own_model and not (model or stored):
        raise ValueError("this run was trained with your own model: pass the same model= again, or --model")
    model = model or (from_main(stored) if own_model else None)
    return load(model) if isinstance(model, str) else model


def _is_installed(path: Path) -> bool:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    path = path.resolve()
    inside = any(path.is_relative_to(Path(folder).resolve()) for folder in [*folders, str(Path(__file__).parents[1])])
    return inside or bool({"site-packages", "dist-packages"} & set(path.parts))


def is_built_in_name(name: str, kind: str) -> bool:
    """Tell whether a stored name stands for nothing but the code of asyncrl, gymnasium, ale-py or PettingZoo."""
    kind = kind.removeprefix("eval_")
    if re.fullmatch(BUILT_IN_CODE.get(kind, ""), name):
        return True
    if kind != "env":
        return ":" not in name or (kind == "players" and os.path.exists(name.partition("@")[0]))
    if ":" in name.removeprefix("ale_py:"):
        return False
    try:
        spec = find_spec(name)
    except ValueError:  # Some module of the user's may register it.
        return False
    if not spec:
        return bool(re.fullmatch(r"(atari|butterfly|classic|sisl)/[\w-]+", name))
    entry = spec.entry_point if isinstance(spec.entry_point, str) else getattr(spec.entry_point, "__module__", "")
    return str(entry).startswith(("gymnasium.", "ale_py.", "asyncrl."))


def names_in(value: Any) -> list[str]:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
    return [str(name) for name in items if name]


def refuse_unnamed(saved: Checkpoint, given: Settings, kinds: Collection[str], edits: Settings) -> None:
    """Stored code runs only if it is built in, or if this user's own run named it.

    Args:
        saved: The checkpoint that is being opened.
        given: What the user names now, which replaces the stored code of that kind.
        kinds: The settings whose code is about to run.
        edits: The values in which the run's settings.toml differs from the checkpoint.
    """
    stored = saved["settings"] | edits
    is_replaced = {kind: bool(given.get(kind)) for kind in kinds} | {"wrappers": given.get("wrappers") is not None}
    needed = {kind: stored[kind] for kind in kinds if not is_replaced[kind]}
    if "players" in kinds and isinstance(players := stored["players"], Mapping):
        needed["players"] = [name for team, name in players.items() if team not in (given.get("players") or {})]
    owner = saved.get("owner", "own")
    # An edit is known to be the user's only in the folder that their run wrote.
    has_new_arguments = any(key in (*ARGUMENTS, "mask") or key not in BUILT_IN_FIELDS for key in edits)
    is_own = owner == "own" or (owner == "moved" and not has_new_arguments)
    refused = [
        (kind, name)
        for kind, value in needed.items()
        for name in names_in(value)
        if not ((is_own and name in names_in(saved["settings"][kind])) or is_built_in_name(name, kind))
    ]
    if refused:
        names = ", ".join(f"{name} ({kind})" for kind, name in refused)
        kinds = list(dict.fromkeys(kind for kind, _ in refused))
        arguments = redacted(stored)["env_kwargs"] if "env" in kinds else None
        raise ValueError(
            f"this run names code that no run of yours is known to have named, so it was not imported: {names}. "
            f"If you trust it, name it again with {', '.join(FLAGS[kind] for kind in kinds)} (on a resume the env is "
            f"the first argument), or in Python with {', '.join(f'{kind}=' for kind in kinds)}."
            + (f" The env will then get the run's arguments: {arguments!r:.400}" if arguments else "")
        )
