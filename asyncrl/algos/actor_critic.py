"""What A3C, IMPALA and PPO share: their settings, the network, the sum of the losses, and the diagnostics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.learning.batch import Batch, total_size, variance
from asyncrl.learning.context import Context
from asyncrl.learning.stats import Stats
from asyncrl.nets.distributions import Gaussian
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import State
from asyncrl.settings.fields import constant, setting
from asyncrl.settings.presets import Presets
from asyncrl.settings.schedules import schedule_of


def approx_kl(batch: Batch, log_ratios: Tensor) -> Tensor:
    """Return Schulman's estimate of the KL divergence, which is never negative."""
    return batch.mean(log_ratios.expm1() - log_ratios)


class ActorCritic(Algorithm):
    @dataclass(frozen=True)
    class Config:
        lam: float = setting(1.0, "The λ of GAE. A lower one trusts the critic more.", 0, 1)
        value_weight: float = setting(0.5, "Weight of the critic's mean squared error in the loss.", 0)
        entropy_weight: float = setting(0.0, "Weight of the entropy bonus in the loss, or a schedule of it.", 0)
        entropy_weight_schedule: tuple[float, ...] = schedule_of("entropy_weight")
        normalize_advantages: bool | Literal["minibatch"] = setting(
            False, "Standardise the advantages over each whole rollout, or with `minibatch` for each update."
        )
        sum_losses: bool = constant(False, "Sum the loss over a batch instead of averaging it, as `eps=0.1` needs.")

    config: Config

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.policy = context.policy("actor-critic")
        self.optimizer = context.optimizer(self.policy)
        self.gaussians = [module for module in self.policy.modules() if isinstance(module, Gaussian)]

    def values(self, obs: Obs, state: State) -> Tensor:
        return self.policy.values(self.policy.features(obs, state)[0])

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the actions' log-probabilities, the values and the entropies as [T, B], and the policy's outputs."""
        policy = self.policy
        features = batch.features(policy)
        outputs = policy.outputs(features, batch.obs)
        log_probs, entropies = batch.log_prob_and_entropy(policy, outputs)
        return log_probs, policy.values(features).view_as(log_probs), entropies, outputs

    def step(self, batch: Batch, policy_losses: Tensor, errors: Tensor, entropies: Tensor, outputs: Tensor) -> Stats:
        """Add up the policy loss, the value loss, the entropy bonus and any penalties, and make one update."""
        config = self.config
        policy_loss = batch.mean(policy_losses)
        value_loss = batch.mean(errors.square())
        entropy = batch.mean(entropies)
        loss = policy_loss + config.value_weight * value_loss
        if config.entropy_weight:
            loss = loss - config.entropy_weight * entropy
        for penalty in self.penalties(batch, outputs):
            loss = loss + penalty
        norm = self.optimizer.step(loss * total_size(batch) if config.sum_losses else loss)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "grad_norm": norm}

    def penalties(self, batch: Batch, outputs: Tensor) -> list[Tensor]:
        """Return further terms of the loss. For a Box, one pulls the Gaussian's mean back inside the bounds."""
        penalty = self.policy.distribution.penalty(outputs)
        return [batch.mean(penalty)] if isinstance(penalty, Tensor) else []

    def _diagnostics(self, batch: Batch, values: Tensor, targets: Tensor) -> Stats:
        stats: Stats = {"explained_variance": 1 - variance(batch, targets - values) / variance(batch, targets)}
        if self.gaussians:
            stats["action_std"] = torch.cat([each.log_std for each in self.gaussians]).exp().mean()
        return stats

    def advise(self, metrics: Mapping[str, float]) -> list[str]:
        lines = []
        if metrics["action_std"] < 0.03 if "action_std" in metrics else 0 <= metrics.get("entropy", -1) < 0.05:
            weight = max(3 * self.config.entropy_weight, 0.01)
            lines.append(f"The entropy is gone, so the policy no longer explores: try --set entropy_weight={weight:g}.")
        if (kl := metrics.get("approx_kl", 0)) > 0.05:
            lines.append(f"approx_kl is high ({kl:.2g}), so updates are too large: try a third of the learning rate.")
        if metrics.get("explained_variance", 1) < 0:
            lines.append("The critic predicts no better than a constant: try a lower gamma, or lstm for hidden state.")
        return lines

    presets: ClassVar[Presets] = {
        "grid": {"lam": 0.95, "entropy_weight": 0.01},
        "image": {"lam": 0.95, "entropy_weight": 0.01},
        "atari": {"lam": 0.85, "entropy_weight": 0.003},
        "atari-large": {"lam": 0.95, "entropy_weight": 0.01},
        "paper": {"entropy_weight": 0.01, "sum_losses": True},
    }
