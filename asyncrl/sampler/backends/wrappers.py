"""Looking beneath an env's wrappers."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym


def layers(env: Any) -> Iterator[Any]:
    """Yield an env's wrappers, outermost first, and then the env. A simulator inside that is not included."""
    kinds: list[type] = [gym.Wrapper, gym.vector.VectorEnv]
    if pettingzoo := sys.modules.get("pettingzoo"):
        kinds += [pettingzoo.AECEnv, pettingzoo.ParallelEnv]
    layer, innermost = env, env.unwrapped
    while isinstance(layer, tuple(kinds)) and layer is not innermost:
        yield layer
        layer = vars(layer).get("aec_env", vars(layer).get("env"))  # PettingZoo's conversions use either name.
    yield innermost


def copies_in(env: Any) -> list[gym.Env]:
    """Return the envs of a SyncVectorEnv, which may be wrapped, or none for any other env."""
    return env.unwrapped.envs if isinstance(env.unwrapped, gym.vector.SyncVectorEnv) else []


def _tapped(method: Callable[..., Any], see: Callable[[Any], object], /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    see(result)
    return result


def tap(layer: Any, see: Callable[[Any], object], *names: str) -> None:
    """Show `see` whatever the named methods of this one object return, before any wrapper changes it."""
    for name in names:
        setattr(layer, name, partial(_tapped, getattr(layer, name), see))
