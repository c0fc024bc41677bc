"""SOAP (Vyas et al. 2024): Adam on each weight matrix's gradient, as seen along the axes in which it varies.

A network's inputs and features are correlated, so weight by weight a few directions hide all the others from Adam.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BETA2 = 0.99  # of the squares and the covariances: the axes move, so an older gradient says little
PERIOD = 40  # the least updates between two searches for the axes
LONGEST = 512  # a longer side keeps its own axes, since the search takes the cube of its length


class Side(NamedTuple):
    """The rows or the columns of a matrix that lies in flat memory, as the arguments of `as_strided`."""

    shape: tuple[int, int]
    strides: tuple[int, int]
    offset: int

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.offset :].as_strided(self.shape, self.strides)


def sides(params: Sequence[Tensor]) -> Iterator[Side]:
    """A parameter counts as a matrix of its first axis by all the others."""
    offset = 0
    for param in params:
        if param.ndim > 1 and param.numel():
            first, rest = len(param), param.numel() // len(param)
            strides = (1, first) if torch.empty_like(param).stride(0) == 1 else (rest, 1)
            both = Side((first, rest), strides, offset), Side((rest, first), strides[::-1], offset)
            yield from (side for side in both if 1 < side.shape[0] <= LONGEST)
        offset += param.numel()


def first_state(params: Sequence[Tensor]) -> dict[str, Tensor]:
    state = {}
    for index, side in enumerate(sides(params)):
        state[f"axes{index}"] = torch.eye(side.shape[0])
        state[f"covariance{index}"] = torch.zeros(side.shape[0], side.shape[0])
    return state


class Axes:
    """`state` is the optimizer's, with `first_state` in it. `grads` and `change` are flat, as its moments are."""

    def __init__(self, params: Sequence[Tensor], state: dict[str, Tensor], grads: Tensor, change: Tensor) -> None:
        self._state = state
        self._searched = 0
        self._sides = [
            (side, side.of(grads), side.of(change), state[f"axes{index}"], state[f"covariance{index}"])
            for index, side in enumerate(sides(params))
        ]

    def enter(self) -> None:
        """Notes the gradients, and turns them to the axes. Turning one side leaves the other's covariance as it is."""
        for _, grad, _, axes, covariance in self._sides:
            covariance.addmm_(grad, grad.T, beta=BETA2, alpha=1 - BETA2)
            grad.addmm_(axes.T, grad.clone(), beta=0)

    def leave(self) -> None:
        """Turns the change back."""
        for _, _, change, axes, _ in self._sides:
            change.addmm_(axes, change.clone(), beta=0)

    def search(self, updates: int) -> bool:
        """Finds the axes anew if that is due, and carries the moments over to them. A GPU is waited for."""
        if updates - self._searched < min(max(self._searched, 1), PERIOD):  # sooner at the start
            return False
        self._searched = updates
        for side, _, _, axes, covariance in self._sides:
            # A dead unit's entries would decay into denormals, which are slow on some processors.
            covariance.copy_(covariance.hardshrink(1e-30))
            found = torch.linalg.eigh(covariance.double()).eigenvectors.hardshrink(1e-12)
            turn = found.T @ axes.double()
            mean, square = side.of(self._state["mean"]), side.of(self._state["square"])
            mean.copy_(turn @ mean.double())
            square.copy_(turn.square() @ square.double())
            axes.copy_(found)
        return True
