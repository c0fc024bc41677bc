"""The policy-gradient losses: A3C, IMPALA and PPO. Each is a mean over steps."""

import torch
from torch import Tensor

from asyncrl.algos.batch import Batch, Steps
from asyncrl.algos.policy import Policy
from asyncrl.algos.returns import vtrace


def standardised(x: Tensor) -> Tensor:
    return (x - x.mean()) / (x.std(correction=0) + 1e-8)


def actor_critic_loss(
    policy: Policy,
    batch: Batch,
    *,
    off_policy: bool,
    lam: float,
    value_weight: float,
    entropy_weight: float,
    normalize_advantages: bool,
) -> Tensor:
    """A3C (Mnih et al. 2016); with `off_policy`, IMPALA, which corrects for the lag of the acting policy."""
    log_probs, values, penalty = batch.steps.evaluate(policy, entropy_weight)
    log_ratios = log_probs.detach() - batch.log_probs if off_policy else None
    targets, advantages = vtrace(
        batch.rewards, batch.discounts, values, batch.bootstrap, log_ratios=log_ratios, lam=lam
    )
    if normalize_advantages:
        advantages = standardised(advantages)
    return (value_weight * (values - targets).square() - log_probs * advantages).mean() + penalty


@torch.no_grad()
def ppo_targets(policy: Policy, batch: Batch, *, lam: float, normalize_advantages: bool) -> list[Tensor]:
    """The log-probabilities to stay near, the value targets and the advantages, each [T, B].

    The data comes from older weights. V-trace corrects for that, and clipping is about the present weights, so lag
    does not use up the trust region (the decoupled objective of Hilton et al. 2021).
    """
    log_probs, values, _ = batch.steps.evaluate(policy)
    targets, advantages = vtrace(
        batch.rewards, batch.discounts, values, batch.bootstrap, log_ratios=log_probs - batch.log_probs, lam=lam
    )
    return [log_probs, targets, standardised(advantages) if normalize_advantages else advantages]


def ppo_loss(
    policy: Policy,
    steps: Steps,
    anchor: Tensor,
    targets: Tensor,
    advantages: Tensor,
    *,
    clip: float,
    value_weight: float,
    entropy_weight: float,
) -> Tensor:
    """The clipped objective of Schulman et al. 2017."""
    log_probs, values, penalty = steps.evaluate(policy, entropy_weight)
    ratios = (log_probs - anchor).exp()
    gain = torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
    return (value_weight * (values - targets).square() - gain).mean() + penalty
