"""What happens to a rollout's rewards and discounts before any algorithm sees them, in this order:

1. `clip_rewards` clips each reward to ±1.
2. `horizon` lowers the discount to suit the length of the episodes.
3. `normalize_returns` divides the rewards by the root mean square of the discounted return.
"""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.rollout import Rollout
from asyncrl.devices.device import Placement
from asyncrl.learning.batch import Batch
from asyncrl.learning.returns import discounted_sums
from asyncrl.nets.normalizers import RewardNormalizer
from asyncrl.settings.schema import RewardConfig

Array = TypeVar("Array", Tensor, np.ndarray)
LEAST_GAMMA = 0.9  # `horizon` never takes the discount below this.
LENGTH_DECAY = 0.9  # Each rollout leaves the earlier ones this much weight in the mean episode length.


class Rewards:
    def __init__(self, config: RewardConfig, placement: Placement) -> None:
        self.config = config
        self.gamma = config.gamma
        self.adapted_gamma = config.gamma
        self.normalizer = RewardNormalizer(config.normalize_returns)
        self._placement = placement
        self._recent_ends = 0.0
        self._recent_steps = 0.0
        # Each slot's episode has this discounted return so far.
        self._returns = torch.zeros(placement.slots, dtype=torch.float64, device=placement.device.place)

    def prepare(self, batch: Batch, rollout: Rollout) -> Batch:
        rewards, discounts = self.clipped(batch.rewards), batch.discounts
        if self.config.horizon:
            self._adapt_gamma(rollout)
            discounts = discounts.sign() * self.adapted_gamma
        if self.config.normalize_returns:
            rewards = self._placement.device.call(self._normalized, rewards, batch.first, batch.present)
        return batch._replace(rewards=rewards, discounts=discounts)

    def clipped(self, rewards: Array) -> Array:
        return rewards.clip(-1, 1) if self.config.clip_rewards else rewards

    def _adapt_gamma(self, rollout: Rollout) -> None:
        """A discount that looks far beyond an episode's end hides the gain of finishing sooner in the noise."""
        peers = self._placement.peers
        ends = peers.total(int(np.count_nonzero(rollout.terminated | rollout.truncated)))
        steps = peers.total(int(np.count_nonzero(rollout.present)))
        self._recent_ends = LENGTH_DECAY * self._recent_ends + ends
        self._recent_steps = LENGTH_DECAY * self._recent_steps + steps
        gamma = 1 - self._recent_ends / max(self._recent_steps, 1) / self.config.horizon
        self.adapted_gamma = min(max(gamma, LEAST_GAMMA), self.gamma)

    def _normalized(self, rewards: Tensor, first: Tensor, present: Tensor | None) -> Tensor:
        """The running return is R[t] = r[t] + gamma·R[t - 1], and starts again with each episode."""
        carry = (~first).double().mul_(self.gamma)
        if present is not None:
            carry = torch.where(present, carry, 1)
        sums = rewards.double()
        sums[0].addcmul_(carry[0], self._returns)
        returns = discounted_sums(sums.flip(0), carry.flip(0))  # The newest step comes first.
        self._returns.copy_(returns[0])
        moments = self.normalizer.moments(returns, None if present is None else present.flip(0))
        for each in self._placement.peers.gather_tensor(moments):
            self.normalizer.merge(each)
        return self.normalizer(rewards)
