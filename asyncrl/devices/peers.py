"""The learners that train one agent together, as one of them sees the others."""

from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Peers:
    """This class is a learner that is alone, so every call hands back what it was given.

    With several learners, each of them must make the same calls in the same order.
    """

    rank = 0
    size = 1
    waited = 0.0  # It has waited this many seconds for the others.
    can_capture = False  # A CUDA graph can hold its collectives.
    shares_memory = False  # A meeting is so cheap that it pays to divide an optimizer's step.
    meetings = 0

    def agree(self, seed: int, timeout: float) -> int:
        """Return one of the learners' seeds, the same in all of them. This may come before `join`."""
        return seed

    def join(self, device: torch.device, timeout: float) -> None:
        """Connect to the others, once this process has forked its workers."""

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over the learners, in place."""
        return tensor

    def spread(self, tensor: Tensor, own: slice, wanted: slice) -> None:
        """Hand out the `own` part of a flat tensor, and take the `wanted` part from those that own it.

        Only learners that share memory divide a tensor so.
        """

    def meet(self) -> None:
        """Check that the others are still there. A graph's replay makes the meetings that its eager call made."""

    def gather(self, value: T) -> list[T]:
        """Return every learner's value, by rank."""
        return [value]

    def close(self, *, graceful: bool) -> None:
        """Disconnect. This comes before any wait for the device, where a collective may be queued that never ends."""

    def total(self, number: int) -> int:
        return number if self.size == 1 else int(self.sum(torch.tensor(number)))

    def gather_tensor(self, tensor: Tensor) -> list[Tensor]:
        if self.size == 1:
            return [tensor]
        rows = tensor.new_zeros(self.size, *tensor.shape)
        rows[self.rank] = tensor
        return list(self.sum(rows))
