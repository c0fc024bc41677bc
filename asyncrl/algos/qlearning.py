"""The three value-based methods of Mnih et al. 2016, around one target network that all workers share."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from asyncrl.algos.value_based import ValueBased, q_values, taken
from asyncrl.learning.batch import Batch
from asyncrl.learning.context import Context
from asyncrl.learning.returns import lambda_returns
from asyncrl.learning.stats import Stats
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import State
from asyncrl.settings.fields import setting
from asyncrl.settings.presets import Presets


class NStepQ(ValueBased):
    """Each step's target sums the rewards up to the rollout's end, and then takes the best action's value."""

    @dataclass(frozen=True)
    class Config(ValueBased.Config):
        target_steps: int = setting(2_000, "Env steps between two renewals of the target network.", 1)

    config: Config
    hogwild = True

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.target = context.target(self.policy)

    def learn(self, rollout: Batch) -> Stats:
        epsilon = self.anneal()
        if self.context.every(self.config.target_steps):
            self.target.update()
        batch, last_values = rollout.bootstrap(self.values)
        q = taken(q_values(self.policy, batch), batch.actions)
        with torch.no_grad():
            targets = self.targets(batch, last_values)
        loss = batch.mean((q - targets).square())
        return self.step(loss, batch.size, batch.mean(q.detach())) | {"epsilon": epsilon}

    def values(self, obs: Obs, state: State) -> Tensor:
        return self.target.module.predict(obs, state)[0].amax(1)

    def targets(self, batch: Batch, last_values: Tensor) -> Tensor:
        values = torch.zeros_like(batch.rewards)
        if batch.present is not None:  # with λ = 1 the values on the way cancel out, but a waiting agent's must agree
            values = q_values(self.target.module, batch).amax(2)
        return lambda_returns(batch.rewards, batch.discounts, values, last_values, 1.0, batch.present)[0]

    presets: ClassVar[Presets] = {
        "vector": {"target_steps": 400},
        "grid": {"target_steps": 1_000},
        "image": {"target_steps": 1_000},
        "atari": {"target_steps": 8_000},
        "paper": {"target_steps": 10_000},
    }


class OneStepQ(NStepQ):
    """Each step's target is its reward and the value of the next step's best action."""

    def targets(self, batch: Batch, last_values: Tensor) -> Tensor:
        values = self.step_values(q_values(self.target.module, batch), batch.actions)
        return torch.addcmul(batch.rewards, batch.discounts, torch.cat([values[1:], last_values[None]]))

    def step_values(self, q: Tensor, actions: Tensor) -> Tensor:
        return q.amax(2)


class Sarsa(OneStepQ):
    """Each step's target is its reward and the value of the action that was taken next."""

    def step_values(self, q: Tensor, actions: Tensor) -> Tensor:
        return taken(q, actions)

    def values(self, obs: Obs, state: State) -> Tensor:
        """The next action is not chosen yet, so one is drawn as the actor would."""
        return taken(self.target.module.predict(obs, state)[0], self.act(obs, state)[0])
