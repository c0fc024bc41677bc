"""The names of the user's own code: storing them, and deciding whether to trust those that a checkpoint gives."""

import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeAlias

import cloudpickle
from torch import nn

from asyncrl.algos import BUILT_IN
from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.checks import unknown
from asyncrl.sampler.factories import find_spec, is_game_id, load_object
from asyncrl.settings.fields import Settings
from asyncrl.settings.resolve import cleaned, fields_for
from asyncrl.settings.schema import SHARED, RunConfig

Kind: TypeAlias = Literal["env", "wrapper", "algo", "model", "player"]
Model: TypeAlias = Callable[[Any], nn.Module]
BUILT_IN_FIELDS = {name: field for each in BUILT_IN.values() for name, field in fields_for(each).items()}
ENV_PACKAGES = ("gymnasium", "pettingzoo")
PACKAGES = {"env": ENV_PACKAGES, "wrapper": ENV_PACKAGES, "algo": ("asyncrl",), "model": ("torch",)}
HINTS = {"env": r"gym|pettingzoo|Env\b", "wrapper": r"gym|pettingzoo|Wrapper\b", "algo": "asyncrl", "model": "torch"}
PACKAGES["player"] = (*ENV_PACKAGES, "asyncrl")
HINTS["player"] = "gym|pettingzoo|asyncrl"
PETTINGZOO_FACTORIES = ("env", "parallel_env", "raw_env")


def name_of(thing: object) -> str:
    """Returns a name that finds a class or a function again from any folder, or "" if it has none."""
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
        found = load(trusted(algo, "algo") if stored else algo)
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
    """Refuses a checkpoint's settings that this release cannot obey. The user's algorithm may have dropped a key."""
    own = fields_for(algorithm) if algorithm_name(algorithm) == settings["algo"] else SHARED
    try:
        if settings["algo"] in BUILT_IN:
            cleaned(settings, BUILT_IN_FIELDS)
        else:
            cleaned({key: value for key, value in settings.items() if key in own}, own)
    except ValueError as error:
        raise ValueError(f"this checkpoint may be from a newer release, since it has a bad setting: {error}") from None


def find_model(model: Model | str | None, stored: str, own_model: bool | None) -> Model | None:
    """`stored` and `own_model` are what a checkpoint says of it, if there is one."""
    if own_model is not None and model and not own_model:
        raise ValueError("this run was trained with the built-in network: leave model= out")
    if own_model and not (model or stored):
        raise ValueError("this run was trained with your own model: pass the same model= again, or --model")
    model = model or (trusted(stored, "model") if own_model else None)
    return load(model) if isinstance(model, str) else model


def _is_installed(path: Path) -> bool:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    path = path.resolve()
    inside = any(path.is_relative_to(Path(folder).resolve()) for folder in [*folders, str(Path(__file__).parents[1])])
    return inside or bool({"site-packages", "dist-packages"} & set(path.parts))


def _is_local(path: Path) -> bool:
    return path.resolve().is_relative_to(Path.cwd().resolve()) and not _is_installed(path)


def _comes_from(thing: object, packages: tuple[str, ...]) -> bool:
    if isinstance(thing, ModuleType):
        return thing.__name__.partition(".")[0] in packages
    return any(
        str(getattr(each, "__module__", "")).partition(".")[0] in packages
        for each in getattr(thing, "__mro__", [thing])
    )


def _looks_like(thing: Any, name: str, kind: Kind, depth: int = 0) -> bool:
    packages = PACKAGES[kind]
    if isinstance(thing, partial):
        return _comes_from(thing.func, packages) or _looks_like(thing.func, name, kind, depth)
    if callable(thing) and not inspect.isclass(thing):  # a bound method, a decorated function, or a callable object
        thing = inspect.unwrap(getattr(thing, "__func__", thing))
        thing = thing if inspect.isfunction(thing) else type(thing).__call__
    if not (inspect.isfunction(thing) or inspect.isclass(thing)):
        return False
    module = sys.modules.get(thing.__module__)
    path = Path(getattr(module, "__file__", None) or sysconfig.get_path("stdlib"))
    if _is_local(path) or inspect.isclass(thing):
        return _is_local(path) or _comes_from(thing, packages)
    if _is_installed(path):
        return kind == "env" and name in PETTINGZOO_FACTORIES
    used = [(word, thing.__globals__.get(word)) for word in thing.__code__.co_names]
    return any(
        word.partition(".")[0] in packages
        or _comes_from(value, packages)
        or (depth < 2 and _looks_like(value, "", kind, depth + 1))
        for word, value in used
    )


def trusted(name: str, kind: Kind) -> str:
    """Returns a name that a checkpoint gave if it can be seen to be a `kind`, by the rule in docs/runs.md."""
    where, _, attribute = name.rpartition(":")
    if not where:  # an id that is registered already
        return name
    if where.endswith(".py"):
        path = Path(where)
        if not path.is_file():
            raise ValueError(
                f"this run's {kind} was in {path}, which is not there: name it again with --{kind} or {kind}="
            )
        safe = _is_local(path) or (not _is_installed(path) and re.search(HINTS[kind], path.read_text(errors="replace")))
    else:
        safe = where.partition(".")[0] not in sys.stdlib_module_names and "__main__" not in where
    if safe:
        print(f"asyncrl: importing {name}, this run's {kind}", file=sys.stderr)
        is_id = kind == "env" and (name == "pettingzoo:make" or find_spec(name) or is_game_id(name))
        if is_id or _looks_like(load_object(name), attribute, kind):
            return name
    raise ValueError(
        f"this checkpoint says that its {kind} is {name}, but nothing there shows it to be one. Calling it could run "
        f"any code, so it was not called. If you trust it, name it again with --{kind} or {kind}=."
    )
