"""Stacks of dense layers and convolutions.

A weight has torch's usual shape, but lies in memory as [inputs, outputs]. That is how the native kernel reads it, so
acting always sees the live weights with no repacking.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import count, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
GAIN = math.sqrt(2)


class Image(NamedTuple):
    rows: int
    columns: int
    channels: int
    channels_first: bool


def orthogonal(inputs: int, outputs: int, gain: float) -> Tensor:
    return nn.init.orthogonal_(torch.empty(inputs, outputs), gain)


def linear(inputs: int, outputs: int, gain: float = GAIN) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, device="meta")
    layer.weight = nn.Parameter(orthogonal(inputs, outputs, gain).T)
    layer.bias = nn.Parameter(torch.zeros(outputs))
    return layer


class Conv(nn.Conv2d):
    """Gives [N, rows, columns, channels], and takes the same unless `channels_first`."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, channels_first: bool) -> None:
        super().__init__(inputs, outputs, kernel, stride, device="meta")
        weight = orthogonal(kernel * kernel * inputs, outputs, GAIN)
        self.weight = nn.Parameter(weight.view(kernel, kernel, inputs, outputs).permute(3, 2, 0, 1))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.channels_first = channels_first

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last) if self.channels_first else x.permute(0, 3, 1, 2)
        return super().forward(x).permute(0, 2, 3, 1)


def activated(layer: nn.Module, width: int, activation: str, layer_norm: bool) -> list[nn.Module]:
    return [layer, *([nn.LayerNorm(width)] if layer_norm else []), ACTIVATIONS[activation]()]


def named(layers: Sequence[nn.Module]) -> OrderedDict[str, nn.Module]:
    """`layer0`, `relu0`, `layer1` and so on, so that a weight's name does not depend on what lies between them."""
    names: OrderedDict[str, nn.Module] = OrderedDict()
    for layer in layers:
        kind = "layer" if isinstance(layer, nn.Linear | Conv) else type(layer).__name__.lower()
        names[next(name for n in count() if (name := f"{kind}{n}") not in names)] = layer
    return names


class MLP(nn.Sequential):
    """Maps [N, sizes[0]] to [N, sizes[-1]]. The last layer is linear, and starts with a norm of `head_gain`."""

    def __init__(self, sizes: Sequence[int], activation: str, layer_norm: bool, head_gain: float) -> None:
        layers = []
        for inputs, outputs in pairwise(sizes[:-1]):
            layers += activated(linear(inputs, outputs), outputs, activation, layer_norm)
        super().__init__(named([*layers, linear(sizes[-2], sizes[-1], head_gain)]))
        self.input_shape: tuple[int, ...] = (sizes[0],)


class Ensemble(nn.Module):
    """`copies` independent MLPs, run as one batched product. Maps [N, sizes[0]] to [copies, N, sizes[-1]]."""

    def __init__(self, copies: int, sizes: Sequence[int], activation: str, layer_norm: bool, head_gain: float) -> None:
        super().__init__()
        gains = [GAIN] * (len(sizes) - 2) + [head_gain]
        self.weights = nn.ParameterList(
            torch.stack([orthogonal(*shape, gain) for _ in range(copies)])
            for shape, gain in zip(pairwise(sizes), gains, strict=True)
        )
        self.biases = nn.ParameterList(torch.zeros(copies, 1, size) for size in sizes[1:])
        self.activation = ACTIVATIONS[activation]()
        self.layer_norm = layer_norm

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(len(self.weights[0]), *x.shape)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if depth:
                x = self.activation(nn.functional.layer_norm(x, x.shape[-1:]) if self.layer_norm else x)
            x = torch.baddbmm(bias, x, weight)
        return x


def fitted(side: int, convs: Sequence[Sequence[int]]) -> tuple[int, int]:
    """The least side from `side` up for which no convolution leaves a remainder, and the side after the last one."""
    for _, kernel, stride in convs:
        side = -(-(side - kernel) // stride) + 1
    last = side
    for _, kernel, stride in reversed(convs):
        side = (side - 1) * stride + kernel
    return side, last


class CNN(nn.Sequential):
    """Maps [N, image] to [N, features].

    `convs` holds (channels, kernel, stride); those that the image is too small for are left out. It gets the border
    of zeros that the rest need to cover it, since a remainder would be a strip that the network never sees.
    """

    def __init__(self, image: Image, convs: Sequence[Sequence[int]], features: int, layer_norm: bool) -> None:
        while convs and fitted(min(image.rows, image.columns), convs)[1] < 2:
            convs = convs[:-1]
        rows, last_rows = fitted(image.rows, convs)
        columns, last_columns = fitted(image.columns, convs)
        border = [(extra + n) // 2 for extra in (columns - image.columns, rows - image.rows) for n in (0, 1)]
        sides = [*border, 0, 0] if image.channels_first else [0, 0, *border]
        layers: list[nn.Module] = [nn.ConstantPad3d(tuple(sides), 0)] if any(border) else []  # type: ignore[arg-type]
        channels = image.channels
        for depth, (width, kernel, stride) in enumerate(convs):
            conv = Conv(channels, width, kernel, stride, image.channels_first and depth == 0)
            layers += activated(conv, width, "relu", layer_norm)
            channels = width
        dense = linear(last_rows * last_columns * channels, features)
        super().__init__(named([*layers, nn.Flatten(), *activated(dense, features, "relu", layer_norm)]))
        self.input_shape: tuple[int, ...] = (image.channels, *image[:2]) if image.channels_first else image[:3]
