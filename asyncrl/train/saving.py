"""A policy on its own as a checkpoint, for `save`, `init` and `evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from asyncrl.nets.policy import Policy
from asyncrl.runs import checkpoint
from asyncrl.runs.checkpoint import NO_BEST, Checkpoint
from asyncrl.runs.folder import BEST, LATEST, SETTINGS, PathLike, read_run
from asyncrl.runs.plain import decode, encode
from asyncrl.train.state import policy_state

KEPT = ("spaces", "own_model", "head", "agents", "state_shape")


def remember_origin(policy: Policy, saved: Mapping[str, Any]) -> None:
    """The env's arguments are encoded, so that the policy can be copied and pickled whatever they are."""
    settings = saved["settings"] | {"env_kwargs": encode(saved["settings"]["env_kwargs"])}
    policy.origin = {key: saved[key] for key in KEPT if key in saved} | {"settings": settings}


def checkpoint_in(source: PathLike | Policy, which: str) -> Checkpoint:
    """Reads a run's checkpoint, or makes one that has a policy's present weights and no history."""
    if not isinstance(source, Policy):
        return read_run(source, which)
    if source.origin is None:
        raise ValueError("this policy does not know its run: take one from load, a Result or a callback's Run")
    settings = source.origin["settings"] | {"env_kwargs": decode(source.origin["settings"]["env_kwargs"])}
    progress = {"steps": 0, "seconds": 0.0, "episodes": 0, "recent": []}
    history = {"monitor": progress, "restarts": 0, "best": NO_BEST, "launch": ""}
    return cast(Checkpoint, {**source.origin, **history, "settings": settings, "agent": policy_state(source)})


def save(policy: Policy, file: PathLike) -> None:
    """Writes a policy with its present weights as a checkpoint, which `load`, `evaluate` and `init` take.

    Args:
        policy: This comes from `load`, a `Result` or a callback's `Run`, and may have been trained further since.
        file: The checkpoint is written here. It has no optimizer state, so a run can start from it but not resume.
    """
    path = Path(file)
    if not isinstance(policy, Policy):
        raise TypeError(f"save takes a Policy and then a file, got {policy!r:.80}")
    if path.name in (LATEST, BEST) and (path.parent / SETTINGS).exists():
        raise FileExistsError(f"{path} belongs to a run: choose another name")
    checkpoint.save(path, checkpoint_in(policy, "best"))
