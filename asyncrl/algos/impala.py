"""IMPALA (Espeholt et al. 2018)."""

from typing import ClassVar

import torch
from torch import Tensor

from asyncrl.algos.actor_critic import ActorCritic, approx_kl
from asyncrl.algos.algorithm import captured
from asyncrl.learning.batch import Batch, standardized
from asyncrl.learning.returns import lambda_returns
from asyncrl.learning.stats import Stats
from asyncrl.settings.presets import Presets


class IMPALA(ActorCritic):
    """IMPALA makes one update from each rollout. V-trace corrects for the lag of the weights that acted."""

    def learn(self, rollout: Batch) -> Stats:
        return self.update(*rollout.bootstrap(self.values))

    @captured
    def update(self, batch: Batch, last_values: Tensor) -> Stats:
        log_probs, values, entropies, outputs = self.evaluate(batch)
        log_ratios = log_probs.detach() - batch.extras["log_probs"]
        targets, advantages, stats = self.targets(batch, values, last_values, log_ratios)
        stats["approx_kl"] = approx_kl(batch, log_ratios)
        stats["clip_fraction"] = batch.mean((log_ratios > 1e-4).float())
        return stats | self.step(batch, -log_probs * advantages, values - targets, entropies, outputs)

    @torch.no_grad()
    def targets(self, batch: Batch, values: Tensor, last: Tensor, log_ratios: Tensor) -> tuple[Tensor, Tensor, Stats]:
        """Return V-trace's value targets and advantages, with both of its importance ratios clipped at 1."""
        rho = c = log_ratios.clamp(max=0).exp()
        lam = self.config.lam
        targets, advantages = lambda_returns(batch.rewards, batch.discounts, values, last, lam, batch.present, rho, c)
        if self.config.normalize_advantages:
            advantages = standardized(batch, advantages)
        return targets, rho * advantages, self._diagnostics(batch, values, targets)

    presets: ClassVar[Presets] = {
        "vector": {"num_envs": 32, "lr": 3e-3},
        "continuous": {"num_envs": 32, "rollout": 8, "activation": "relu", "gamma": 0.95, "lam": 0.9},
        "grid": {"num_envs": 16},
        "image": {"num_envs": 16},
        "atari": {"num_envs": 16},
        "atari-large": {"rollout": 8, "lr": 5e-4},
    }
