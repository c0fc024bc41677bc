"""Modules that keep a state from step to step.

Such a module has `initial_state()`, which gives one slot's state as a tree of tensors, and `forward(x, state, first)`,
which maps [T, B, ...] inputs to [T, B, features] and the state after them. Outside `nets`, a state is one [B, size]
tensor of floats, and an episode starts from zeros.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from asyncrl.nets.blocks import lstm_states
from asyncrl.nets.native import Accelerated, can_take
from asyncrl.nets.native.passes import Pass, rows_of
from asyncrl.nets.native.recurrence import Recurrence, fitting_weights


class LSTM(nn.LSTMCell, Accelerated):
    """Its state is h and c side by side. That is flat and starts at zero, so it needs no packing."""

    def initial_state(self) -> Tensor:
        return self.bias_hh.new_zeros(2 * self.hidden_size)

    def forward(self, x: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        params = state, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        if self.native and can_take(x) and self._suits_kernel(x, state, first):
            step = Recurrence(first, *params)
            learns = torch.is_grad_enabled()
            states = Pass.apply(step, x, *params) if learns else torch.from_numpy(step.forward(rows_of(x))[0])
        else:
            states = lstm_states(x, first, *params)
        return states[..., : self.hidden_size], states[-1]

    def _suits_kernel(self, x: Tensor, state: Tensor, first: Tensor) -> bool:
        fits = x.ndim == 3 and first.shape == x.shape[:2] and state.shape == (x.shape[1], 2 * self.hidden_size)
        is_plain = (x.dtype, state.dtype, first.dtype) == (torch.float32, torch.float32, torch.bool)
        return fits and is_plain and torch.get_num_threads() == 1 and bool(fitting_weights(self, x.shape[2], len(x)))


def packed_size(module: Any) -> int:
    """Return the size of a module's packed state, or 0 if it keeps none. Its first number is 1 after any step."""
    if not hasattr(module, "initial_state"):
        return 0
    leaves = tree_leaves(module.initial_state())
    if not all(isinstance(x, Tensor) for x in leaves):
        raise TypeError("initial_state() must return a tensor, or tuples, lists and dicts of tensors")
    return 1 + sum(x.numel() for x in leaves)


def unroll_packed(module: Any, inputs: Any, packed: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Run a user's module from a packed state. Return its features, and its next state packed likewise."""
    initial, tree = tree_flatten(module.initial_state())
    blank = first[0] | (packed[:, 0] == 0)
    fresh = torch.cat([x.reshape(-1).to(packed) for x in initial])
    parts = torch.where(blank[:, None], fresh, packed[:, 1:]).split([x.numel() for x in initial], 1)
    state = [part.reshape(-1, *x.shape).to(x.dtype) for x, part in zip(initial, parts, strict=True)]
    result = module(inputs, tree_unflatten(state, tree), torch.cat([blank[None], first[1:]]))
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ValueError("a module that has initial_state must return (features, state)")
    after = tree.flatten_up_to(result[1])  # A dict's parts are found by their keys.
    if (found := [tuple(x.shape) for x in after]) != (wanted := [tuple(x.shape) for x in state]):
        raise ValueError(f"the module was given a state with the shapes {wanted}, and returned one with {found}")
    columns = [x.reshape(x.shape[0], -1).float() for x in after]
    return result[0], torch.cat([torch.ones_like(packed[:, :1]), *columns], 1)


def moves_of(first: Tensor, present: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Close the gaps that absent steps leave in [T, B] columns, so that a memory sees each move once.

    An absent step shows the observation of the move that is waiting for its outcome. Return, as indices into T·B rows,
    a step for each move and the move of each step, and then the moves that begin an episode.
    """
    length, slots = first.shape
    places = torch.arange(length * slots, device=first.device).view(length, slots)
    moves = present.cumsum(0) - present.long()
    steps = torch.zeros_like(moves).scatter_reduce(0, moves, places, "amax")
    begins = torch.zeros_like(moves).scatter_add(0, moves, first.long()) > 0
    return steps.flatten(), (moves * slots + places[0]).flatten(), begins
