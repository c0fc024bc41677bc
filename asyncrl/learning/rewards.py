"""What happens to a rollout's rewards before any algorithm sees them, in this order:

1. `clip_rewards` clips each reward to ±1.
2. `normalize_returns` divides the rewards by the root mean square of the discounted return, which keeps values near 1.
"""

from typing import Literal, TypeVar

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
        # The running return starts again at the ends that `_value_ends` finds, or after each "episode". The
        # NormalizeReward of "gymnasium" starts it again only at a terminating step itself.
        self.restarts: Literal["value", "episode", "gymnasium"] = "value"
        self._lengths = np.zeros(placement.slots, np.int64)  # Each slot's episode has this many steps so far.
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
            flags = batch.discounts == 0 if self.restarts == "gymnasium" else batch.first
            if self.restarts == "value":
                (flags,) = device.upload([self._value_ends(rollout)])
            rewards = device.call(self._normalized, rewards, flags, batch.present, *device.upload([by_round]))
        return batch._replace(rewards=rewards)

    def clipped(self, rewards: Array) -> Array:
        return rewards.clip(-1, 1) if self.config.clip_rewards else rewards

    def _value_ends(self, rollout: Rollout) -> np.ndarray:
        """Flag the episodes' ends, but for time limits that come within half of the discount's horizon.

        A value goes on across a time limit, so the returns of short episodes would make it far larger than 1.
        """
        ends = rollout.terminated | rollout.truncated
        for span in rounds(rollout):
            slots = rollout.slots[span]
            steps = self._lengths[slots] + rollout.present[:, span].cumsum(0)
            last_ends = np.maximum.accumulate(steps * ends[:, span])
            self._lengths[slots] = steps[-1] - last_ends[-1]
            steps[1:] -= last_ends[:-1]
            ends[:, span] &= rollout.terminated[:, span] | (steps * (1 - self.gamma) >= 0.5)
        return ends

    def _normalized(self, rewards: Tensor, flags: Tensor, present: Tensor | None, by_round: Tensor) -> Tensor:
        """The running return is R[t] = r[t] + gamma·R[t - 1], and starts again at or after the `flags`."""
        carry = (~flags).double().mul_(self.gamma)
        if present is not None:
            carry = torch.where(present, carry, 1)
        last_carry = torch.ones_like(carry[0])
        if self.restarts == "value":  # Each step's factor applies to the step after it.
            carry, last_carry = torch.cat([last_carry[None], carry[:-1]]), carry[-1]
        before = torch.zeros_like(carry[0])
        for slots in by_round:  # A slot's second column goes on from its first.
            before = torch.where(slots < self._placement.slots, self._returns[slots], before)
            sums = rewards.double()
            sums[0].addcmul_(carry[0], before)
            returns = discounted_sums(sums.flip(0), carry.flip(0))  # The newest step comes first.
            self._returns.index_copy_(0, slots, returns[0] * last_carry)
        moments = self.normalizer.moments(returns, None if present is None else present.flip(0))
        self.normalizer.merge(*self._placement.peers.gather_tensor(moments))
        return self.normalizer(rewards)
