"""An agent is an instance of an algorithm. This builds one for the place where it will run."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import nn

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.spaces import Space
from asyncrl.devices.device import Placement
from asyncrl.learning.context import Context
from asyncrl.learning.networks import Networks
from asyncrl.learning.rewards import Rewards
from asyncrl.nets.native import lay_out, use_kernel
from asyncrl.nets.policy import Policy
from asyncrl.sampler.backends.masks import NO_MASK
from asyncrl.sampler.layout import to_gymnasium
from asyncrl.settings.fields import Settings, pick
from asyncrl.settings.schema import NetworkConfig, OptimizerConfig, ReplayConfig, RewardConfig, RunConfig
from asyncrl.train.user_code import Model


@contextmanager
def host_state_restored() -> Iterator[None]:
    """A run lives in the user's process, so it gives back the random state, the thread count and the cores."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    threads = torch.get_num_threads()
    cores = os.sched_getaffinity(0)
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_num_threads(threads)
        os.sched_setaffinity(0, cores)


def _encoder(model: Model, space: Space) -> nn.Module:
    encoder = model(to_gymnasium(space))
    if not isinstance(encoder, nn.Module):
        raise TypeError(f"model(observation_space) must return a torch.nn.Module, got {encoder!r:.80}")
    return encoder


def build(
    algorithm: type[Algorithm],
    settings: Settings,
    spaces: tuple[Space, Space],
    model: Model | None,
    placement: Placement,
) -> Algorithm:
    """The constructor makes its modules on the CPU, and they are then moved to the placement's device."""
    run, device = pick(RunConfig, settings), placement.device
    mask = settings.get("mask", "")
    encoder = partial(_encoder, model) if model else None
    with device.working():
        networks = Networks(pick(NetworkConfig, settings), spaces, "" if mask == NO_MASK else mask, encoder)
        rewards = Rewards(pick(RewardConfig, settings), placement)
        configs = pick(OptimizerConfig, settings), pick(ReplayConfig, settings)
        context = Context(
            networks, rewards, *configs, placement, run.steps, (to_gymnasium(spaces[0]), to_gymnasium(spaces[1]))
        )
        agent = algorithm(pick(algorithm.Config, settings), context)
        if not isinstance(getattr(agent, "policy", None), Policy):
            raise ValueError(
                f"{algorithm.__name__} must set self.policy to what context.policy() returns. For a module of your "
                "own, that is context.policy(head, network=module)."
            )
        if agent.policy.state_size and not algorithm.recurrent:
            raise ValueError(f"a model with a memory needs an algorithm that takes lstm, unlike {algorithm.__name__}")
        lay_out(agent, for_kernel=True)  # On any device, since a checkpoint's flat moments are in this order.
        agent.to(device.place)
        for optimizer in context.optimizers:
            optimizer.flatten(device.place)
    use_kernel(agent, run.native and device.is_host)
    return agent


def sight_of(algorithm: type[Algorithm]) -> str:
    """An algorithm `sees` its "obs" alone, also their "slots", or also the game's "state"."""
    if (sight := getattr(algorithm, "sees", "obs")) not in ("obs", "slots", "state"):
        raise ValueError(f'{algorithm.__name__}.sees must be "obs", "slots" or "state"; got {sight!r:.80}')
    return sight
