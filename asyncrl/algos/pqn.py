"""Parallelised Q-networks (Gallici et al. 2024)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from asyncrl.algos.algorithm import captured
from asyncrl.algos.value_based import ValueBased, q_values, taken
from asyncrl.learning.batch import Batch, total_size
from asyncrl.learning.returns import lambda_returns
from asyncrl.learning.stats import Stats
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import State
from asyncrl.settings.fields import setting
from asyncrl.settings.presets import Presets


class PQN(ValueBased):
    """PQN does Q(λ) on rollouts from many envs. LayerNorm keeps it stable with no replay memory or target network."""

    @dataclass(frozen=True)
    class Config(ValueBased.Config):
        lam: float = setting(0.65, "The λ of the Q(λ) returns. At 0 they are one-step targets.", 0, 1)
        epochs: int = setting(2, "Passes over each rollout.", 1, 1000)
        minibatches: int = setting(8, "Updates in each epoch.", 1, 10_000)

    config: Config

    def learn(self, rollout: Batch) -> Iterator[Stats]:
        epsilon = self.anneal()
        batch, last_values = rollout.bootstrap(self.values)
        batch = batch._replace(extras={"targets": self.targets(batch, last_values)})
        for _ in range(self.config.epochs):
            for index in self.shuffle(batch):
                yield self.update(batch, index) | {"epsilon": epsilon}

    def values(self, obs: Obs, state: State) -> Tensor:
        return self.policy.predict(obs, state)[0].amax(1)

    @captured
    @torch.no_grad()
    def targets(self, batch: Batch, last_values: Tensor) -> Tensor:
        """Return G = r + γ·(λ·G' + (1 - λ)·max Q'), which stops at an episode's end."""
        values = q_values(self.policy, batch).amax(2)
        return lambda_returns(batch.rewards, batch.discounts, values, last_values, self.config.lam, batch.present)[0]

    @captured
    def shuffle(self, batch: Batch) -> tuple[Tensor, ...]:
        return batch.shuffle(self.config.minibatches)

    @captured
    def update(self, batch: Batch, index: Tensor) -> Stats:
        batch = batch.select(index)
        q = taken(q_values(self.policy, batch), batch.actions)
        loss = batch.mean((q - batch.extras["targets"]).square())
        return self.step(loss, total_size(batch), batch.mean(q.detach()))

    presets: ClassVar[Presets] = {
        "all": {"layer_norm": True, "optimizer": "adam", "epsilon": (0.01,), "num_envs": 32, "rollout": 32},
        "vector": {"lam": 0.95, "lr": 1e-3, "lr_decay": True, "epochs": 4, "epsilon_steps": 50_000},
        "grid": {"lr": 1e-3, "lr_decay": True, "epsilon_steps": 300_000},
        "image": {"lr": 1e-3, "epsilon_steps": 50_000},
        "atari": {
            "lr": 7e-4,
            "lr_decay": 300_000,
            "gamma": 0.98,
            "lam": 0.8,
            "epsilon_steps": 150_000,
            "epsilon": (0.001,),
        },
        "atari-large": {"num_envs": 128, "minibatches": 32, "epsilon": (0.001,)},
    }
