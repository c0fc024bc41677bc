"""Single layers, and how their weights start."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

GAIN = math.sqrt(2)
NORM_EPS = 1e-5  # An ensemble's LayerNorm adds this to the variance.


def orthogonal(inputs: int, outputs: int, gain: float) -> Tensor:
    return nn.init.orthogonal_(torch.empty(inputs, outputs), gain)


def linear(inputs: int, outputs: int, gain: float = GAIN) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, device="meta")
    layer.weight = nn.Parameter(orthogonal(inputs, outputs, gain).T.contiguous())
    layer.bias = nn.Parameter(torch.zeros(outputs))
    return layer


class Conv(nn.Conv2d):
    """This convolution gives [N, rows, columns, channels], and takes the same unless `channels_first` is true."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, channels_first: bool) -> None:
        super().__init__(inputs, outputs, kernel, stride, device="meta")
        weight = orthogonal(kernel * kernel * inputs, outputs, GAIN)
        self.weight = nn.Parameter(weight.view(kernel, kernel, inputs, outputs).permute(3, 2, 0, 1).contiguous())
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.channels_first = channels_first

    def forward(self, x: Tensor) -> Tensor:
        if self.channels_first:
            x = x.permute(0, 2, 3, 1).contiguous()
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def stacked_mlps(activation: Callable[[Tensor], Tensor], layer_norm: bool, x: Tensor, *params: Tensor) -> Tensor:
    """Run several MLPs on one input. `params` alternates [copies, inputs, outputs] weights with their biases."""
    x = x.expand(len(params[0]), *x.shape)
    for depth in range(0, len(params), 2):
        if depth:
            x = activation(nn.functional.layer_norm(x, x.shape[-1:], eps=NORM_EPS) if layer_norm else x)
        x = torch.baddbmm(params[depth + 1], x, params[depth])
    return x


def lstm_states(x: Tensor, first: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
    """Return the [T, B, 2·size] h and c after each of T steps. `weights` are an LSTMCell's, in its order."""
    states = []
    for step, kept in zip(x, ~first[..., None], strict=True):
        state = torch.cat(torch.lstm_cell(step, (state * kept).chunk(2, 1), *weights), 1).float()
        states.append(state)
    return torch.stack(states)
