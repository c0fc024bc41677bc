"""What is learnt: the interface, and one file for each algorithm. Nothing here knows of a process or a file."""

from asyncrl.algos.a3c import A3C
from asyncrl.algos.algorithm import Algorithm, captured
from asyncrl.algos.dqn import DQN
from asyncrl.algos.impala import IMPALA
from asyncrl.algos.ppo import PPO
from asyncrl.algos.pqn import PQN
from asyncrl.algos.qlearning import NStepQ, OneStepQ, Sarsa
from asyncrl.algos.sac import SAC
from asyncrl.learning.batch import Batch, Slots
from asyncrl.learning.context import Context
from asyncrl.learning.draws import Sequences, Transitions
from asyncrl.learning.optimizer import Optimizer
from asyncrl.learning.replay import Replay
from asyncrl.learning.target import Target
from asyncrl.settings.fields import setting

__all__ = [
    "A3C",
    "DQN",
    "IMPALA",
    "PPO",
    "PQN",
    "SAC",
    "Batch",
    "Context",
    "NStepQ",
    "OneStepQ",
    "Optimizer",
    "Replay",
    "Sarsa",
    "Sequences",
    "Slots",
    "Target",
    "Transitions",
    "captured",
    "setting",
]

BUILT_IN: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "impala": IMPALA,
    "dqn": DQN,
    "pqn": PQN,
    "sac": SAC,
    "a3c": A3C,
    "nstep-q": NStepQ,
    "one-step-q": OneStepQ,
    "sarsa": Sarsa,
}
