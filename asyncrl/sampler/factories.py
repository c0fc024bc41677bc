"""Turns the name of an env into a factory: a function that builds it."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

import asyncrl.sampler.catch  # noqa: F401 (registers its id)
from asyncrl.core.checks import unknown, whole

Factory: TypeAlias = Callable[..., Any]  # returns a gymnasium Env or VectorEnv, or a PettingZoo env
EnvLike: TypeAlias = str | EnvSpec | Factory
MAX_ENVS = 1_000_000


def _search_last(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)  # at the end, where it hides no installed package


def _import(module: str, wanted: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        if importlib.machinery.PathFinder.find_spec(package, [os.getcwd()]) and not importlib.util.find_spec(package):
            _search_last(os.getcwd())
        return importlib.import_module(module)
    except (ImportError, ValueError) as error:
        raise ValueError(f"{wanted!r} needs a module that cannot be imported: {error}") from None


@cache
def _run_file(path: Path, modified: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"asyncrl_file_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _search_last(str(path.parent))  # for the file's own neighbours
    spec.loader.exec_module(module)
    return module


def load_object(name: str) -> Any:
    """Import and return the class or function that "FILE.py:name" or "module:name" stands for."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise ValueError(f"expected FILE.py:name or module:name, got {name!r}")
    if source.endswith(".py"):
        path = Path(source).resolve()
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        module = _run_file(path, path.stat().st_mtime_ns)
    else:
        module = _import(source, name)
    if not callable(getattr(module, attribute, None)):
        known = (key for key, value in vars(module).items() if key[0] != "_" and callable(value))
        raise ValueError(unknown(f"name in {Path(source).name}", attribute, known))
    return getattr(module, attribute)


def _registered(name: str) -> EnvSpec | None:
    """Look an id up in gymnasium's registry. An id without a version means the newest version."""
    versions = [spec for spec in gym.registry.values() if spec.id == f"{name}-v{spec.version}"]
    return gym.registry.get(name) or max(versions, key=lambda spec: spec.version or 0, default=None)


def _package_of(spec: EnvSpec) -> str:
    entry = spec.entry_point or spec.vector_entry_point
    module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
    return module.partition(".")[0]


def _game_registries() -> dict[str, dict[str, Any]]:
    """Return PettingZoo's specs by kind and id, or none if it is not installed. The preferred kind comes first."""
    pettingzoo = importlib.import_module("pettingzoo") if importlib.util.find_spec("pettingzoo") else None
    return {kind: getattr(pettingzoo, f"{kind}_registry", {}) for kind in ("parallel", "aec")}


def _registered_games(name: str) -> dict[str, Any]:
    """Return the spec of each kind that PettingZoo has for an id. An id without a version means the newest."""
    name = re.sub(r"_v(\d+)$", r"-v\1", name)  # PettingZoo takes both spellings.
    games = {}
    for kind, registry in _game_registries().items():
        if specs := [spec for spec in registry.values() if spec.id in (name, f"{name}-v{spec.version}")]:
            games[kind] = max(specs, key=lambda spec: spec.version or 0)
    return games


def _game_factory(env: EnvLike, kwargs: Mapping[str, Any]) -> Factory | None:
    """Return a factory if `env`, which gymnasium's registry lacks, is an id in PettingZoo's."""
    if not isinstance(env, str) or ".py:" in env:
        return None
    source, _, name = env.rpartition(":")
    if (source and callable(getattr(_import(source, env), name, None))) or not (games := _registered_games(name)):
        return None
    kwargs = dict(kwargs)
    kind = kwargs.pop("env_type", next(iter(games)))
    if kind not in games:
        raise ValueError(f"the env_type of {name} must be {' or '.join(map(repr, games))}; got {kind!r}")
    return partial(sys.modules["pettingzoo"].make, kind, games[kind], **kwargs)


def find_spec(env: EnvLike) -> EnvSpec | None:
    """Return gymnasium's spec for an id, or None for a factory or a PettingZoo id.

    Unlike an id, a spec still works in a fresh interpreter.
    """
    if not isinstance(env, str) or ".py:" in env:
        return env if isinstance(env, EnvSpec) else None
    source, _, name = env.rpartition(":")
    owner = "minigrid" if name.startswith(("MiniGrid-", "BabyAI-")) else "ale_py"  # Importing it registers its ids.
    module = _import(source or owner, env) if source or not _registered(name) else None
    spec = _registered(name)
    if source and callable(getattr(module, name, None)):
        return spec if spec and _package_of(spec) == source.partition(".")[0] else None
    if spec is None and not _registered_games(name):
        games = [game for registry in _game_registries().values() for game in registry]
        factories = [key for key, value in vars(module).items() if source and callable(value)]
        text = unknown("env", name, [*gym.registry, *games, *factories]).partition(" Choose from")[0]
        raise ValueError(text if source else f"{text} If a module registers it, write module:{name}.")
    return spec


def _require_arguments(factory: Factory, names: Sequence[str]) -> None:
    try:
        signature = inspect.signature(factory)
    except (TypeError, ValueError):  # compiled, with no signature to read
        return
    for name in names:
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            reason = ", which a batched env is built with" if name == "num_envs" else ""
            raise ValueError(f"the env's factory takes no argument {name!r}{reason}; it takes {signature}") from None


def _build(name: str, /, **kwargs: Any) -> Any:
    return load_object(name)(**kwargs)


def factory_for(env: EnvLike, kwargs: Mapping[str, Any] | None = None, *, batched: bool = False) -> Factory:
    """Return a factory, which takes `num_envs` if `batched`. Bad names and arguments fail before any worker starts."""
    kwargs = kwargs or {}
    if spec := find_spec(env):
        if not batched:
            return partial(gym.make, spec, **kwargs)
        if spec.vector_entry_point is None:
            raise ValueError(f"{spec.id} has no vector_entry_point, so it cannot be batched: leave `batched` out")
        return partial(gym.make_vec, spec, vectorization_mode="vector_entry_point", **kwargs)
    if game := _game_factory(env, kwargs):
        if batched:
            raise ValueError(f"{env} is a PettingZoo game, so it cannot be batched: leave `batched` out")
        return game
    factory = load_object(env) if isinstance(env, str) else env
    if not callable(factory):
        raise TypeError(f"env must be an id or a function that builds an env, such as `lambda: MyEnv()`; got {env!r}")
    _require_arguments(factory, [*kwargs, "num_envs"] if batched else [*kwargs])
    if not isinstance(env, str):
        return partial(factory, **kwargs)
    source, _, name = env.rpartition(":")
    return partial(_build, f"{Path(source).resolve()}:{name}" if source.endswith(".py") else env, **kwargs)


def factories_for(
    env: EnvLike | Sequence[EnvLike], count: int | None, kwargs: Mapping[str, Any] | None, batched: bool
) -> list[Factory]:
    if count is not None and whole("num_envs", count) > MAX_ENVS:
        raise ValueError(f"num_envs must be at most {MAX_ENVS:,}; got {count:,}")
    if isinstance(env, str) or not isinstance(env, Sequence):
        return [factory_for(env, kwargs, batched=batched)] * (count or 1)
    if batched:
        raise ValueError("batched=True takes one id or factory, and num_envs; got a list")
    if not env or count not in (None, len(env)):
        raise ValueError(f"got a list of {len(env)} envs, and num_envs={count}")
    return [factory_for(each, kwargs) for each in env]
