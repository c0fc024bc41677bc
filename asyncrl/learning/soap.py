"""SOAP (Vyas et al. 2024): Adam on each weight matrix's gradient, in the eigenbasis of that gradient's covariance.

A network's inputs and features are correlated, so in the weights' own basis a few directions hide the others from Adam.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.devices.peers import Peers

BETA2 = 0.99  # The squares and the covariances decay by this. The bases move, so an older gradient says little.
PERIOD = 40  # By default, at least this many updates pass between two eigendecompositions.
SAMPLES = 25  # The covariances take in at least this many of a period's gradients, evenly spaced.
LONGEST = 512  # A longer side keeps its own basis, since the decomposition takes the cube of its length.
ADAMS_COST = 16  # Adam's work on one weight takes as long as a rotation by a basis of this length.


class Matrix(NamedTuple):
    """A weight matrix as it lies in flat memory, row by row."""

    offset: int
    shape: tuple[int, int]
    bases: dict[int, int]  # For each axis that is rotated, the number of its basis among all of the optimizer's.

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.shape[0] * self.shape[1])

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.span].view(self.shape)


def matrices(params: Sequence[Tensor], most_outputs: int) -> Iterator[Matrix]:
    """A parameter counts as a matrix of its outputs, on its first axis, by all the other axes.

    An ensemble's counts as one matrix for each member, which has its inputs first.
    """
    offset, numbers = 0, count()
    for param in params:
        has_members = getattr(param, "has_members", False)
        limits = (LONGEST, most_outputs) if has_members else (most_outputs, LONGEST)
        for each in param.detach().squeeze(1) if has_members else [param]:
            if each.ndim > 1 and each.numel():
                lengths = len(each), each.numel() // len(each)
                axes = (1, 0) if torch.empty_like(each).stride(0) == 1 else (0, 1)
                bases = {axes[side]: next(numbers) for side in (0, 1) if 1 < lengths[side] <= limits[side]}
                if bases:
                    yield Matrix(offset, (lengths[axes[0]], lengths[axes[1]]), bases)
            offset += each.numel()


def span_of(all_matrices: Sequence[Matrix], size: int, peers: Peers) -> slice:
    """Return a learner's part of `size` weights. The parts cost about the same, and none ends within a matrix's row."""
    if peers.size == 1:
        return slice(0, size)
    costs, starts = np.full(size, ADAMS_COST), np.arange(size + 1)
    for matrix in all_matrices:
        costs[matrix.span] += sum(matrix.shape[axis] for axis in matrix.bases)
        starts[matrix.span] -= (starts[matrix.span] - matrix.offset) % matrix.shape[1]
    before = np.concatenate([[0], costs.cumsum()])
    return slice(
        *starts[before.searchsorted(before[-1] * np.array([peers.rank, peers.rank + 1]) // peers.size)].tolist()
    )


def eigenvectors(covariances: Sequence[Tensor], threads: int) -> list[Tensor]:
    torch.set_num_threads(threads)  # A new thread would otherwise take every core.
    return [torch.linalg.eigh(x).eigenvectors.hardshrink(1e-12).float() for x in covariances]


def _multiply(products: Iterable[tuple[Any, Any, Tensor]]) -> None:
    for left, right, result in products:
        torch.mm(left, right, out=result)


class Band:
    """The `rows` of one rotated matrix that fall to a learner, with the views that its products read and write."""

    def __init__(self, matrix: Matrix, rows: slice, owner: "Eigenbases") -> None:
        self.matrix = matrix
        left, right = (owner.bases[matrix.bases[axis]] if axis in matrix.bases else None for axis in (0, 1))
        grad, whole = matrix.of(owner.grads), matrix.of(owner.rotated)
        rotated, step = whole[rows], matrix.of(owner.step)[rows]
        # Each product is (left factor, right factor, result).
        if left is None:
            self.there = [(grad[rows], right, rotated)]
        elif right is None:
            self.there = [(left.T[rows], grad, rotated)]
        else:
            self.there = [(left.T[rows], grad, step), (step, right, rotated)]
        self.back_right = [] if right is None else [(step, right.T, rotated)]
        self.back_left = [] if left is None else [(left[rows], whole, step)]
        # Likewise, but the result is this band's share of the rows of a covariance.
        self.covariances = []
        for axis, number in matrix.bases.items():
            side = grad.T if axis else grad
            own = slice(*(row * len(side) // len(grad) for row in (rows.start, rows.stop)))
            self.covariances.append((side[own], side.T, owner.covariances[number][own]))


class Eigenbases:
    """Rotates an optimizer's flat `grads`, and adds the bases and the covariances to its `state`.

    Each of the `peers` takes one `span` of the weights, and keeps only that part of the state up to date.
    """

    def __init__(self, all_matrices: Sequence[Matrix], grads: Tensor, state: dict[str, Tensor], peers: Peers) -> None:
        self.grads = grads
        self.rotated, self.step = torch.zeros_like(grads), torch.zeros_like(grads)
        self.span = span_of(all_matrices, len(grads), peers)
        self._own_grads, self.own_rotated, self.own_step = (x[self.span] for x in (grads, self.rotated, self.step))
        self.bases: list[Tensor] = []
        self.covariances: list[Tensor] = []
        for matrix in all_matrices:
            for axis, number in matrix.bases.items():
                self.bases.append(torch.eye(matrix.shape[axis], device=grads.device))
                self.covariances.append(torch.zeros_like(self.bases[-1]))
                state |= {f"axes{number}": self.bases[-1], f"covariance{number}": self.covariances[-1]}
        self._matrices = all_matrices
        self._moments = state["mean"], state["square"]
        self._peers = peers
        self._computed_at = 0
        self._coming: Future[list[Tensor]] | None = None
        self.bind()

    def bind(self) -> None:
        """Make the views of the state, as is needed again whenever that has moved."""
        self._bands = []
        for matrix in self._matrices:
            rows, columns = matrix.shape
            start, stop = (
                min(max((at - matrix.offset) // columns, 0), rows) for at in (self.span.start, self.span.stop)
            )
            if start < stop:
                self._bands.append(Band(matrix, slice(start, stop), self))
        spans = [band.matrix.span for band in self._bands] or [slice(0, 0)]
        self._reach = slice(spans[0].start, spans[-1].stop)

    def gather(self) -> None:
        """Give every learner the whole state. Each has zeros in the others' parts, so that a sum joins the parts."""
        if self._peers.size > 1:
            wholes = [*self._moments, *self.covariances]
            owns = [x[self.span] for x in self._moments] + [x for band in self._bands for *_, x in band.covariances]
            kept = [x.clone() for x in owns]
            torch._foreach_zero_(wholes)
            torch._foreach_copy_(owns, kept)
            self._sum(wholes)

    def _sum(self, tensors: list[Tensor]) -> None:
        if self._peers.size > 1 and tensors:
            sums = self._peers.sum(torch.cat([x.flatten() for x in tensors])).split([x.numel() for x in tensors])
            torch._foreach_copy_([x.view(-1) for x in tensors], sums)

    def project(self, updates: int | Tensor, period: int, scale: float = 1.0) -> None:
        """Fill the span of `rotated`. At some of the `updates`, add the gradients times `scale` to the covariances."""
        stride = max(period // SAMPLES, 1)
        share = (1 - BETA2**stride) * ((updates - 1) % stride == 0)
        self.own_rotated.copy_(self._own_grads)  # Whatever is in no matrix, such as a bias, stays as it is.
        for band in self._bands:
            _multiply(band.there)
            for left, right, covariance in band.covariances:
                if isinstance(share, Tensor):  # A CUDA graph does the same work every time.
                    covariance.lerp_(scale**2 * left @ right, share)
                elif share:
                    covariance.addmm_(left, right, beta=1 - share, alpha=share * scale**2)

    def project_back(self) -> Tensor:
        """Rotate the span of `step`, which Adam has filled, back into the weights' own basis, and return it."""
        self.own_rotated.copy_(self.own_step)
        _multiply(product for band in self._bands for product in band.back_right)
        self._peers.spread(self.rotated, self.span, self._reach)  # A rotation from the left mixes a matrix's rows.
        self.own_step.copy_(self.own_rotated)
        _multiply(product for band in self._bands for product in band.back_left)
        return self.own_step

    def refresh(self, updates: int, period: int) -> bool:
        """Take up the bases that the last call began to find, and begin anew if that is due. Tell if they have changed.

        A thread finds them while the updates go on. They come into use at the next call, however soon they are found,
        so a seed still repeats. In the first period they are due sooner, and are waited for.
        """
        changed = self._adopt()
        if updates - self._computed_at >= min(max(self._computed_at, 1), period):
            is_early, self._computed_at = self._computed_at < period, updates
            self.gather()
            for covariance in self.covariances:  # A dead unit's would decay into denormals, which can be slow.
                covariance.copy_(covariance.hardshrink(1e-30))
            own = [x.double() for x in self._dealt(self.covariances)]
            if self.grads.is_cpu:
                thread = ThreadPoolExecutor(1)
                self._coming = thread.submit(eigenvectors, own, torch.get_num_threads())
                thread.shutdown(wait=False)
            else:  # A thread's work on the device would break the capture of a graph.
                self._coming = Future()
                self._coming.set_result(eigenvectors(own, torch.get_num_threads()))
            changed |= is_early and self._adopt()
        return changed

    def _dealt(self, squares: list[Tensor]) -> list[Tensor]:
        """Return those of the matrices that this learner decomposes. They are dealt like cards, the largest first."""
        return sorted(squares, key=len, reverse=True)[self._peers.rank :: self._peers.size]

    def _adopt(self) -> bool:
        """Change to the bases that are coming, if any, and carry the moments over to them."""
        if not self._coming:
            return False
        found = [torch.zeros_like(x) for x in self.bases]
        for own, vectors in zip(self._dealt(found), self._coming.result(), strict=True):
            own.copy_(vectors)
        self._coming = None
        self._sum(found)
        self.gather()
        with torch.autocast(self.grads.device.type, enabled=False):
            for matrix in (band.matrix for band in self._bands):
                mean, square = (matrix.of(x) for x in self._moments)
                for axis, number in matrix.bases.items():
                    rotation = (found[number].T @ self.bases[number]).hardshrink(1e-12)
                    for moment, factor in ((mean, rotation), (square, rotation.square())):
                        moment.copy_(moment @ factor.T if axis else factor @ moment)
        for basis, new in zip(self.bases, found, strict=True):
            basis.copy_(new)
        return True

    def close(self) -> None:
        """Wait for the thread, so that none is alive at a later fork."""
        if self._coming:
            self._coming.exception()
