"""A policy's whole pass without gradients, with no call of torch between the observation and the heads' outputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.nets.encoders import Encoder, State
from asyncrl.nets.layers import CNN, MLP
from asyncrl.nets.memory import LSTM
from asyncrl.nets.native import _cnet, can_read
from asyncrl.nets.native._clstm import Sequence
from asyncrl.nets.native.passes import Chain, rows_of
from asyncrl.nets.native.recurrence import fitting_weights
from asyncrl.nets.native.stack import is_untouched, plan_sequence
from asyncrl.nets.normalizers import ObsNormalizer


class Inference:
    def __init__(self, normalizer: ObsNormalizer, cnns: list[Chain], lstm: list[Tensor], heads: list[Chain]) -> None:
        self.normalizer = normalizer
        self.cnns = cnns
        self.heads = heads
        self.lstm = [rows_of(weight) for weight in lstm]
        self.params = [*lstm, *(param for chain in (*cnns, *heads) for param in chain.params)]

    def __call__(self, obs: Tensor, state: State) -> tuple[Tensor, State]:
        rows = self.features(self.normalizer.standardise(obs))
        if state is not None:
            after = Sequence(rows[None], np.zeros((1, len(rows)), bool), state.numpy(), self.lstm).after[0]
            rows = np.concatenate([rows, after[:, : after.shape[1] // 2]], 1)
            state = torch.from_numpy(after)
        return torch.from_numpy(self.outputs(rows)), state

    def features(self, standardised: np.ndarray) -> np.ndarray:
        return self.cnns[0].outputs(standardised) if self.cnns else standardised

    def outputs(self, features: np.ndarray) -> np.ndarray:
        outputs = self.heads[0].outputs(features)
        if len(self.heads) > 1:
            _cnet.duel(outputs, self.heads[1].outputs(features))
        return outputs

    def takes(self, obs: Tensor, state: State) -> bool:
        if state is None or not self.lstm:
            return state is None and not self.lstm
        return can_read(state) and state.shape == (obs.numel() // self.normalizer.size, len(self.lstm[1]) // 2)


def whole_chain(stack: nn.Module, width: int) -> Chain | None:
    """Return None unless the kernel can run the whole stack in one call, on rows of this width."""
    if (type(stack) is not MLP and type(stack) is not CNN) or not is_untouched(stack):
        return None
    steps = plan_sequence(stack)
    fits = len(steps) == 1 and torch.Size(stack.input_shape).numel() == width
    return steps[0] if fits and isinstance(steps[0], Chain) else None


def whole_lstm(cell: nn.Module | None, width: int, steps: float) -> list[Tensor]:
    """Return the LSTM's weights, or none unless the kernel can read them in place and run it on rows of this width."""
    weights = fitting_weights(cell, width, steps) if type(cell) is LSTM and is_untouched(cell) else []
    return weights if all(x.is_contiguous() for x in weights) else []


def plan_inference(policy: Any) -> list[Inference]:
    """Plan nothing unless the observation is one array, and the kernel can run every layer."""
    encoder = policy.encoder
    heads = [policy.actor, policy.critic] if policy.head == "dueling" else [policy.actor]
    if type(encoder) is not Encoder or len(encoder.inputs) > 1:
        return []
    normalizer, cnns = encoder.inputs[0], list(encoder.cnns.values())
    if type(normalizer) is not ObsNormalizer or not normalizer.suits_kernel():
        return []
    if not all(map(is_untouched, [policy, encoder, normalizer])) or any(n > 1 for n, _ in encoder.layouts.values()):
        return []
    fronts = [whole_chain(cnn, normalizer.size) for cnn in cnns]
    width = fronts[0].shape.numel() if fronts and fronts[0] else normalizer.size
    lstm = whole_lstm(policy.lstm, width, 1)
    if policy.lstm is not None and not lstm:
        return []
    width += policy.state_size // 2
    chains = [chain for chain in (*fronts, *(whole_chain(head, width) for head in heads)) if chain]
    if len(chains) < len(cnns) + len(heads):
        return []
    return [Inference(normalizer, chains[: len(cnns)], lstm, chains[len(cnns) :])]
