"""Before training: from the user's arguments to resolved settings and an algorithm, fresh or restored."""

import importlib.util
import sys
import warnings
from collections import ChainMap
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from asyncrl.algos.algorithm import Algorithm
from asyncrl.algos.context import Context
from asyncrl.core.child import seed_globals
from asyncrl.core.fields import pick
from asyncrl.core.host import bind
from asyncrl.core.segment import require_memory
from asyncrl.core.spaces import Space
from asyncrl.nets.encoders import guess_channels
from asyncrl.nets.policy import Policy
from asyncrl.runs.checkpoint import Checkpoint
from asyncrl.runs.plain import space_from_plain
from asyncrl.sampler.layout import to_gymnasium
from asyncrl.train import backends, envs, state, user_code
from asyncrl.train import settings as keys
from asyncrl.train.distributed import Distributed
from asyncrl.train.job import Job, Restarts
from asyncrl.train.settings import RunConfig, Settings
from asyncrl.train.user_code import Model

# What the shape and meaning of the weights depend on.
NETWORK = (
    "hidden activation layer_norm convs image_features channels lstm normalize_obs scale_one_hot pixel_floor mask "
    "dueling frame_size frame_stack"
)


class Request(NamedTuple):
    """What the user passed. `settings` is not checked yet, and its "algo" may be a class."""

    tasks: envs.Tasks
    settings: ChainMap[str, Any]
    model: Model | str | None


class Plan(NamedTuple):
    job: Job
    settings: Settings  # every key that applies
    probe: envs.Probe
    own_model: bool


def _encoder(model: Model, space: Space) -> nn.Module:
    encoder = model(to_gymnasium(space))
    if not isinstance(encoder, nn.Module):
        raise TypeError(f"model(observation_space) must return a torch.nn.Module, got {encoder!r:.80}")
    return encoder


def build(
    kind: type[Algorithm],
    settings: Settings,
    spaces: tuple[Space, Space],
    model: Model | None,
    steps: int = 0,
    stack: int = 1,
) -> Algorithm:
    context = Context(spaces, settings, partial(_encoder, model, spaces[0]) if model else None, stack)
    context.steps = steps
    algorithm = kind(pick(kind.Config, settings), context)
    if not isinstance(getattr(algorithm, "policy", None), Policy):
        raise ValueError(f"{kind.__name__} must set self.policy to what context.policy() returns")
    return algorithm


def spaces_in(saved: Checkpoint) -> tuple[Space, Space]:
    return space_from_plain(saved["spaces"][0]), space_from_plain(saved["spaces"][1])


def _with_defaults(saved: Mapping[str, Any], kind: type[Algorithm]) -> Settings:
    """A key that is newer than the run takes the value that leaves the run as it was, and not a preset's."""
    return {name: saved.get(name, field.default) for name, field in keys.fields_for(kind).items()}


def _inherit(given: Settings, saved: Mapping[str, Any], names: list[str]) -> Settings:
    kept = {name: saved[name] for name in names if name in saved}
    for name, before in kept.items():
        if given.get(name, before) != before and not (name == "channels" and given[name] == "auto"):
            raise ValueError(f"{name} is {before!r} in the checkpoint, and cannot be {given[name]!r}")
    return given | kept


def _algorithm(asked: Any, stored: str | None) -> type[Algorithm]:
    if asked is None:
        return user_code.find_algorithm(stored or "ppo", stored=True)
    kind = user_code.find_algorithm(asked)
    name = user_code.algorithm_name(kind)
    if stored and stored.rpartition(":")[2].rpartition(".")[2] != name.rpartition(":")[2].rpartition(".")[2]:
        raise ValueError(f"algo is {stored!r} in the checkpoint, and cannot be {name!r}")
    return kind


def _refuse_conflicts(kind: type[Algorithm], given: Settings, distributed: Distributed) -> None:
    name, device = given["algo"], given.get("device", "auto")
    if kind.hogwild and device.startswith("cuda"):
        raise ValueError(f"{name} runs in Hogwild mode, on CPUs only; for a GPU use a trainer, such as ppo")
    if kind.hogwild and distributed.size > 1:
        raise ValueError(f"{name} shares memory and so runs as one rank; for several use a trainer, such as ppo")
    if given.get("lstm") and not kind.recurrent:
        raise ValueError(f"lstm needs an algorithm that learns from whole rollouts, such as ppo or pqn; got {name}")
    if given.get("tensorboard") and not importlib.util.find_spec("tensorboard"):
        raise ValueError("tensorboard=true needs the tensorboard package: pip install tensorboard")
    if device.startswith("cuda") and not torch.backends.cuda.is_built():  # any other question would start CUDA
        backends.cuda_place(device)


