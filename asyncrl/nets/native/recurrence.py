"""An LSTM's whole sequence on the native kernel, as one step that autograd can go through."""

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.nets.blocks import lstm_states
from asyncrl.nets.native._clstm import Sequence
from asyncrl.nets.native.passes import rows_of

STEP_WEIGHTS = 1 << 17  # A pass transposes the weights, and torch's calls for one step cost as much as this many.


def fitting_weights(cell: nn.LSTMCell, width: int, steps: float) -> list[Tensor]:
    """Return the cell's four weights, or none unless the kernel should run them on `steps` inputs of this width."""
    weights, size = [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh], cell.hidden_size
    wanted = [(4 * size, width), (4 * size, size), (4 * size,), (4 * size,)]
    fits = all(x.shape == shape and x.dtype is torch.float32 for x, shape in zip(weights, wanted, strict=True))
    return weights if fits and 4 * size * (size + width) <= STEP_WEIGHTS * steps else []


class Recurrence:
    """Does `lstm_states`, for `Pass`."""

    keeps_output = False

    def __init__(self, first: Tensor, state: Tensor, *weights: Tensor) -> None:
        self.first = first
        self.state = state
        self.weights = weights

    def forward(self, rows: np.ndarray) -> tuple[np.ndarray, Sequence]:
        sequence = Sequence(rows, rows_of(self.first), rows_of(self.state), [rows_of(x) for x in self.weights])
        return sequence.after, sequence

    def backward(self, sequence: Sequence, grad: np.ndarray, to_input: bool, to_params: bool) -> list[Tensor | None]:
        dx, *others = map(torch.from_numpy, sequence.backward(grad, to_input))
        return [dx if to_input else None, *others]

    def in_torch(self, x: Tensor, *params: Tensor) -> Tensor:
        return lstm_states(x, self.first, *params)
