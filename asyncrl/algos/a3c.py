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
        targets, advantages, stats = self.targets(batch, values, last_values, None)
        return stats | self.step(batch, -log_probs * advantages, values - targets, entropies, outputs)

    @torch.no_grad()
    def targets(
        self, batch: Batch, values: Tensor, last_values: Tensor, log_ratios: Tensor | None
    ) -> tuple[Tensor, Tensor, Stats]:
        """Returns the value targets and the GAE(λ) advantages. With `log_ratios`, V-trace corrects both."""
        rho = None if log_ratios is None else log_ratios.clamp(max=0).exp()
        targets, advantages = lambda_returns(
            batch.rewards, batch.discounts, values, last_values, self.config.lam, batch.present, rho, rho
        )
        if self.config.normalize_advantages:
            advantages = standardized(batch, advantages, self.context.placement.peers)
        return targets, advantages if rho is None else rho * advantages, self._diagnostics(batch, values, targets)

    def step(self, batch: Batch, policy_losses: Tensor, errors: Tensor, entropies: Tensor, outputs: Tensor) -> Stats:
        """Adds up the policy loss, the value loss and the entropy bonus, and makes one update."""
        config = self.config
        policy_loss = batch.mean(policy_losses)
        value_loss = batch.mean(errors.square())
        entropy = batch.mean(entropies)
        loss = policy_loss + config.value_weight * value_loss
        if config.entropy_weight:
            loss = loss - config.entropy_weight * entropy
        if isinstance(penalty := self.policy.distribution.penalty(outputs), Tensor):
            loss = loss + batch.mean(penalty)  # It pulls the mean of a Gaussian back inside the action space.
        norm = self.optimizer.step(loss * batch.size if config.sum_losses else loss)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "grad_norm": norm}

    presets: ClassVar[Presets] = {
        "vector": {
            "steps": 4_000_000,
            "num_envs": 32,
            "rollout": 64,
            "gamma": 0.998,
            "horizon": 2.0,
            "lam": 0.98,  # With one update for each rollout the critic stays noisy, so it is trusted little.
            "lr": 4e-3,
            "lr_decay": 2_000_000,
            "normalize_advantages": True,
            "scale_one_hot": True,
        },
        "continuous": {"num_envs": 32, "rollout": 8, "activation": "relu", "gamma": 0.95, "lam": 0.9},
        "atari": {"optimizer": "rmsprop", "lr_decay": 400_000},
    }
