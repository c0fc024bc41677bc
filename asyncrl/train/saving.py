"""A policy on its own: read from a checkpoint, or made into one for `save`, `init` and `evaluate`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch

from asyncrl.algos import BUILT_IN
from asyncrl.algos.algorithm import Algorithm
from asyncrl.devices.device import Placement
from asyncrl.learning.context import Context
from asyncrl.nets.native import lay_out
from asyncrl.nets.policy import Policy
from asyncrl.runs import checkpoint
from asyncrl.runs.checkpoint import NO_BEST, Checkpoint, spaces_in
from asyncrl.runs.folder import BEST, LATEST, SETTINGS, PathLike, read_run
from asyncrl.runs.plain import decode, encode
from asyncrl.runs.redaction import redacted
from asyncrl.settings.schema import ARGUMENTS
from asyncrl.train import user_code
from asyncrl.train.agent import build, host_state_restored
from asyncrl.train.env_statistics import add_buffers, names_in
from asyncrl.train.state import OUTLINE, outline_of, policy_state, restore_policy
from asyncrl.train.user_code import Model

KEPT = ("spaces", "own_model", "head", "agents", "state_shape", "owner")


def saved_policy(saved: Checkpoint, model: Model | str | None, algo: str | type[Algorithm] | None) -> Policy:
    """Build the policy of a checkpoint that has one. The user's algorithm is imported only if it shaped the policy."""
    settings = saved["settings"]
    user_code.refuse_unnamed(saved, {"model": model}, ["model"], {})
    factory = user_code.find_model(model, settings["model"], saved["own_model"])
    if not algo and settings["algo"] not in BUILT_IN:
        with suppress(ValueError):  # The weights do not fit the built-in parts.
            policy = _built(_alone(saved["head"]), saved, factory)
            if torch.equal(outline := outline_of(policy), saved["agent"]["tallies"].get(OUTLINE, outline)):
                return policy
        user_code.refuse_unnamed(saved, {}, ["algo"], {})
    return _built(user_code.find_algorithm(algo or settings["algo"], stored=not algo), saved, factory)


def _alone(head: Any) -> type[Algorithm]:
    class Alone(Algorithm):
        def __init__(self, config: Algorithm.Config, context: Context) -> None:
            super().__init__(config, context)
            self.policy = context.policy(head)

    return Alone


def _built(algorithm: type[Algorithm], saved: Checkpoint, model: Model | None) -> Policy:
    user_code.check_stored(saved["settings"], algorithm)
    placement = Placement(agents=saved.get("agents", ()), state_shape=saved.get("state_shape", ()))
    with host_state_restored():
        policy = build(algorithm, saved["settings"] | {"native": False}, spaces_in(saved), model, placement).policy
        add_buffers(policy, names_in(saved["agent"]["policy"]))
        restore_policy(policy, saved["agent"])
    lay_out(policy, for_kernel=False)
    remember_origin(policy, saved)
    return policy.eval()


def remember_origin(policy: Policy, saved: Mapping[str, Any]) -> None:
    """The env's arguments are encoded and have no secret, so that the policy can be copied and pickled."""
    settings = redacted(saved["settings"])
    settings |= {key: encode(settings[key]) for key in ARGUMENTS}
    policy.origin = {key: saved[key] for key in KEPT if key in saved} | {"settings": settings}
    policy.origin["attributes"] = encode(redacted(decode(saved.get("attributes", {}))))


def checkpoint_in(source: PathLike | Policy, which: str) -> Checkpoint:
    """Read a run's checkpoint, or make one that has a policy's present weights and no history."""
    if not isinstance(source, Policy):
        return read_run(source, which)
    if source.origin is None:
        raise ValueError("this policy does not know its run: take one from load, a Result or a callback's Run")
    settings = source.origin["settings"] | {key: decode(source.origin["settings"][key]) for key in ARGUMENTS}
    progress = {"steps": 0, "seconds": 0.0, "episodes": 0, "recent": []}
    history = {"monitor": progress, "restarts": 0, "best": NO_BEST, "launch": ""}
    return cast(Checkpoint, {**source.origin, **history, "settings": settings, "agent": policy_state(source)})


def save(policy: Policy, file: PathLike) -> None:
    """Write a policy with its present weights as a checkpoint, which `load`, `evaluate` and `init` take.

    Args:
        policy: A policy from `load`, a `Result` or a callback's `Run`, which may have been trained further since.
        file: The checkpoint's path. The file has no optimizer state and none of the env's arguments.
    """
    path = Path(file)
    if not isinstance(policy, Policy):
        raise TypeError(f"save takes a Policy and then a file, got {policy!r:.80}")
    if path.name in (LATEST, BEST) and (path.parent / SETTINGS).exists():
        raise FileExistsError(f"{path} belongs to a run: choose another name")
    saved = checkpoint_in(policy, "latest")
    settings = saved["settings"]
    checkpoint.save(
        path,
        saved
        | {"settings": settings | {"env_kwargs": {}, "eval_env_kwargs": {}}, "left_out": list(settings["env_kwargs"])},
    )
