"""One learner's share of a policy's samples, and the weights that make the learners together learn as one would."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from asyncrl.devices.peers import Peers


class Portion(NamedTuple):
    """One learner's portion of a batch."""

    share: "Share"
    weight: Tensor | float  # Its mean loss counts this many times, which is 1 if it has just its share of the steps.
    total: Tensor | int  # The number of steps in all the portions, or 1 if there are none.


@dataclass(frozen=True)
class Share:
    """Each of the `peers` fills its own number of `columns` in a rollout.

    Learners divide one run's batches between them. Ranks do not: each adds an equal batch of its own.
    """

    peers: Peers
    columns: tuple[int, ...]

    @property
    def divides(self) -> bool:
        return self.peers.shares_memory and self.peers.size > 1

    @property
    def fraction(self) -> float:
        return self.columns[self.peers.rank] / sum(self.columns)

    @property
    def first_column(self) -> int:
        return sum(self.columns[: self.peers.rank])

    @property
    def copies(self) -> int:
        """The number of whole batches that the peers learn from at once."""
        return 1 if self.divides else self.peers.size

    def average(self, tensor: Tensor) -> Tensor:
        """Average over the peers in place, with each of them weighted by its share."""
        return tensor if self.peers.size == 1 else self.peers.sum(tensor.mul_(self.fraction))

    def total(self, count: int, dealt: Tensor | None) -> int:
        """Add up the peers' `count` steps. If those are all that they were `dealt`, they need not meet for it."""
        return getattr(dealt, "total_steps", 0) or self.peers.total(count)

    def portion(self, count: Tensor | int, dealt: Tensor | None = None) -> Portion:
        """Weigh this learner's `count` steps of a batch against the others'. Each of the peers must call it."""
        if isinstance(count, Tensor) and not self.divides:  # It may be on a GPU, which must not be waited for.
            totals = self.peers.sum(count.clone()).clamp(min=1)
            return Portion(self, count / (totals * self.fraction), totals)
        count = int(count)
        total = max(self.total(count, dealt) if self.divides else count * self.peers.size, 1)
        return Portion(self, count / (total * self.fraction), total)

    def part_of(self, count: int) -> int:
        """Return this learner's part of `count` samples. Each learner has at least one, and the parts add up."""
        if not self.divides:
            return count
        if (spare := count - self.peers.size) < 0:
            raise ValueError(f"{self.peers.size} learners cannot divide a batch of {count}: lower learners")
        start, whole = self.first_column, sum(self.columns)
        return 1 + spare * (start + self.columns[self.peers.rank]) // whole - spare * start // whole

    def deal_steps(self, length: int, minibatches: int) -> tuple[Tensor, ...]:
        """Shuffle this learner's steps into its portions of the minibatches that one learner would make.

        The steps are dealt like cards, and each learner goes on where the one before it stopped.
        """
        minibatches = min(minibatches, length * sum(self.columns))
        order = torch.randperm(length * self.columns[self.peers.rank])
        dealt = length * self.first_column
        parts = tuple(order[(index - dealt) % minibatches :: minibatches] for index in range(minibatches))
        for index, part in enumerate(parts):
            vars(part)["total_steps"] = len(range(index, length * sum(self.columns), minibatches))
        return parts

    def deal_columns(self, minibatches: int) -> tuple[Tensor, ...]:
        """Do likewise with whole columns. A learner has few of those, so all follow the first one's order."""
        order = self.peers.gather_tensor(torch.randperm(sum(self.columns)))[0] - self.first_column
        own = self.columns[self.peers.rank]
        return tuple(part[(part >= 0) & (part < own)] for part in order.tensor_split(min(minibatches, len(order))))
