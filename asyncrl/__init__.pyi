from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.checks import WorkerError
from asyncrl.core.processes.workers import Workers
from asyncrl.core.rollout import Rollout
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.core.shared.optim import SharedAdam, SharedRMSProp
from asyncrl.core.shared.replay import ReplayMemory
from asyncrl.core.shared.ring import Ring
from asyncrl.core.shared.store import Store
from asyncrl.learning.returns import vtrace
from asyncrl.nets.policy import Policy
from asyncrl.runs.export import export
from asyncrl.sampler.backends.atari import make_atari
from asyncrl.sampler.caller import collect
from asyncrl.sampler.vector import make_vec
from asyncrl.train.env_statistics import restore_wrappers
from asyncrl.train.evaluate import evaluate, load
from asyncrl.train.results import Result, Run
from asyncrl.train.run import run
from asyncrl.train.saving import save

__version__: str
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
    "export",
    "load",
    "make_atari",
    "make_vec",
    "restore_wrappers",
    "run",
    "save",
    "vtrace",
]
