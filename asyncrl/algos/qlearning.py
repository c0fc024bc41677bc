"""The value-based losses: the three of Mnih et al. 2016, and DQN."""

import torch
from torch import Tensor
from torch.nn import functional

from asyncrl.algos.batch import Batch
from asyncrl.algos.policy import Policy
from asyncrl.algos.returns import vtrace


def q_values(policy: Policy, obs: list[Tensor], mask: Tensor | None) -> Tensor:
    return policy.outputs(policy.encode(obs), mask)


def q_loss(policy: Policy, target: Policy, batch: Batch, *, algo: str) -> Tensor:
    """ "nstep-q" looks ahead to the rollout's end; "one-step-q" takes the next step's best action, and "sarsa"
    the action that was taken there."""
    steps, shape = batch.steps, batch.rewards.shape
    choices = steps.choices.flatten(0, 1)
    q = steps.outputs(policy, steps.features(policy)).gather(1, choices).view(shape)
    with torch.no_grad():
        if algo == "nstep-q":
            ahead = torch.zeros_like(q)  # with λ = 1 the values on the way cancel out
        else:
            frozen = steps.outputs(target, steps.features(target))
            ahead = (frozen.gather(1, choices) if algo == "sarsa" else frozen.amax(1)).view(shape)
        targets, _ = vtrace(batch.rewards, batch.discounts, ahead, batch.bootstrap, lam=float(algo == "nstep-q"))
    return functional.mse_loss(q, targets)


def dqn_loss(
    policy: Policy, obs: list[Tensor], mask: Tensor | None, choices: Tensor, targets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The importance-weighted Huber loss, and each transition's absolute error. Everything is [N, ...]."""
    q = q_values(policy, obs, mask).gather(1, choices)[:, 0]
    return (weights * functional.huber_loss(q, targets, reduction="none")).mean(), (q.detach() - targets).abs()


def next_values(frozen: Tensor, online: Tensor | None) -> Tensor:
    """[N], from the target network's Q-values. Double DQN lets the `online` network choose the action."""
    return frozen.amax(1) if online is None else frozen.gather(1, online.argmax(1, keepdim=True))[:, 0]
