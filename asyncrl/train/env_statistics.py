"""The statistics of an env's NormalizeObservation and NormalizeReward wrappers.

They are buffers of the policy, so whatever saves, shares or copies its weights takes them along. The policy does not
apply them: other wrappers may stand between those and the observations that it is given.
"""

import warnings
from collections.abc import Collection, Mapping
from functools import reduce
from typing import TypeVar

import gymnasium as gym
import torch
from torch import Tensor, nn

from asyncrl.algos.algorithm import Algorithm
from asyncrl.devices.peers import Peers
from asyncrl.nets.normalizers import SETTLED
from asyncrl.nets.policy import Policy
from asyncrl.sampler.backends.normalizers import OBS, Normalizers, Statistics, combined, normalizers_in, size_of
from asyncrl.sampler.pool import Pool

Env = TypeVar("Env", bound=gym.Env | gym.vector.VectorEnv)
PREFIX = "env_"


def names_in(state: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the statistics in a policy's state."""
    return [key.removeprefix(PREFIX) for key in state if key.startswith(PREFIX)]


def add_buffers(root: nn.Module, names: Collection[str]) -> None:
    """Give a policy, or an agent's policy and its targets, one empty buffer for each statistic that they lack."""
    policies = [each for each in root.modules() if isinstance(each, Policy)]
    for name in names:
        moments = policies[0].reward_normalizer.scale.new_zeros(1 + 2 * size_of(name), dtype=torch.float64)
        for policy in policies:
            if not hasattr(policy, PREFIX + name):
                policy.register_buffer(PREFIX + name, moments)


def settle(policy: Policy) -> None:
    """Let a starting policy's statistics move as slowly as its own normalisers do."""
    for name in statistics_of(policy):
        policy.get_buffer(PREFIX + name)[:1].clamp_(min=SETTLED)


def compare(saved: Collection[str], now: Collection[str]) -> None:
    """Check the statistics that a policy was trained with against those that an env's wrappers keep."""
    before, present = ({name for name in names if name.startswith(OBS)} for names in (saved, now))
    if before - present:
        raise ValueError("the policy was trained behind a NormalizeObservation wrapper, which this env lacks")
    if present - before:
        text = "the checkpoint has no statistics for the env's NormalizeObservation wrapper, which starts afresh"
        warnings.warn(text, stacklevel=3)


def statistics_of(policy: Policy) -> Statistics:
    """Return copies of the statistics that have seen anything."""
    buffers = dict(policy.named_buffers(recurse=False))
    moments = {name: buffers[PREFIX + name].to("cpu", torch.float64, copy=True).numpy() for name in names_in(buffers)}
    return {name: x for name, x in moments.items() if x[0]}


def hand_out(policy: Policy, pool: Pool, *, freeze: bool) -> None:
    if pool.traits.normalizers:
        pool.put_statistics(statistics_of(policy), freeze)


def share(agent: Algorithm, pool: Pool, peers: Peers) -> None:
    """Add what the envs of every peer have seen to the policy's statistics, and give those to the envs."""
    device = agent.context.device
    with device.working():
        own = pool.swap_statistics(statistics_of(agent.policy)) if pool.is_paced else pool.new_statistics()
        news = [each for part in peers.gather(own) for each in part]
        for name in pool.traits.normalizers:
            buffer = agent.policy.get_buffer(PREFIX + name)
            moments = reduce(combined, (each[name] for each in news), device.download([buffer])[0].numpy().copy())
            (merged,) = device.upload([moments])
            buffer[1:] = merged[1:]
            buffer[:1] = merged[:1]  # The count comes last, so that a race of Hogwild's workers only loses a rollout.
        if not pool.is_paced:
            hand_out(agent.policy, pool, freeze=False)


def restore_wrappers(env: Env, policy: Policy) -> Env:
    """Give an env's NormalizeObservation and NormalizeReward wrappers the statistics of training, and freeze them.

    A policy takes observations as the outermost wrapper gives them. So call this on an env that has such a wrapper
    before you step it yourself. It returns the env.

    Args:
        env: A gymnasium env or vector env, wrapped as it was in training.
        policy: A policy from `load`, a `Result` or a callback's `Run`.
    """
    if not (isinstance(env, gym.Env | gym.vector.VectorEnv) and isinstance(policy, Policy)):
        raise TypeError(f"restore_wrappers takes a gymnasium env and then a Policy, got {env!r:.80} and {policy!r:.80}")
    statistics, normalizers = statistics_of(policy), Normalizers()
    compare(statistics, normalizers.adopt(normalizers_in(env)))
    normalizers.put(statistics, freeze=True)
    return env
