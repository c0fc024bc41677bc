"""Soft actor-critic with a learnt temperature (Haarnoja et al. 2018)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from asyncrl.algos.algorithm import Algorithm, captured
from asyncrl.learning.batch import Batch
from asyncrl.learning.context import Context
from asyncrl.learning.replay import Transitions
from asyncrl.learning.stats import Stats
from asyncrl.nets.encoders import Obs
from asyncrl.settings.fields import setting
from asyncrl.settings.presets import Presets


def soft_values(q: Tensor, log_probs: Tensor, temperature: Tensor) -> Tensor:
    """Returns the lower of the two critics' [2, N] values of sampled actions, plus the entropy bonus."""
    return torch.minimum(q[0], q[1]) - temperature * log_probs


class Critics(nn.Module):
    """The two Q-networks run as one batched product."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.encoder = context.encoder()
        self.heads = context.mlp(self.encoder.size + context.action_size, 1, copies=2)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.heads(torch.cat([features, actions], 1)).float().squeeze(2)


class SAC(Algorithm):
    """SAC takes Box actions. It learns from a replay memory, at a set ratio of sampled transitions to env steps."""

    @dataclass(frozen=True)
    class Config:
        tau: float = setting(0.005, "The target critics move this fraction of the way at each update.", 0, 1)
        temperature: float = setting(0.2, "The entropy bonus starts with this weight, known as alpha.", 0, above=True)
        target_entropy: float = setting(-1.0, "The temperature steers the entropy of each action dimension to this.")

    config: Config
    recurrent = False

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.policy = context.policy("squashed")
        self.critics = Critics(context)
        self.targets = context.target(self.critics)
        self.log_temperature = nn.ParameterList([torch.tensor(math.log(config.temperature))])
        self.critic_optimizer = context.optimizer(self.critics)
        self.actor_optimizer = context.optimizer(self.policy, self.log_temperature)
        self.replay = context.replay()

    def learn(self, rollout: Batch) -> Iterator[Stats]:
        yield dict.fromkeys(("q_loss", "q_mean", "policy_loss", "entropy"), math.nan)  # These are null at first.
        for batch in self.replay.batches():
            stats, errors = self.update(batch)
            self.replay.update_priorities(errors)
            yield stats

    def sample(self, obs: Obs) -> tuple[Tensor, Tensor]:
        actions, log_probs = self.policy.distribution.sample(self.policy.predict(obs)[0])
        assert log_probs is not None
        return actions, log_probs

    @captured
    def update(self, batch: Transitions) -> tuple[Stats, Tensor]:
        log_temperature = self.log_temperature[0]
        with torch.no_grad():
            temperature = log_temperature.exp()
            actions, log_probs = self.sample(batch.next_obs)
            ahead = self.targets(self.targets.module.encoder(batch.next_obs), actions)
            targets = torch.addcmul(batch.rewards, batch.discounts, soft_values(ahead, log_probs, temperature))
        features = self.critics.encoder(batch.obs)
        q = self.critics(features, batch.actions)
        errors = q - targets
        q_loss = (batch.weights * errors.square()).mean()
        norm = self.critic_optimizer.step(q_loss)
        self.targets.update(self.config.tau)

        actions, log_probs = self.sample(batch.obs)
        policy_loss = -soft_values(self.critics(features.detach(), actions), log_probs, temperature).mean()
        entropy = -log_probs.detach().mean()
        excess = entropy - self.config.target_entropy * self.context.action_size
        self.actor_optimizer.step(policy_loss + log_temperature * excess)

        stats: Stats = {"q_loss": q_loss, "q_mean": q.detach().mean(), "policy_loss": policy_loss, "entropy": entropy}
        return stats | {"temperature": temperature, "grad_norm": norm}, errors.detach().abs().amax(0)

    presets: ClassVar[Presets] = {
        "all": {
            "num_envs": 4,
            "rollout": 8,
            "hidden": (256, 256),
            "activation": "relu",
            "normalize_returns": False,
            "optimizer": "adam",
            "lr": 1e-3,
            "max_norm": 1000.0,
            "replay_size": 1_000_000,
            "replay_ratio": 256.0,
            "batch_size": 256,
            "n_step": 1,
        },
        "grid": {"replay_size": 100_000, "replay_ratio": 64.0},
        "image": {"replay_size": 100_000, "replay_ratio": 64.0},
    }
