"""What a replay memory's samplers yield: single transitions, or sequences."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import Policy, State


class Transitions(NamedTuple):
    """N sampled transitions. The target for each is `rewards + discounts × value(next_obs)`.

    Attributes:
        obs: A list with a tensor for each leaf of the raw observations, and then the action mask if there is one.
        actions: The [N, K] raw actions.
        rewards: The [N] discounted sums of up to `n_step` rewards.
        discounts: The [N] discounts: gamma to the power of those steps, or 0 after a termination.
        next_obs: The observations that many steps later. At a truncation it is the true last observation.
        weights: The [N] importance weights, which are 1, or near it on several learners, unless the replay is
            prioritised.
    """

    obs: Obs
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_obs: Obs
    weights: Tensor

    def mean(self, x: Tensor) -> Tensor:
        """Return the plain mean, so that one loss can serve these and `Sequences`.

        Args:
            x: One number for each row.
        """
        return x.mean()


class BurnIn(NamedTuple):
    """The K steps before each of B sequences, with the state that acted on the first of them."""

    obs: Obs
    state: Tensor
    first: Tensor
    usable: Tensor  # [B]: they are all there, and the sequence carries their episode on.


class Sequences(NamedTuple):
    """B sampled stretches of one slot's history, each of T rows, which run on across the ends of episodes.

    A row that is `present` is a step, and the row after it has its next observation. The other rows hold only such an
    observation: the one that ends the sequence, or the true last one of a truncated episode.

    Attributes:
        obs: A list with a [T, B, ...] tensor for each leaf of the raw observations, and then the action mask if any.
        actions: The [T, B, K] raw actions.
        rewards: The [T, B] rewards, each of one step.
        discounts: The [T, B] discounts: gamma, or 0 where an episode terminated.
        first: The [T, B] flags of the rows after the first at which a new episode begins.
        present: The [T, B] flags of the rows that are steps.
        weights: The [T, B] weights: 0 where a row is no step, and otherwise its sequence's importance weight.
        state: The memory's [B, ...] state when it acted on the first row, or None without a memory.
        extras: The [T, B, ...] tensors that `act` recorded.
        n_step: The most rewards that `targets` sums.
        burn_in: The steps before the first row, for `features`, or None.
    """

    obs: Obs
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    first: Tensor
    present: Tensor
    weights: Tensor
    state: State
    extras: dict[str, Tensor]
    n_step: int
    burn_in: BurnIn | None = None

    def features(self, policy: Policy) -> Tensor:
        """Return the [T·B, features] of all the rows.

        The stored state came from older weights, so a memory first goes through the burn-in, without gradients.

        Args:
            policy: The algorithm's policy, or its target network.
        """
        state: Any = self.state
        if self.burn_in:
            with torch.no_grad():
                renewed: Any = policy.features(*self.burn_in[:3])[1]
            state = torch.where(self.burn_in.usable[:, None], renewed, state)
        return policy.features(self.obs, state, self.first)[0]

    def targets(self, values: Tensor) -> Tensor:
        """Return the [T, B] n-step targets. Those near the end of a sequence or an episode sum fewer rewards.

        Args:
            values: The value of each row's observation.
        """
        targets = values = values.view(self.rewards.shape)
        for _ in range(min(self.n_step, len(values) - 1)):
            ahead = torch.addcmul(self.rewards, self.discounts, targets.roll(-1, 0))
            targets = torch.where(self.present, ahead, values)
        return targets

    def mean(self, x: Tensor) -> Tensor:
        """Return the mean over the rows that are steps.

        Args:
            x: One number for each row.
        """
        return torch.where(self.present.view(x.shape), x, 0).sum() / self.present.sum()
