"""An agent is an instance of an algorithm: building one, and moving what it has learnt to and from a checkpoint."""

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
from asyncrl.learning.context import Context
from asyncrl.learning.device import Placement
from asyncrl.learning.networks import Networks
from asyncrl.learning.rewards import Rewards
from asyncrl.learning.target import Target
from asyncrl.nets.native import use_kernel
from asyncrl.nets.policy import Policy
from asyncrl.runs.checkpoint import AgentState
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
    encoder = partial(_encoder, model, spaces[0]) if model else None
    with device.working():
        networks = Networks(pick(NetworkConfig, settings), spaces, settings.get("mask", ""), encoder)
        rewards = Rewards(pick(RewardConfig, settings), placement)
        configs = pick(OptimizerConfig, settings), pick(ReplayConfig, settings)
        context = Context(networks, rewards, *configs, placement, run.steps)
        agent = algorithm(pick(algorithm.Config, settings), context)
        if not isinstance(getattr(agent, "policy", None), Policy):
            raise ValueError(f"{algorithm.__name__} must set self.policy to what context.policy() returns")
        agent.to(device.place)
        for optimizer in context.optimizers:
            optimizer.flatten(device.place)
    use_kernel(agent, run.native and device.is_host)
    return agent


def _live_tensors(agent: Algorithm) -> AgentState:
    others = {name: x for name, x in agent.state_dict().items() if not name.startswith("policy.")}
    optimizers = enumerate(agent.context.optimizers)
    moments = {f"{index}/{name}": x for index, each in optimizers for name, x in each.state.items()}
    return {"policy": agent.policy.state_dict(), "optimizer": moments, "tallies": others}


def snapshot(agent: Algorithm) -> AgentState:
    state, device = _live_tensors(agent), agent.context.device
    with device.working():
        copies = iter(device.download([x for part in state.values() for x in part.values()]))
    return {key: {name: next(copies).clone() for name in part} for key, part in state.items()}


def restore(agent: Algorithm, saved: AgentState, *, weights_only: bool = False, keep: str = "") -> None:
    """With `weights_only`, it takes the policy and whatever else fits, and leaves the optimizers as they are.

    The tensors whose names contain `keep` are left too.
    """
    with agent.context.device.working():
        for key, part in _live_tensors(agent).items():
            if weights_only and key == "optimizer":
                continue
            if key == "policy" and (strays := saved[key].keys() - part.keys()):
                raise ValueError(f"the checkpoint's policy has {min(strays)}, unlike this one: has its code changed?")
            for name, tensor in part.items():
                found = saved[key].get(name)
                if found is not None and found.shape == tensor.shape:
                    if not (keep and keep in name):
                        tensor.copy_(found)
                elif key == "policy" or not weights_only:
                    had = "lacks it" if found is None else f"has {tuple(found.shape)}"
                    raise ValueError(
                        f"{name} is {tuple(tensor.shape)}, and the checkpoint {had}: has its code changed?"
                    )
        for module in agent.modules():
            if weights_only and isinstance(module, Target):
                module.update()
