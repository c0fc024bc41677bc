"""Learners on one machine, whose tensors meet in shared memory."""

import pickle
import time
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.shared._csync import Words
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.devices.peers import Peers

T = TypeVar("T")
ALL_ROWS_BYTES = 8 << 20  # A tensor that is larger than a learner's row of this goes through in pieces.
ROW_BYTES = 1 << 20
SMALL_BYTES = 64 << 10  # Up to this much in all, every learner adds up every row, which saves one meeting.


class Diverged(Exception):
    """The learners have done different things, as code that decides by one learner's own numbers may make them."""


def meeting_place(learners: int) -> SharedArrays:
    """Rows come in two sets that take turns, so a learner may write its next tensor while others read its last."""
    row_words = min(ROW_BYTES, ALL_ROWS_BYTES // learners) // 64 * 8
    shapes = {"bell": 8, "sizes": (2, learners, 8), "rows": (2, learners, row_words), "sum": row_words}
    return SharedArrays({name: np.zeros(shape, np.int64) for name, shape in shapes.items()})


class SharedPeers(Peers):
    """Every learner adds the same numbers in the same order, so all of them get the same bits.

    A learner does not notice that another has gone. Their supervisor does, and ends them all.
    """

    shares_memory = True

    def __init__(self, place: SharedArrays, rank: int, spin: float) -> None:
        self.rank = rank
        self.size = place["rows"].shape[1]
        self._bell = Words(place["bell"])
        self._sizes = place["sizes"][:, :, 0]  # Each lies in a cache line of its own.
        self._rows = place["rows"]
        self._sum = place["sum"]
        self._spin = spin
        self._turn = 0

    def meet(self) -> None:
        start = time.perf_counter()
        self.meetings += 1
        self._bell.arrive(self.meetings * self.size, self._spin)
        self.waited += time.perf_counter() - start

    def _pieces(self, array: np.ndarray) -> list[np.ndarray]:
        length = self._sum.nbytes // array.itemsize
        return [array[start : start + length] for start in range(0, len(array), length)]

    def _exchange(self, piece: np.ndarray) -> np.ndarray:
        """Return every learner's piece as a row. The rows stay as they are until the exchange after the next."""
        rows = self._next_rows(piece.dtype)[:, : len(piece)]
        rows[self.rank] = piece
        self._meet_with(piece)
        return rows

    def _next_rows(self, dtype: np.dtype) -> np.ndarray:
        self._turn = 1 - self._turn
        return self._rows[self._turn].view(dtype)

    def _meet_with(self, array: np.ndarray) -> None:
        sizes = self._sizes[self._turn]
        sizes[self.rank] = mark = array.nbytes << 8 | array.dtype.num
        self.meet()
        if set(sizes.tolist()) != {mark}:
            raise Diverged("the learners have not made the same updates")

    def spread(self, tensor: Tensor, own: slice, wanted: slice) -> None:
        flat = tensor.numpy()
        length = self._rows[0].nbytes // flat.itemsize
        for start in range(0, len(flat), length):
            piece = flat[start : start + length]
            shared = self._next_rows(flat.dtype).reshape(-1)[: len(piece)]
            out, back = (slice(max(part.start - start, 0), max(part.stop - start, 0)) for part in (own, wanted))
            shared[out] = piece[out]
            self._meet_with(piece)
            piece[back] = shared[back]

    def sum(self, tensor: Tensor) -> Tensor:
        flat = tensor.contiguous()
        for piece in self._pieces(flat.numpy().reshape(-1)):
            rows = self._exchange(piece)
            if self.size == 2:
                np.add(rows[0], rows[1], out=piece)
            elif rows.size * rows.itemsize <= SMALL_BYTES:
                rows.sum(0, out=piece)
            else:  # Each learner adds up its own share of the columns, so its work does not grow with their number.
                total = self._sum.view(piece.dtype)[: len(piece)]
                share = slice(len(piece) * self.rank // self.size, len(piece) * (self.rank + 1) // self.size)
                rows[:, share].sum(0, out=total[share])
                self.meet()
                piece[:] = total
        return tensor if flat is tensor else tensor.copy_(flat)

    def total(self, number: int) -> int:
        return int(self._exchange(np.array([number], np.int64)).sum())

    def gather(self, value: T) -> list[T]:
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = self._exchange(np.array([len(data)], np.uint64)).max()
        rows = self.gather_tensor(torch.from_numpy(np.pad(data, (0, int(longest) - len(data)))))
        return [pickle.loads(row.numpy().data) for row in rows]

    def gather_tensor(self, tensor: Tensor) -> list[Tensor]:
        pieces = [self._exchange(piece).copy() for piece in self._pieces(tensor.numpy().reshape(-1))]
        return list(torch.from_numpy(np.concatenate(pieces, 1)).view(self.size, *tensor.shape))
