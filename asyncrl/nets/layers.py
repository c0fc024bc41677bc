"""Stacks of dense layers and convolutions."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import count, pairwise

import torch
from torch import Tensor, nn

from asyncrl.core.spaces import Image
from asyncrl.nets.blocks import GAIN, Conv, linear, orthogonal, stacked_mlps
from asyncrl.nets.native import Accelerated
from asyncrl.nets.native.passes import from_memory_order, in_memory_order
from asyncrl.nets.native.stack import Kernel, plan_ensemble, plan_sequence, run_natively

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
}


def activated(layer: nn.Module, width: int, activation: str, layer_norm: bool) -> list[nn.Module]:
    return [layer, *([nn.LayerNorm(width)] if layer_norm else []), ACTIVATIONS[activation]()]


def named(layers: Sequence[nn.Module]) -> OrderedDict[str, nn.Module]:
    """Name them `layer0`, `relu0`, `layer1` and so on, so a weight's name does not depend on what lies between."""
    names: OrderedDict[str, nn.Module] = OrderedDict()
    for layer in layers:
        kind = "layer" if isinstance(layer, nn.Linear | Conv) else type(layer).__name__.lower()
        names[next(name for n in count() if (name := f"{kind}{n}") not in names)] = layer
    return names


def as_floats(x: Tensor, module: nn.Module) -> Tensor:
    """An env's raw values may be of any dtype, and take that of the module's weights."""
    return x if x.dtype is torch.float32 else x.to(next(module.parameters()).dtype)


class Stack(nn.Sequential, Accelerated):
    def __init__(self, layers: Sequence[nn.Module], input_shape: tuple[int, ...]) -> None:
        super().__init__(named(layers))
        self.input_shape = input_shape
        self.kernel = Kernel(plan_sequence)

    def lay_out(self, for_kernel: bool) -> None:
        """The kernel reads live weights as [inputs, outputs], and some of torch's utilities need them contiguous."""
        for weight in (x for layer in self if isinstance(layer, nn.Linear | Conv) for x in layer.parameters()):
            if not for_kernel:
                weight.data = weight.data.contiguous()
            elif weight.ndim in (2, 4):
                weight.data = from_memory_order(in_memory_order(weight).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            x = as_floats(x, self)
            y = run_natively(self, self.kernel, x) if self.native else None
            if y is not None:
                return y
        for layer in self:
            x = layer(x)
        return x


class MLP(Stack):
    """Maps [N, sizes[0]] to [N, sizes[-1]]. The last layer is linear, and starts with a norm of `head_gain`."""

    def __init__(self, sizes: Sequence[int], activation: str, layer_norm: bool, head_gain: float) -> None:
        layers = []
        for inputs, outputs in pairwise(sizes[:-1]):
            layers += activated(linear(inputs, outputs), outputs, activation, layer_norm)
        super().__init__([*layers, linear(sizes[-2], sizes[-1], head_gain)], (sizes[0],))


class Ensemble(Accelerated):
    """Runs `copies` independent MLPs as one batched product, from [N, sizes[0]] to [copies, N, sizes[-1]]."""

    def __init__(self, copies: int, sizes: Sequence[int], activation: str, layer_norm: bool, head_gain: float) -> None:
        super().__init__()
        gains = [GAIN] * (len(sizes) - 2) + [head_gain]
        self.weights = nn.ParameterList(
            torch.stack([orthogonal(*shape, gain) for _ in range(copies)])
            for shape, gain in zip(pairwise(sizes), gains, strict=True)
        )
        self.biases = nn.ParameterList(torch.zeros(copies, 1, size) for size in sizes[1:])
        for param in self.parameters():
            vars(param)["has_members"] = True  # SOAP must not mix one member's gradient into another's.
        self.activation = ACTIVATIONS[activation]()
        self.layer_norm = layer_norm
        self.input_shape = (sizes[0],)
        self.kernel = Kernel(plan_ensemble)

    def forward(self, x: Tensor) -> Tensor:
        x = as_floats(x, self)
        if self.native and (y := run_natively(self, self.kernel, x)) is not None:
            return y
        params = (param for pair in zip(self.weights, self.biases, strict=True) for param in pair)
        return stacked_mlps(self.activation, self.layer_norm, x, *params)


def fitted(side: int, convs: Sequence[Sequence[int]]) -> tuple[int, int]:
    """Return the least side from `side` up for which no convolution leaves a remainder, and the last output's side."""
    for _, kernel, stride in convs:
        side = math.ceil((side - kernel) / stride) + 1
    last = side
    for _, kernel, stride in reversed(convs):
        side = (side - 1) * stride + kernel
    return side, last


def unpadded(side: int, convs: Sequence[Sequence[int]]) -> int:
    """Return the last output's side if each convolution drops its remainder. Below 1, they do not fit."""
    for _, kernel, stride in convs:
        side = (side - kernel) // stride + 1
    return side


class CNN(Stack):
    """Maps [N, image] to [N, features].

    `convs` holds (channels, kernel, stride); with `pads`, those that the image is too small for are left out, and it
    gets the border of zeros that the rest need, since a remainder would be a strip that the network never sees.
    """

    def __init__(
        self, image: Image, convs: Sequence[Sequence[int]], features: int, layer_norm: bool, pads: bool = True
    ) -> None:
        while pads and convs and fitted(min(image.rows, image.columns), convs)[1] < 2:
            convs = convs[:-1]
        (rows, last_rows), (columns, last_columns) = (
            fitted(side, convs) if pads else (side, unpadded(side, convs)) for side in (image.rows, image.columns)
        )
        border = [(extra + n) // 2 for extra in (columns - image.columns, rows - image.rows) for n in (0, 1)]
        sides = [*border, 0, 0] if image.channels_first else [0, 0, *border]
        layers: list[nn.Module] = [nn.ConstantPad3d(tuple(sides), 0)] if any(border) else []  # type: ignore[arg-type]
        channels = image.channels
        for depth, (width, kernel, stride) in enumerate(convs):
            conv = Conv(channels, width, kernel, stride, image.channels_first and depth == 0)
            layers += activated(conv, width, "relu", layer_norm)
            channels = width
        dense = linear(last_rows * last_columns * channels, features)
        input_shape = (image.channels, image.rows, image.columns) if image.channels_first else image[:3]
        super().__init__([*layers, nn.Flatten(), *activated(dense, features, "relu", layer_norm)], input_shape)
        self.frames = image.frames
        self.channels_first = image.channels_first
        self._padded = rows, columns

    def places(self) -> Iterator[tuple[Tensor, int]]:
        """Yield each convolution's weight, with the number of places in an image at which it is applied."""
        sides: tuple[int, ...] = self._padded
        for conv in (layer for layer in self if isinstance(layer, Conv)):
            rows, columns = sides = tuple((side - conv.kernel_size[0]) // conv.stride[0] + 1 for side in sides)
            yield conv.weight, rows * columns


def multiplications(module: nn.Module, backward: bool) -> int:
    """Estimate those for one sample. Only the built-in convolutions are known to use a weight more than once."""
    uses = {x: places for each in module.modules() if isinstance(each, CNN) for x, places in each.places()}
    return sum(x.numel() * uses.get(x, 1) * (3 if backward and x.requires_grad else 1) for x in module.parameters())
