"""Asynchronous advantage actor-critic (Mnih et al. 2016), with GAE (Schulman et al. 2016)."""

from typing import ClassVar

import torch
from torch import Tensor

from asyncrl.algos.actor_critic import ActorCritic
from asyncrl.learning.batch import Batch, standardized
from asyncrl.learning.returns import lambda_returns
from asyncrl.learning.stats import Stats
from asyncrl.settings.presets import Presets


class A3C(ActorCritic):
    """A3C runs in Hogwild mode, where each worker makes one update from each of its own rollouts."""

    hogwild = True

    def learn(self, rollout: Batch) -> Stats:
        batch, last_values = rollout.bootstrap(self.values)
        log_probs, values, entropies, outputs = self.evaluate(batch)
        targets, advantages, stats = self.targets(batch, values, last_values)
        return stats | self.step(batch, -log_probs * advantages, values - targets, entropies, outputs)

    @torch.no_grad()
    def targets(self, batch: Batch, values: Tensor, last: Tensor) -> tuple[Tensor, Tensor, Stats]:
        """Return the value targets and the GAE(λ) advantages."""
        lam = self.config.lam
        targets, advantages = lambda_returns(batch.rewards, batch.discounts, values, last, lam, batch.present)
        if self.config.normalize_advantages:
            advantages = standardized(batch, advantages)
        return targets, advantages, self._diagnostics(batch, values, targets)

    presets: ClassVar[Presets] = {
        "vector": {
            "steps": 4_000_000,
            "num_envs": 32,
            "rollout": 64,
            "gamma": 0.998,
            "lam": 0.98,  # With one update for each rollout the critic stays noisy, so it is trusted little.
            "lr": 4e-3,
            "lr_decay": 2_000_000,
            "normalize_advantages": True,
            "scale_one_hot": True,
        },
        "continuous": {"num_envs": 32, "rollout": 8, "activation": "relu", "gamma": 0.95, "lam": 0.9},
        "atari": {
            "optimizer": "rmsprop",
            "lr_decay": 250_000,
            "convs": ((32, 6, 3), (64, 4, 2)),  # Each step is learnt from only once, and a wider network learns more.
            "image_features": 256,
        },
    }
