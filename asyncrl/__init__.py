"""A small, very fast asynchronous reinforcement-learning core.

Names load on first use, so `import asyncrl` and the shared-memory parts need neither torch nor gymnasium.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncrl.algos.algorithm import Algorithm
    from asyncrl.algos.returns import vtrace
    from asyncrl.core.arrays import SharedArrays
    from asyncrl.core.checks import WorkerError
    from asyncrl.core.optim import SharedAdam, SharedRMSProp
    from asyncrl.core.replay import ReplayMemory
    from asyncrl.core.ring import Ring
    from asyncrl.core.store import Store
    from asyncrl.core.workers import Workers
    from asyncrl.nets.policy import Policy
    from asyncrl.sampler.backends.atari import make_atari
    from asyncrl.sampler.collect import Rollout, collect
    from asyncrl.sampler.vector import make_vec
    from asyncrl.train.attempt import Result, Run
    from asyncrl.train.evaluate import evaluate, load
    from asyncrl.train.run import run

__version__ = "0.1.0"
__all__ = [
    "Algorithm",
    "Policy",
    "ReplayMemory",
    "Result",
    "Ring",
    "Rollout",
    "Run",
    "SharedAdam",
    "SharedArrays",
    "SharedRMSProp",
    "Store",
    "WorkerError",
    "Workers",
    "collect",
    "evaluate",
    "load",
    "make_atari",
    "make_vec",
    "run",
    "vtrace",
]

_HOMES = {
    "Algorithm": "algos.algorithm",
    "Policy": "nets.policy",
    "ReplayMemory": "core.replay",
    "Result": "train.attempt",
    "Ring": "core.ring",
    "Rollout": "sampler.collect",
    "Run": "train.attempt",
    "SharedAdam": "core.optim",
    "SharedArrays": "core.arrays",
    "SharedRMSProp": "core.optim",
    "Store": "core.store",
    "WorkerError": "core.checks",
    "Workers": "core.workers",
    "collect": "sampler.collect",
    "evaluate": "train.evaluate",
    "load": "train.evaluate",
    "make_atari": "sampler.backends.atari",
    "make_vec": "sampler.vector",
    "run": "train.run",
    "vtrace": "algos.returns",
}


def __getattr__(name: str) -> Any:
    if name in ("algos", "torch"):
        return importlib.import_module(f"asyncrl.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"asyncrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
