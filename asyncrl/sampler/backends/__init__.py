"""What is simulated. A backend puts one env object behind one or more slots; nothing else knows the kinds."""

import sys
from typing import Any

import gymnasium as gym

from asyncrl.core.checks import Mismatch
from asyncrl.sampler.backends.batched import Batched
from asyncrl.sampler.backends.games import ParallelGame, TurnBasedGame
from asyncrl.sampler.backends.single import Single
from asyncrl.sampler.backends.slots import Backend, Options

__all__ = ["Backend", "Options", "backend_for"]


def backend_for(env: Any, copies: int, options: Options) -> Backend:
    """The backend for what a factory returned. `copies` is the `num_envs` that a batched one was given."""
    if isinstance(env, gym.vector.VectorEnv):
        if not options.batched:
            raise Mismatch(
                f"its factory returned a vector env, {type(env).__name__}. Pass batched=True (--set batched=true), "
                "with a factory that takes num_envs."
            )
        return Batched(env, copies, options)
    if options.batched:
        raise Mismatch(f"with batched=True its factory must return a gymnasium VectorEnv, got {env!r:.80}")
    if isinstance(env, gym.Env):
        return getattr(env.unwrapped, "asyncrl_backend", Single)(env, options)
    if pettingzoo := sys.modules.get("pettingzoo"):
        if isinstance(env, pettingzoo.ParallelEnv):
            return ParallelGame(env, options)
        if isinstance(env, pettingzoo.AECEnv):
            return TurnBasedGame(env, options)
    raise Mismatch(f"its factory must return a gymnasium.Env or a PettingZoo env, got {env!r:.80}")
