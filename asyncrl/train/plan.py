"""Before training: from the user's arguments to resolved settings and an agent, fresh or restored."""

import importlib.util
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from asyncrl.algos.inputs import Space, leaves
from asyncrl.core.child import seed_globals
from asyncrl.core.host import bind
from asyncrl.core.segment import require_memory
from asyncrl.sampler.factories import EnvLike
from asyncrl.train.agent import Agent, Model, build_policy, head_of
from asyncrl.train.checkpoint import Checkpoint
from asyncrl.train.config import is_plain
from asyncrl.train.device import cuda_place
from asyncrl.train.envs import is_game, probe, training_factory
from asyncrl.train.job import Job, Restarts
from asyncrl.train.presets import resolve
from asyncrl.train.settings import HOGWILD, VALUE_BASED, Settings
from asyncrl.train.spaces import outline
from asyncrl.train.team import Team

# What the shape and meaning of the weights depend on.
NETWORK = (
    "hidden",
    "activation",
    "convs",
    "image_features",
    "lstm",
    "normalize_obs",
    "mask",
    "dueling",
    "frame_size",
    "frame_stack",
)


def refuse_conflicts(s: Settings, team: Team) -> None:
    if s.algo in HOGWILD and s.device.startswith("cuda"):
        raise ValueError(f"{s.algo} runs in Hogwild mode, on CPUs only; for a GPU use ppo, impala or dqn")
    if s.algo in HOGWILD and team.size > 1:
        raise ValueError(f"{s.algo} shares memory and so runs as one rank; for several use ppo, impala or dqn")
    if s.algo in VALUE_BASED and s.lstm:
        raise ValueError(f"lstm needs a3c, ppo or impala; got {s.algo}")
    if s.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise ValueError("tensorboard=true needs the tensorboard package: pip install tensorboard")
    if both := set(s.info_last) & set(s.info_sum):
        raise ValueError(f"{sorted(both)} cannot be in both info_last and info_sum")
    for name in (s.device, s.target_device):
        if name.startswith("cuda") and not torch.backends.cuda.is_built():  # any other question would start CUDA
            cuda_place(name)


def require_same_spaces(spaces: tuple[Space, Space], saved: Checkpoint) -> None:
    for name, ours, theirs in zip(("observations", "actions"), spaces, saved["spaces"], strict=True):
        if outline(ours) != outline(theirs):
            raise ValueError(f"the env's {name} are {outline(ours)}, and the checkpoint's were {outline(theirs)}")


def require_model(saved: Checkpoint, model: Model | None) -> None:
    if saved["own_model"] != (model is not None):
        raise ValueError(
            "this run was trained with your own model: pass the same model= from Python"
            if saved["own_model"]
            else "this run was trained with the built-in network: leave model= out"
        )


def inherit(given: dict[str, Any], saved: Checkpoint, names: tuple[str, ...]) -> dict[str, Any]:
    before = Settings(**saved["settings"])
    for name in names:
        if given.get(name, getattr(before, name)) != getattr(before, name):
            raise ValueError(f"{name} is {getattr(before, name)!r} in the checkpoint, and cannot be {given[name]!r}")
    return {**given, **{name: getattr(before, name) for name in names}}


def plan(
    env: EnvLike | None,
    given: dict[str, Any],
    model: Model | None,
    resumed: Checkpoint | None,
    initial: Checkpoint | None,
    team: Team,
    restarts: Restarts,
) -> tuple[Job, tuple[Space, Space]]:
    if resumed:
        kwargs = {**resumed["settings"]["env_kwargs"], **given.get("env_kwargs", {})}
        given = {
            **resumed["settings"],
            **inherit(given, resumed, (*NETWORK, "algo", "optimizer")),
            "env_kwargs": kwargs,
        }
    elif initial:
        given = inherit(given, initial, NETWORK)
    env = env or given.get("env")
    if not env:
        why = ": this run's env was made in Python, so pass it again" if resumed else ", such as CartPole-v1"
        raise ValueError(f"an env is needed{why}")
    given["env"] = stored_name(env) if is_plain(given.get("env_kwargs", {})) else ""
    draft = Settings(**given)
    refuse_conflicts(draft, team)
    if draft.pin and team.local_size > 1:
        bind(team.local_rank, team.local_size)
    restarts.allowed = restarts.count + draft.max_restarts
    game = is_game(env, draft.env_kwargs)
    spaces = None if game else probe(env, draft, restarts.forgive)
    s = resolve(given, spaces, team.cores, model is not None)
    spaces = spaces or probe(env, s, restarts.forgive)
    if s.algo in VALUE_BASED and spaces[1]["kind"] != "Discrete":
        raise ValueError(f"{s.algo} needs Discrete actions, and this env's are {spaces[1]['kind']}; use ppo or a3c")
    step_bytes = 64 + sum(math.prod(leaf["shape"]) * np.dtype(leaf["dtype"]).itemsize for _, leaf in leaves(spaces[0]))
    require_memory("a rollout", s.rollout * s.num_envs * step_bytes, "Lower rollout or num_envs")
    if saved := resumed or initial:
        require_same_spaces(spaces, saved)
        require_model(saved, model)
        if head_of(Settings(**saved["settings"])) != head_of(s):
            raise ValueError(f"{s.algo} cannot start from the weights of {saved['settings']['algo']}")
    seed_globals(s.seed, team.rank)
    agent = Agent(build_policy(spaces, s, model), s)
    if saved:
        agent.restore(saved["agent"], weights_only=not resumed)
    return Job(training_factory(env, s), s, agent, s.frame_stack if game else 1), spaces


def stored_name(env: EnvLike) -> str:
    """A name that finds the env again from any directory, or "" if it has none."""
    if not isinstance(env, str):
        return ""
    path, _, name = env.rpartition(":")
    return f"{os.path.abspath(path)}:{name}" if path.endswith(".py") else env


def stored_settings(s: Settings) -> Mapping[str, Any]:
    return asdict(replace(s, env_kwargs=dict(s.env_kwargs) if is_plain(s.env_kwargs) else {}))
