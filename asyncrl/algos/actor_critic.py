"""What the policy-gradient algorithms share: a policy with a critic, advantages, and the terms of the loss."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm, Presets, Stats
from asyncrl.algos.batch import Batch
from asyncrl.algos.context import Context
from asyncrl.algos.returns import lambda_returns
from asyncrl.core.fields import setting
from asyncrl.nets.distributions import Gaussian
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import State


def variance(batch: Batch, x: Tensor) -> Tensor:
    return x.var(correction=0) if batch.present is None else batch.mean((x - batch.mean(x)).square())


def approx_kl(batch: Batch, log_ratios: Tensor) -> Tensor:
    """Schulman's estimate, which is never negative."""
    return batch.mean(log_ratios.expm1() - log_ratios)


class ActorCritic(Algorithm):
    @dataclass(frozen=True)
    class Config:
        lam: float = setting(1.0, "the λ of the returns", 0, 1)
        value_weight: float = setting(0.5, "of the critic's squared error", 0)
        entropy_weight: float = setting(0.0, "of the entropy bonus", 0)
        normalize_advantages: bool = setting(False, "standardises each rollout's advantages")
        sum_losses: bool = setting(False, "sums the loss over a batch instead of averaging; an `eps` of 0.1 needs it")

    config: Config
    presets: ClassVar[Presets] = {
        "grid": {"lam": 0.95, "entropy_weight": 0.01},
        "image": {"lam": 0.95, "entropy_weight": 0.01},
        "atari": {"lam": 0.85, "entropy_weight": 0.003},
        "atari-large": {"lam": 0.95, "entropy_weight": 0.01},
        "paper": {"entropy_weight": 0.01, "sum_losses": True},
    }

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.policy = context.policy("actor-critic")
        self.optimizer = context.optimizer(self.policy)
        self.gaussians = [module for module in self.policy.modules() if isinstance(module, Gaussian)]

    def values(self, obs: Obs, state: State) -> Tensor:
        return self.policy.values(self.policy.features(obs, state)[0])

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The actions' log-probabilities, the values and the entropies, each [T, B]; and the policy's outputs."""
        policy, shape = self.policy, batch.rewards.shape
        features = batch.features(policy)
        outputs = policy.outputs(features, batch.obs)
        log_probs, entropies = policy.distribution.log_prob_and_entropy(outputs, batch.actions.flatten(0, 1))
        return log_probs.view(shape), policy.values(features).view(shape), entropies, outputs

    @torch.no_grad()
    def targets(
        self, batch: Batch, values: Tensor, last_values: Tensor, log_ratios: Tensor | None
    ) -> tuple[Tensor, Tensor, Stats]:
        """Value targets and advantages, [T, B]. V-trace corrects for older weights if `log_ratios` are given."""
        rho = None if log_ratios is None else log_ratios.clamp(max=0).exp()
        targets, advantages = lambda_returns(
            batch.rewards, batch.discounts, values, last_values, self.config.lam, batch.present, rho, rho
        )
        if self.config.normalize_advantages:  # before the weighting, or the baseline would depend on the action
            advantages = (advantages - batch.mean(advantages)) / (variance(batch, advantages).sqrt() + 1e-8)
        stats: Stats = {"explained_variance": 1 - variance(batch, targets - values) / variance(batch, targets)}
        if self.gaussians:
            stats["action_std"] = torch.cat([each.log_std for each in self.gaussians]).exp().mean()
        return targets, advantages if rho is None else rho * advantages, stats

    def step(self, batch: Batch, policy_losses: Tensor, errors: Tensor, entropies: Tensor, outputs: Tensor) -> Stats:
        """One update, from each step's policy loss, its critic's error and its entropy."""
        config = self.config
        policy_loss = batch.mean(policy_losses)
        value_loss = batch.mean(errors.square())
        entropy = batch.mean(entropies)
        loss = policy_loss.add(value_loss, alpha=config.value_weight)
        if config.entropy_weight:
            loss = loss.sub(entropy, alpha=config.entropy_weight)
        if isinstance(penalty := self.policy.distribution.penalty(outputs), Tensor):
            loss = loss + batch.mean(penalty)
        norm = self.optimizer.step(loss * batch.size if config.sum_losses else loss)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "grad_norm": norm}
