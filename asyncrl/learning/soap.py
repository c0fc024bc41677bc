"""SOAP (Vyas et al. 2024): Adam on each weight matrix's gradient, in the eigenbasis of that gradient's covariance.

A network's inputs and features are correlated, so in the weights' own basis a few directions hide the others from Adam.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asyncrl.devices.peers import Peers

BETA2 = 0.99  # The squares and the covariances decay by this. The bases move, so an older gradient says little.
PERIOD = 40  # By default, at least this many updates pass between two eigendecompositions.
SAMPLES = 25  # The covariances take in at least this many of a period's gradients, evenly spaced.
LONGEST = 512  # A longer side keeps its own basis, since the decomposition takes the cube of its length.


class Side(NamedTuple):
    """These arguments of `as_strided` give a matrix that lies in flat memory, or its transpose."""

    shape: tuple[int, int]
    strides: tuple[int, int]
    offset: int

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.offset :].as_strided(self.shape, self.strides)


def sides(params: Sequence[Tensor], most_outputs: int) -> Iterator[Side]:
    """A parameter counts as a matrix of its outputs, on its first axis, by all the other axes.

    An ensemble's counts as one matrix for each member, which has its inputs first.
    """
    offset = 0
    for param in params:
        has_members = getattr(param, "has_members", False)
        limits = (LONGEST, most_outputs) if has_members else (most_outputs, LONGEST)
        for matrix in param.detach().squeeze(1) if has_members else [param]:
            if matrix.ndim > 1 and matrix.numel():
                first, rest = len(matrix), matrix.numel() // len(matrix)
                strides = (1, first) if torch.empty_like(matrix).stride(0) == 1 else (rest, 1)
                both = Side((first, rest), strides, offset), Side((rest, first), strides[::-1], offset)
                yield from (side for side, limit in zip(both, limits, strict=True) if 1 < side.shape[0] <= limit)
            offset += matrix.numel()


def owners(all_sides: Sequence[Side], learners: int) -> dict[int, int]:
    """Returns a learner for the matrix at each offset. The dearest go first, each to whoever has the least work."""
    costs: Counter[int] = Counter()
    for side in all_sides:
        costs[side.offset] += side.shape[0] ** 2 * (side.shape[0] + side.shape[1])
    work = [0] * learners
    found = {}
    for offset, cost in costs.most_common():
        found[offset] = work.index(min(work))
        work[found[offset]] += cost
    return found


class Eigenbases:
    """`grads`, `mean` and `square` are the optimizer's flat tensors. `state` belongs in its checkpoint.

    The `peers` divide the matrices between them. Each keeps only the state of its own up to date, until `gather`.
    """

    def __init__(self, all_sides: Sequence[Side], grads: Tensor, mean: Tensor, square: Tensor, peers: Peers) -> None:
        self.change = torch.zeros_like(grads)
        self.state: dict[str, Tensor] = {}
        self._mean = mean
        self._square = square
        self._peers = peers
        self._computed_at = 0
        self._sides = []
        # Each weight has one owner among the peers. Whatever is in no matrix, such as a bias, falls to rank 0.
        self._is_own = torch.full_like(grads, peers.rank == 0, dtype=torch.bool)
        self._others_state: list[Tensor] = []
        owner_at = owners(all_sides, peers.size)
        for index, side in enumerate(all_sides):
            basis = self.state[f"axes{index}"] = torch.eye(side.shape[0], device=grads.device)
            covariance = self.state[f"covariance{index}"] = torch.zeros_like(basis)
            side.of(self._is_own).fill_(owner_at[side.offset] == peers.rank)
            if owner_at[side.offset] == peers.rank:
                self._sides.append((side, side.of(grads), side.of(self.change), basis, covariance))
            else:
                self._others_state += basis, covariance

    def gather(self) -> None:
        for tensor in self._others_state:
            tensor.zero_()
        for tensor in (self._mean.mul_(self._is_own), self._square.mul_(self._is_own), *self.state.values()):
            self._peers.sum(tensor)

    def project(self, updates: int | Tensor, period: int) -> None:
        """Rotates the gradients into the eigenbases, in place, and at some of the `updates` adds to the covariances.

        Rotating one side of a matrix leaves the other side's covariance as it is.
        """
        stride = max(period // SAMPLES, 1)
        share = (1 - BETA2**stride) * ((updates - 1) % stride == 0)
        for _, grad, _, basis, covariance in self._sides:
            if isinstance(share, Tensor):  # A CUDA graph does the same work every time.
                covariance.lerp_(grad @ grad.T, share)
            elif share:
                covariance.addmm_(grad, grad.T, beta=1 - share, alpha=share)
            grad.addmm_(basis.T, grad.clone(), beta=0)

    def project_back(self) -> Tensor:
        """Rotates `change`, which Adam has filled, back into the weights' own basis."""
        for _, _, change, basis, _ in self._sides:
            change.addmm_(basis, change.clone(), beta=0)
        return self.change if self._peers.size == 1 else self._peers.sum(self.change.mul_(self._is_own))

    def recompute(self, updates: int, period: int) -> bool:
        """Finds the eigenbases anew if that is due, and carries the moments over to them. This waits for a GPU."""
        if updates - self._computed_at < min(max(self._computed_at, 1), period):  # It is due sooner at the start.
            return False
        self._computed_at = updates
        for side, _, _, basis, covariance in self._sides:
            # A dead unit's entries would decay into denormals, which are slow on some processors.
            covariance.copy_(covariance.hardshrink(1e-30))
            found = torch.linalg.eigh(covariance.double()).eigenvectors.hardshrink(1e-12)
            rotation = found.T @ basis.double()
            mean, square = side.of(self._mean), side.of(self._square)
            mean.copy_(rotation @ mean.double())
            square.copy_(rotation.square() @ square.double())
            basis.copy_(found)
        return True
