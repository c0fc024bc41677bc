"""An agent is an instance of an algorithm. This builds one for the place where it will run."""

import os
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.spaces import Space
from asyncrl.devices.device import Placement
from asyncrl.learning.context import Context
from asyncrl.learning.networks import Networks
from asyncrl.learning.rewards import Rewards
from asyncrl.nets.encoders import Obs
from asyncrl.nets.native import lay_out, use_kernel
from asyncrl.nets.policy import Policy, State
from asyncrl.sampler.layout import to_gymnasium
from asyncrl.settings.fields import Settings, pick
from asyncrl.settings.schema import NetworkConfig, OptimizerConfig, ReplayConfig, RewardConfig, RunConfig
from asyncrl.train.state import stateful_objects
from asyncrl.train.user_code import Model

Act = Callable[..., tuple[Tensor, State, dict[str, Tensor]]]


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
        context = Context(
            networks, rewards, *configs, placement, run.steps, (to_gymnasium(spaces[0]), to_gymnasium(spaces[1]))
        )
        agent = algorithm(pick(algorithm.Config, settings), context)
        if not isinstance(getattr(agent, "policy", None), Policy):
            raise ValueError(
                f"{algorithm.__name__} must set self.policy to what context.policy() returns. For a module of your "
                "own, that is context.policy(head, network=module)."
            )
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


def watched_act(agent: Algorithm) -> Act:
    """Returns the agent's `act`. The user's own is watched now and then, in case it leaves the policy out."""
    if agent.act.__module__.startswith("asyncrl."):
        return agent.act
    inside = set(agent.policy.modules())
    others = [each for each in set(agent.modules()) - inside if any(x.requires_grad for x in each.parameters())]
    learnt = {param for optimizer in agent.context.optimizers for param in optimizer.parameters()}
    has_own_optimizer = any(each.is_optimizer for each in stateful_objects(agent).values())
    only_others_learn = bool(learnt) and not has_own_optimizer and learnt.isdisjoint(agent.policy.parameters())
    calls = 0
    warned = False

    @wraps(agent.act)
    def act(obs: Obs, state: State, *slots: object) -> tuple[Tensor, State, dict[str, Tensor]]:
        nonlocal calls, warned
        calls += 1
        if warned or calls.bit_count() > 1:  # Only calls 1, 2, 4 and so on are watched, which outlasts any warm-up.
            return agent.act(obs, state, *slots)
        called: set[nn.Module] = set()
        with ExitStack() as hooks:
            for module in [agent.policy.actor, *others]:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(lambda module, args: called.add(module)))
            result = agent.act(obs, state, *slots)
        if agent.policy.actor not in called and (called or only_others_learn):
            warned = True
            warnings.warn(
                f"{type(agent).__name__}.act does not go through self.policy, which is what eval, load and an export "
                "get, so their scores will not be those of training",
                stacklevel=2,
            )
        return result

    return act
