"""From what the user calls an env to a function that builds it."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

import asyncrl.sampler.catch  # noqa: F401 (registers its id)
from asyncrl.core.checks import unknown, whole
from asyncrl.sampler.host import Factory

EnvLike = str | EnvSpec | Callable[..., gym.Env]
MAX_ENVS = 1_000_000


def find_spec(env: EnvLike) -> EnvSpec | None:
    """The registry's entry for an id. Unlike the id, it still works in a fresh interpreter."""
    if not isinstance(env, str) or ".py:" in env:
        return env if isinstance(env, EnvSpec) else None
    module, _, name = env.rpartition(":")
    try:
        if module or name not in gym.registry:
            importlib.import_module(module or "ale_py")
    except ImportError as error:
        raise ValueError(f"the env {env!r} needs a module that cannot be imported: {error}") from None
    if name not in gym.registry:
        raise ValueError(unknown("env", name, gym.registry).partition(" Choose from")[0])
    return gym.registry[name]


@cache
def _module_at(path: Path, modified: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"asyncrl_env_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the file's own neighbours
    spec.loader.exec_module(module)
    return module


def _from_file(path: Path, name: str) -> Callable[..., gym.Env]:
    if not path.is_file():
        raise ValueError(f"there is no env file {path}")
    module = _module_at(path, path.stat().st_mtime_ns)
    if not callable(getattr(module, name, None)):
        raise ValueError(unknown(f"factory in {path.name}", name, (key for key in vars(module) if key[0] != "_")))
    return getattr(module, name)


def _build_from_file(path: Path, name: str, /, **kwargs: Any) -> gym.Env:
    return _from_file(path, name)(**kwargs)


def factory_for(env: EnvLike, kwargs: Mapping[str, Any] | None = None) -> Factory:
    kwargs = kwargs or {}
    if spec := find_spec(env):
        return partial(gym.make, spec, **kwargs)
    if isinstance(env, str):
        path, _, name = env.rpartition(":")
        _from_file(Path(path).resolve(), name)  # to fail before any process starts
        return partial(_build_from_file, Path(path).resolve(), name, **kwargs)
    if not callable(env):
        raise TypeError(f"env must be an id or a function that builds an env, such as `lambda: MyEnv()`; got {env!r}")
    return partial(env, **kwargs)


def factories_for(env: Any, count: int | None, kwargs: Mapping[str, Any] | None) -> list[Factory]:
    if count is not None and whole("num_envs", count) > MAX_ENVS:
        raise ValueError(f"num_envs must be at most {MAX_ENVS:,}; got {count:,}")
    if isinstance(env, str) or not isinstance(env, Sequence):
        return [factory_for(env, kwargs)] * (count or 1)
    if not env or count not in (None, len(env)):
        raise ValueError(f"got a list of {len(env)} envs, and num_envs={count}")
    return [factory_for(each, kwargs) for each in env]
