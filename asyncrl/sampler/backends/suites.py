"""What ale-py's and EnvPool's vector envs do differently from gymnasium's: their seeds, scores and lives."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncrl.core.checks import Mismatch
from asyncrl.sampler.backends.slots import Seed
from asyncrl.sampler.backends.wrappers import layers


class Emulators:
    """Stands in for ale-py's native interface, which tells neither the rewards that it clips nor a life from a game."""

    def __init__(
        self, build: Callable[..., Any], *, reward_clipping: bool, life_loss_info: bool, **kwargs: Any
    ) -> None:
        self._native = build(reward_clipping=False, life_loss_info=False, **kwargs)
        self._clips = reward_clipping
        self._ends_at_lives = life_loss_info
        self._lives = np.zeros(kwargs["num_envs"], np.int64)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def reset(self, *args: Any) -> Any:
        obs, info = self._native.reset(*args)
        self._lives[info["env_id"]] = info["lives"]
        return obs, info

    def recv(self) -> Any:
        obs, rewards, terminated, truncated, info = self._native.recv()
        life_lost = (
            self._ends_at_lives & (info["lives"] > 0) & (info["lives"] < self._lives) & ~(terminated | truncated)
        )
        self._lives[:] = np.where(terminated | truncated, 0, info["lives"])  # A new game may begin with fewer.
        self.hidden = rewards, life_lost
        return obs, rewards.clip(-1, 1) if self._clips else rewards, terminated, truncated, info


def with_true_scores(factory: Callable[..., Any], **kwargs: Any) -> Any:
    """Build a batched env. An AtariVectorEnv keeps none of its arguments, so they are caught on their way through."""
    import ale_py

    native = ale_py.ALEVectorInterface
    vars(ale_py)["ALEVectorInterface"] = partial(Emulators, native)
    try:
        return factory(**kwargs)
    finally:
        vars(ale_py)["ALEVectorInterface"] = native


def is_ale(env: Any) -> bool:
    module = sys.modules.get("ale_py.vector_env")
    return module is not None and isinstance(env, module.AtariVectorEnv)


def _is_envpool(env: Any) -> bool:
    module = sys.modules.get("envpool.python.envpool")
    return module is not None and isinstance(env, module.EnvPoolMixin)


def is_atari_batch(env: Any) -> bool:
    return is_ale(env) or (_is_envpool(env) and "episodic_life" in env.config)


def scores_and_lives(env: Any, terminated: np.ndarray, info: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return an Atari batch's last rewards, unclipped, and where a lost life ends an episode but not its game."""
    if not is_ale(env):
        return info["reward"], terminated & (info["terminated"] == 0)
    if not isinstance(env.ale, Emulators):
        raise Mismatch(
            "its AtariVectorEnv may clip its scores, since it was built before the run. Build it in the factory."
        )
    return env.ale.hidden


def seeded(env: Any, seed: Seed, chosen: np.ndarray) -> tuple[Any, Any]:
    """Return the env to reset, and the seed to reset it with, so that each `chosen` copy gets its own seed."""
    inner = env.unwrapped
    if seed is None or not (is_ale(inner) or _is_envpool(inner)):
        return env, seed
    seeds = list(range(seed, seed + len(chosen))) if isinstance(seed, int) else seed
    if is_ale(inner):  # It takes an array, with a seed for each copy that it resets and -1 for none.
        return env, np.array([-1 if each is None else each for each in seeds])[chosen]
    if None in seeds or not chosen.all():
        raise Mismatch("EnvPool can only seed all of a worker's copies together")
    return _rebuilt(env, seeds), None


def apart(env: Any, first: int) -> Any:
    """Give a worker's EnvPool the seeds that its copies, which are numbered from `first`, would have in one pool."""
    if not (first and _is_envpool(inner := env.unwrapped)):
        return env
    seeds = inner.config["env_seed"] or range(inner.config["seed"], inner.config["seed"] + inner.num_envs)
    return _rebuilt(env, [seed + first for seed in seeds])


def _rebuilt(env: Any, seeds: list[Any]) -> Any:
    """EnvPool takes seeds only as it is built, so a new pool takes the old one's place beneath any wrappers."""
    *wrappers, old = layers(env)
    config = old.spec.config._replace(env_seed=[seed % 2**31 for seed in seeds])
    new = type(old)(type(old.spec)(config))
    vars(new).update({name: value for name, value in vars(old).items() if name.startswith("_render")})
    if not wrappers:
        return new
    wrappers[-1].env = new
    return env
