"""Finding the action mask that an env offers in its observation or by a method. One in its info shows only in play."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym

from asyncrl.sampler.backends.masks import NAMES
from asyncrl.sampler.backends.wrappers import copies_in, layers, tap
from asyncrl.sampler.layout import describe


def count_choices(action_space: gym.Space) -> int:
    return sum(sum(leaf.counts()) for leaf in describe(action_space).leaves if leaf.kind != "Box")


def mask_in(observation_space: gym.Space) -> tuple[str, int]:
    """Return the source and the size of the mask in an observation, or "" and 0."""
    sizes: dict[str, int] = {}
    for leaf in describe(observation_space).leaves:
        if depths := [depth for depth, key in enumerate(leaf.path, 1) if key in NAMES]:
            source = "obs:" + ".".join(map(str, leaf.path[: depths[0]]))
            sizes[source] = sizes.get(source, 0) + leaf.size
    return next(iter(sizes.items()), ("", 0))


def takes(function: Callable[..., Any], *args: object) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return False
    except ValueError:  # It is compiled, with no signature to read.
        pass
    return True


def _method_of(env: Any, agent: tuple[Hashable, ...]) -> str:
    if isinstance(env.unwrapped, gym.vector.AsyncVectorEnv) and all(env.unwrapped.call("has_wrapper_attr", NAMES[1])):
        return NAMES[1]
    for layer in [*layers(env), *(layer for copy in copies_in(env)[:1] for layer in layers(copy))]:
        for name in NAMES:
            found = inspect.getattr_static(layer, name, None)
            if isinstance(found, property):
                return name
            # Taxi has one that takes a state, and that only fills its info.
            if (
                found is not None
                and callable(method := getattr(layer, name))
                and (takes(method) or takes(method, *agent))
            ):
                return name
    return ""


def _mask_within(obs: Any) -> Any:
    if isinstance(obs, Mapping) and (names := [name for name in NAMES if name in obs]):
        return obs[names[0]]
    parts = obs.values() if isinstance(obs, Mapping) else obs if isinstance(obs, tuple) else ()
    return next((mask for mask in map(_mask_within, parts) if mask is not None), None)


class LastMask:
    """A method that gives the mask in the last observation of one layer of an env."""

    def __init__(self, layer: Any) -> None:
        tap(layer, self._keep, "reset", "step")

    def _keep(self, result: Any) -> None:
        self._obs = result[0]

    def __call__(self, *agent: Hashable) -> Any:
        return _mask_within(self._obs.get(*agent) if agent else self._obs)


def _observed_mask(game: Any, agent: Hashable) -> Any:
    return _mask_within(game.observe(agent))


def _uncover(env: Any, choices: int, agent: tuple[Hashable, ...]) -> None:
    """Offer by a method the mask that a wrapper has flattened, stacked or dropped from the observation."""
    sizes = []
    for layer in list(layers(env))[1:]:
        space = getattr(layer, "single_observation_space", None) or getattr(layer, "observation_space", None)
        space = space(*agent) if callable(space) else space
        if isinstance(space, gym.Space) and (size := mask_in(space)[1]):
            sizes.append((size != choices, layer))
    if sizes:
        layer = min(sizes, key=lambda pair: pair[0])[1]
        setattr(layer, NAMES[1], partial(_observed_mask, layer) if hasattr(layer, "agent_iter") else LastMask(layer))


def offered_mask(env: Any, observation_space: gym.Space, action_space: gym.Space, *agent: Hashable) -> str:
    """Return the source of an env's mask, or of a game's mask for the `agent`, or "" if it shows none."""
    choices = count_choices(action_space)
    source, size = mask_in(observation_space)
    if source and size == choices:
        return source
    if not _method_of(env, agent):
        for each in [env, *copies_in(env)]:
            _uncover(each, choices, agent)
    return f"method:{name}" if (name := _method_of(env, agent)) else source
