"""Env backends. Each presents one kind of env as one or more slots, so that no other code knows the kinds."""

import sys

import gymnasium as gym

from asyncrl.core.checks import Mismatch
from asyncrl.sampler.backends.batched import VectorBackend
from asyncrl.sampler.backends.games import ParallelGame, TurnBasedGame
from asyncrl.sampler.backends.single import Single
from asyncrl.sampler.backends.slots import Backend, Options

__all__ = ["Backend", "Options", "backend_for"]


def backend_for(env: object, copies: int, first: int, options: Options) -> Backend:
    """Return the backend for what a factory built.

    `copies` is the `num_envs` that a batched factory was given, and `first` the number of the first of them.
    """
    if isinstance(env, gym.vector.VectorEnv):
        if not options.batched:
            raise Mismatch(
                f"its factory returned a vector env, {type(env).__name__}. Pass batched=True (--set batched=true), "
                "with a factory that takes num_envs."
            )
        return VectorBackend(env, copies, first, options)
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
