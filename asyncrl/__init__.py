"""A small, very fast asynchronous reinforcement-learning core.

Names load on first use, so `import asyncrl` and the shared-memory parts need neither torch nor gymnasium. Type
checkers read them from `__init__.pyi`.
"""

import importlib

__version__ = "0.1.0"
_MODULES = {
    "algos.algorithm": ["Algorithm"],
    "core.shared.arrays": ["SharedArrays"],
    "core.checks": ["WorkerError"],
    "core.shared.optim": ["SharedAdam", "SharedRMSProp"],
    "core.shared.replay": ["ReplayMemory"],
    "core.shared.ring": ["Ring"],
    "core.rollout": ["Rollout"],
    "core.shared.store": ["Store"],
    "core.processes.workers": ["Workers"],
    "learning.returns": ["vtrace"],
    "nets.policy": ["Policy"],
    "runs.export": ["export"],
    "sampler.backends.atari": ["make_atari"],
    "sampler.caller": ["collect"],
    "sampler.vector": ["make_vec"],
    "train.env_statistics": ["restore_wrappers"],
    "train.evaluate": ["evaluate", "load"],
    "train.results": ["Result", "Run"],
    "train.run": ["run"],
    "train.saving": ["save"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name in ("algos", "torch"):
        return importlib.import_module(f"asyncrl.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"asyncrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
