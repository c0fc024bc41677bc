"""Quantile regression DQN (Dabney et al. 2018), whose policy is an ordinary torch module.

asyncrl run CartPole-v1 --algo examples/quantile_dqn.py:QuantileDQN --steps 60000 --out runs/quantiles
asyncrl eval runs/quantiles
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from asyncrl.algos import Algorithm, setting


class QuantileNetwork(nn.Module):
    """It maps a vector to Q-values, each of which is the mean of an action's quantiles."""

    def __init__(self, inputs, actions, count):
        super().__init__()
        self.shape = actions, count
        self.layers = nn.Sequential(
            nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, actions * count)
        )

    def quantiles(self, obs):
        return self.layers(obs).unflatten(1, self.shape)

    def forward(self, obs):
        return self.quantiles(obs).mean(2)


def quantiles_of(policy, obs, actions):
    """Returns the [N, count] quantiles of the return, for N observations and their [N, 1] actions."""
    return policy.network.quantiles(policy.inputs(obs)).take_along_dim(actions[..., None], 1).squeeze(1)


class QuantileDQN(Algorithm):
    @dataclass(frozen=True)
    class Config:
        quantiles: int = setting(8, "Each action's return is described by this many quantiles.", 1)
        epsilon_steps: int = setting(20_000, "ε falls from 1 to 0.01 over this many steps.", 1)
        target_steps: int = setting(400, "Env steps between two renewals of the target network.", 1)

    presets: ClassVar = {
        "all": {"optimizer": "adam", "rollout": 16, "n_step": 8, "replay_ratio": 4, "replay_size": 30_000}
    }
    fine_tuning: ClassVar = {"epsilon_steps": 1}

    def __init__(self, config, context):
        super().__init__(config, context)
        observations, actions = context.spaces
        self.policy = context.policy("q", QuantileNetwork(observations.shape[0], int(actions.n), config.quantiles))
        self.target = context.target(self.policy)
        self.optimizer = context.optimizer(self.policy)
        self.replay = context.replay()
        self.register_buffer("levels", (torch.arange(config.quantiles) + 0.5) / config.quantiles)

    def act(self, obs, state):
        epsilon = max(1 - (self.context.steps + 1) / self.config.epsilon_steps, 0.01)
        q, state = self.policy.predict(obs, state)
        return self.policy.distribution.choose(q, epsilon), state, {}

    def learn(self, rollout):
        if self.context.every(self.config.target_steps):
            self.target.update()
        for batch in self.replay.batches():
            with torch.no_grad():
                best = self.policy.predict(batch.next_obs)[0].argmax(1, keepdim=True)
                ahead = quantiles_of(self.target.module, batch.next_obs, best)
                targets = batch.rewards[:, None] + batch.discounts[:, None] * ahead
            # Each predicted quantile, along the last axis, is compared with each of the target's.
            errors = targets[:, :, None] - quantiles_of(self.policy, batch.obs, batch.actions)[:, None]
            loss = (errors * (self.levels - (errors < 0).float())).mean()
            self.optimizer.step(loss)
            yield {"quantile_loss": loss}
