"""What the Q-learning algorithms share: ε-greedy acting, and the optimizer. Each has its own loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.learning.batch import Batch
from asyncrl.learning.context import Context
from asyncrl.learning.draws import Sequences
from asyncrl.learning.stats import Stats
from asyncrl.nets.actions import Head
from asyncrl.nets.distributions import EpsilonGreedy
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import Policy, State
from asyncrl.settings.fields import constant, setting
from asyncrl.settings.presets import Presets

EXPLORING = {"rollout": 5, "max_norm": 10.0, "epsilon": (0.01, 0.02)}


def q_values(policy: Policy, batch: Batch | Sequences) -> Tensor:
    """Return the [T, B, actions] Q-values."""
    return policy.outputs(batch.features(policy), batch.obs).unflatten(0, batch.rewards.shape)


def taken(q: Tensor, actions: Tensor) -> Tensor:
    return q.gather(-1, actions).squeeze(-1)


class ValueBased(Algorithm):
    @dataclass(frozen=True)
    class Config:
        epsilon: tuple[float, ...] = setting(
            (0.01,), "Final ε of exploration. Hogwild's workers take a list's values in turn.", 0, 1
        )
        epsilon_steps: int = setting(
            100_000, "Env steps over which ε falls linearly from 1 to its final value. With `init` the default is 1.", 1
        )
        sum_losses: bool = constant(False, "Sum the loss over a batch instead of averaging it, as `eps=0.1` needs.")

    config: Config
    epsilon: Tensor
    fine_tuning: ClassVar[Mapping[str, object]] = {"epsilon_steps": 1}  # A trained policy is not to play at random.

    def __init__(self, config: Config, context: Context, head: Head = "q") -> None:
        super().__init__(config, context)
        if not config.epsilon:
            raise ValueError("epsilon must hold at least one value")
        self.policy = context.policy(head)
        self.optimizer = context.optimizer(self.policy)
        self.register_buffer("epsilon", torch.ones(()), persistent=False)
        self.anneal()

    def anneal(self) -> float:
        """Set ε for the next rollout, to the value that the schedule has in its middle."""
        config, context = self.config, self.context
        worker = context.index if context.placement.peers.size == 1 else 0  # Learners and ranks all explore alike.
        final = config.epsilon[worker % len(config.epsilon)]
        steps = context.steps + math.ceil(context.placement.rollout * sum(context.placement.share.columns) / 2)
        epsilon = final + (1 - final) * max(1 - steps / config.epsilon_steps, 0)
        self.epsilon.fill_(epsilon)
        return epsilon

    def act(self, obs: Obs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        policy = self.policy
        q, state = policy.predict(obs, state)
        return cast(EpsilonGreedy, policy.distribution).choose(q, self.epsilon), state, {}

    def step(self, loss: Tensor, count: Tensor | int, q_mean: Tensor) -> Stats:
        """Make one update, from the mean loss over `count` steps."""
        norm = self.optimizer.step(loss * count if self.config.sum_losses else loss)
        return {"q_loss": loss, "q_mean": q_mean, "grad_norm": norm}

    presets: ClassVar[Presets] = {
        "vector": {**EXPLORING, "activation": "relu", "lr": 3e-4},
        "grid": {**EXPLORING, "epsilon_steps": 30_000},
        "image": {**EXPLORING, "epsilon_steps": 30_000},
        "atari": {**EXPLORING, "lr": 3e-4, "epsilon_steps": 250_000},
        "atari-large": {**EXPLORING, "lr": 2.5e-4, "epsilon_steps": 250_000},
        "paper": {"epsilon": (0.1, 0.01, 0.5) * 3 + (0.1,), "epsilon_steps": 1_000_000, "sum_losses": True},
    }