def _gather(
    request: Request, resumed: Checkpoint | None, edits: Settings, initial: Checkpoint | None
) -> tuple[type[Algorithm], envs.Tasks, Model | None, Settings]:
    """The algorithm, the envs, the model, and every setting that is not left to the preset."""
    asked = dict(request.settings)
    before = {**resumed["settings"], **edits} if resumed else {}
    algo = asked.pop("algo", None)
    kind = _algorithm(algo, before.get("algo"))
    given = keys.cleaned(asked, kind)
    tasks = request.tasks or envs.as_tasks(given.get("env"))
    model = request.model or given.get("model")
    saved = resumed or initial
    stored_model = (before if resumed else saved["settings"]).get("model", "") if saved else ""
    found = user_code.find_model(model, stored_model, saved["own_model"] if saved else None)
    if resumed:
        if "algo" in edits and ":" not in resumed["settings"]["algo"]:
            _inherit(edits, resumed["settings"], ["algo"])
        changes = keys.cleaned(edits, kind)
        tasks, remembered = envs.remembered(before | changes, tasks, given)
        given = _inherit(changes | given, resumed["settings"], [*NETWORK.split(), "optimizer"])
        if given.get("gamma", resumed["settings"]["gamma"]) != resumed["settings"]["gamma"]:
            given.setdefault("horizon", 0.0)
        given = _with_defaults(resumed["settings"], kind) | given | remembered
    elif initial:
        given = _inherit(given, _with_defaults(initial["settings"], kind) | initial["settings"], NETWORK.split())
    if not tasks:
        raise ValueError("an env is needed, such as CartPole-v1")
    names = tuple(user_code.name_of(task) if isinstance(task, str) else "" for task in tasks)
    given["env"] = "" if "" in names else names[0] if len(names) == 1 else names
    given["algo"] = user_code.algorithm_name(kind)
    given["model"] = user_code.name_of(model) if model else stored_model
    given["wrappers"] = tuple(map(user_code.name_of, given.get("wrappers", ())))
    return kind, tasks, found, given


def _game_preset(kind: type[Algorithm], device: str) -> tuple[str, str]:
    if not kind.hogwild and (device.startswith("cuda") or (device == "auto" and backends.gpu_in_sight())):
        return "atari-large", "an Atari game, and a GPU"
    return "atari", "an Atari game, on CPUs"


def plan(
    request: Request,
    resumed: Checkpoint | None,
    edits: Settings,
    initial: Checkpoint | None,
    distributed: Distributed,
    restarts: Restarts,
) -> Plan:
    """`edits` are the changes that the user has made to a resumed run's settings.toml."""
    kind, tasks, model, given = _gather(request, resumed, edits, initial)
    _refuse_conflicts(kind, given, distributed)
    draft = pick(RunConfig, given)
    if draft.pin and distributed.local_size > 1:
        bind(distributed.local_rank, distributed.local_size)
    restarts.allowed = restarts.count + draft.max_restarts

    # An Atari game's spaces follow from its preset; any other env's decide it.
    game = envs.is_game(tasks, given)
    probe = None if game else envs.envs_for(tasks, given).probe(draft, restarts.on_worker_error)
    preset, why = str(draft.preset), "the run's own" if resumed else "as asked"
    if preset == "auto" and probe:
        preset, why = keys.choose_preset(probe.spaces, given.get("channels", "auto"))
    elif preset == "auto":
        preset, why = _game_preset(kind, given.get("device", "auto"))
    settings = keys.resolve(given, kind, preset, probe and probe.spaces[0], model is not None, distributed.cores)
    if "num_envs" not in given:
        settings["num_envs"] = -(-settings["num_envs"] // len(tasks)) * len(tasks)
    run = pick(RunConfig, settings)
    if run.num_envs * (max(run.workers, 1) if kind.hogwild else distributed.size) < len(tasks):
        raise ValueError(f"num_envs is {run.num_envs}, too few for {len(tasks)} tasks")
    own_envs = envs.envs_for(tasks, settings)
    probe = probe or own_envs.probe(run, restarts.on_worker_error)
    settings["mask"] = probe.mask
    step_bytes = 64 + 2 * sum(leaf.size * leaf.dtype.itemsize for leaf in probe.spaces[0].leaves)
    require_memory("a rollout", run.rollout * run.num_envs * step_bytes, "Lower rollout or num_envs")

    seed_globals(run.seed, distributed.rank)
    steps = resumed["monitor"]["steps"] if resumed else 0
    stack = settings["frame_stack"] if game and not settings["wrappers"] else 1
    algorithm = build(kind, settings, probe.spaces, model, steps, stack)
    if saved := resumed or initial:
        _restore(algorithm, saved, probe.spaces, weights_only=not resumed)

    idle = keys.idle_keys(settings, algorithm, game)
    if distributed.rank == 0:
        print(f"asyncrl: {run.algo.rpartition(':')[2]} with the {preset} preset ({why})", file=sys.stderr)
        for layer in (*request.settings.maps, edits):
            keys.warn_of_idle(() if keys.lists_everything(layer) else layer, idle)
        _warn_of_guesses(probe, settings, model is not None)
    applied = {name: value for name, value in settings.items() if name not in idle}
    return Plan(Job(run, own_envs, algorithm, steps), applied, probe, model is not None)


def _restore(algorithm: Algorithm, saved: Checkpoint, spaces: tuple[Space, Space], weights_only: bool) -> None:
    if difference := envs.difference(spaces, spaces_in(saved), exact=False):
        raise ValueError(difference)
    if saved["head"] != algorithm.policy.head:
        raise ValueError(f"this algorithm cannot start from the weights of {saved['settings']['algo']}")
    # Training may move to an env with other bounds, and its actions are then scaled to those.
    other_bounds = envs.difference(spaces, (spaces[0], spaces_in(saved)[1]), exact=True)
    state.restore(algorithm, saved["agent"], weights_only=weights_only, keep="decoder." if other_bounds else "")


def _warn_of_guesses(probe: envs.Probe, settings: Settings, own_model: bool) -> None:
    if probe.left_out:
        parts = ", ".join(f"obs{label}" for label in probe.left_out)
        warnings.warn(f"the network does not see {parts}, which has no fixed size", stacklevel=2)
    for leaf in probe.spaces[0].leaves if settings["channels"] == "auto" and not own_model else ():
        if leaf.kind == "Box" and len(leaf.shape) == 3 and leaf.shape[1] >= 8 and not guess_channels(leaf.shape):
            advice = "it takes the shorter end axis. Set channels to first or last"
            warnings.warn(
                f"the shape {leaf.shape} does not tell where obs{leaf.label} has its channels: {advice}", stacklevel=2
            )
