"""What the Q-learning algorithms share: ε-greedy acting, and an update from each step's error."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm, Presets
from asyncrl.algos.batch import Batch
from asyncrl.algos.context import Context
from asyncrl.core.fields import setting
from asyncrl.nets.actions import Head
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import Policy, State

EXPLORING = {"rollout": 5, "max_norm": 10.0, "epsilon": (0.01, 0.02)}


def q_values(policy: Policy, batch: Batch) -> Tensor:
    """[T, B, actions]."""
    return policy.outputs(batch.features(policy), batch.obs).unflatten(0, batch.rewards.shape)


def taken(q: Tensor, actions: Tensor) -> Tensor:
    return q.gather(-1, actions).squeeze(-1)


class ValueBased(Algorithm):
    @dataclass(frozen=True)
    class Config:
        epsilon: tuple[float, ...] = setting((0.01,), "final exploration rates, which the learners take in turn", 0, 1)
        epsilon_steps: int = setting(100_000, "the steps to fall to them from 1", 1)
        sum_losses: bool = setting(False, "sums the loss over a batch instead of averaging; an `eps` of 0.1 needs it")

    config: Config
    presets: ClassVar[Presets] = {
        "vector": {**EXPLORING, "activation": "relu", "lr": 3e-4},
        "grid": {**EXPLORING, "epsilon_steps": 30_000},
        "image": {**EXPLORING, "epsilon_steps": 30_000},
        "atari": {**EXPLORING, "lr": 3e-4, "epsilon_steps": 250_000},
        "atari-large": {**EXPLORING, "lr": 2.5e-4, "epsilon_steps": 250_000},
        "paper": {"epsilon": (0.1, 0.01, 0.5) * 3 + (0.1,), "epsilon_steps": 1_000_000, "sum_losses": True},
    }
    epsilon: Tensor

    def __init__(self, config: Config, context: Context, head: Head = "q") -> None:
        super().__init__(config, context)
        if not config.epsilon:
            raise ValueError("epsilon must hold at least one rate")
        self.policy = context.policy(head)
        self.optimizer = context.optimizer(self.policy)
        self.register_buffer("epsilon", torch.ones(()), persistent=False)
        self.anneal()

    def anneal(self) -> float:
        """Lowers this learner's ε towards its own final rate."""
        config, context = self.config, self.context
        final = config.epsilon[context.index % len(config.epsilon)]
        epsilon = final + (1 - final) * max(1 - context.steps / config.epsilon_steps, 0)
        self.epsilon.fill_(epsilon)
        return epsilon

    def act(self, obs: Obs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        policy: Any = self.policy
        q, state = policy.predict(obs, state)
        return policy.distribution.choose(q, self.epsilon), state, {}

    def step(self, loss: Tensor, count: Tensor | int, q_mean: Tensor) -> dict[str, Tensor | float]:
        """One update, from the mean loss over `count` steps."""
        norm = self.optimizer.step(loss * count if self.config.sum_losses else loss)
        return {"q_loss": loss, "q_mean": q_mean, "grad_norm": norm}
