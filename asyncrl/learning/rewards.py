"""What happens to a rollout's rewards before any algorithm sees them, in this order:

1. `clip_rewards` clips each reward to ±1.
2. `normalize_returns` divides the rewards by the root mean square of the discounted return.
"""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.rollout import Rollout, rounds
from asyncrl.devices.device import Placement
from asyncrl.learning.batch import Batch
from asyncrl.learning.returns import discounted_sums
from asyncrl.nets.normalizers import RewardNormalizer
from asyncrl.settings.schema import RewardConfig

Array = TypeVar("Array", Tensor, np.ndarray)


class Rewards:
    def __init__(self, config: RewardConfig, placement: Placement) -> None:
        self.config = config
        self.gamma = config.gamma
        self.normalizer = RewardNormalizer(config.normalize_returns)
        self.as_gymnasium = False  # Its NormalizeReward drops the running return only at a step that terminates.
        self._placement = placement
        # Each slot's episode has this discounted return so far. The last entry takes what is not to be kept.
        self._returns = torch.zeros(placement.slots + 1, dtype=torch.float64, device=placement.device.place)

    def prepare(self, batch: Batch, rollout: Rollout) -> Batch:
        rewards = self.clipped(batch.rewards)
        if self.config.normalize_returns:
            # Each row has the slots of one round of columns, and the spare one for the other columns.
            spans = rounds(rollout)
            by_round = np.full((len(spans), len(rollout.slots)), self._placement.slots)
            for row, span in zip(by_round, spans, strict=True):
                row[span] = rollout.slots[span]
            device = self._placement.device
            first = batch.discounts == 0 if self.as_gymnasium else batch.first
            rewards = device.call(self._normalized, rewards, first, batch.present, *device.upload([by_round]))
        return batch._replace(rewards=rewards)

    def clipped(self, rewards: Array) -> Array:
        return rewards.clip(-1, 1) if self.config.clip_rewards else rewards

    def _normalized(self, rewards: Tensor, first: Tensor, present: Tensor | None, by_round: Tensor) -> Tensor:
        """The running return is R[t] = r[t] + gamma·R[t - 1], and starts again with each episode."""
        carry = (~first).double().mul_(self.gamma)
        if present is not None:
            carry = torch.where(present, carry, 1)
        before = torch.zeros_like(carry[0])
        for slots in by_round:  # A slot's second column goes on from its first.
            before = torch.where(slots < self._placement.slots, self._returns[slots], before)
            sums = rewards.double()
            sums[0].addcmul_(carry[0], before)
            returns = discounted_sums(sums.flip(0), carry.flip(0))  # The newest step comes first.
            self._returns.index_copy_(0, slots, returns[0])
        moments = self.normalizer.moments(returns, None if present is None else present.flip(0))
        for each in self._placement.peers.gather_tensor(moments):
            self.normalizer.merge(each)
        return self.normalizer(rewards)
