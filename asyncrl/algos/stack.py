"""Convolutions followed by dense layers, run either by torch or by the native kernel."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from asyncrl.algos import _cnet
from asyncrl.algos.native import NativePass

LINEAR, RELU, TANH = range(3)  # as in net.h
THREAD_WORK, THREAD_SAMPLES = 50_000_000, 16  # the least that repays a thread: multiplications, and samples


class Geometry(NamedTuple):
    """One layer. A dense layer is a 1×1 image with a kernel of 1."""

    rows: int
    columns: int
    channels: int
    channels_first: bool
    kernel: int
    stride: int
    width: int
    activation: int

    @property
    def multiplications(self) -> int:
        """For one sample."""
        places = math.prod((side - self.kernel) // self.stride + 1 for side in (self.rows, self.columns))
        return places * self.kernel**2 * self.channels * self.width

    def native(self) -> _cnet.Layer:
        index: np.ndarray = np.arange(self.rows * self.columns * self.channels)
        if self.channels_first:
            index = index.reshape(self.channels, self.rows, self.columns).transpose(1, 2, 0)
        else:
            index = index.reshape(self.rows, self.columns, self.channels)
        places = index[: self.rows - self.kernel + 1 : self.stride, : self.columns - self.kernel + 1 : self.stride, 0]
        patch = index[: self.kernel, : self.kernel]
        return _cnet.Layer(index.size, places.ravel(), patch.ravel(), self.width, self.activation)

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if self.rows == self.columns == 1:
            y = torch.addmm(bias, x, weight)
        else:
            if self.channels_first:
                x = x.reshape(-1, self.channels, self.rows, self.columns).contiguous(memory_format=torch.channels_last)
            else:
                x = x.reshape(-1, self.rows, self.columns, self.channels).permute(0, 3, 1, 2)
            weight = weight.view(self.kernel, self.kernel, self.channels, self.width).permute(3, 2, 0, 1)
            y = functional.conv2d(x, weight, bias, self.stride).permute(0, 2, 3, 1).flatten(1)
        return y.relu() if self.activation == RELU else y.tanh() if self.activation == TANH else y


@cache
def native_layers(geometry: tuple[Geometry, ...]) -> list[_cnet.Layer]:
    return [layer.native() for layer in geometry]


def fitted(side: int, convs: Sequence[Sequence[int]]) -> list[int]:
    """The side before each convolution and after the last, enlarged just enough that none leaves a remainder."""
    for _, kernel, stride in convs:
        side = -(-(side - kernel) // stride) + 1
    sides = [side]
    for _, kernel, stride in reversed(convs):
        sides.insert(0, (sides[0] - 1) * stride + kernel)
    return sides


class Stack(nn.Module):
    """Maps [N, inputs] to [N, outputs].

    `image` is (rows, columns, channels), and `convs` holds (channels, kernel, stride); those that the image is too
    small for are left out. It gets the border of zeros that they need to cover it, since a remainder would be a strip
    that the network never sees. With `head_gain`, the last of `widths` is linear. Weights are stored [inputs,
    outputs], as the kernel reads them, so that acting always sees the live ones with no repacking.
    """

    def __init__(
        self,
        image: tuple[int, int, int],
        widths: Sequence[int],
        activation: int,
        *,
        convs: Sequence[Sequence[int]] = (),
        channels_first: bool = False,
        head_gain: float | None = None,
    ) -> None:
        super().__init__()
        self.native = False  # training turns it on; a policy handed to the user is plain torch
        layers: list[Geometry] = []
        convs = list(convs)
        while convs and fitted(min(image[:2]), convs)[-1] < 2:
            convs.pop()
        rows, columns = (fitted(side, convs) for side in image[:2])
        extra = [
            ((sides[0] - side) // 2, (sides[0] - side + 1) // 2)
            for sides, side in ((rows, image[0]), (columns, image[1]))
        ]
        self.shape = (image[2], *image[:2]) if channels_first else image
        self.padding = [(0, 0), *extra] if channels_first else [*extra, (0, 0)]
        for index, (width, kernel, stride) in enumerate(convs):
            first = channels_first and not layers
            layers.append(Geometry(rows[index], columns[index], image[2], first, kernel, stride, width, activation))
            image = rows[index + 1], columns[index + 1], width
        for width in widths:
            layers.append(Geometry(1, 1, math.prod(image), False, 1, 1, width, activation))
            image = 1, 1, width
        if head_gain is not None:
            layers[-1] = layers[-1]._replace(activation=LINEAR)
        self.geometry, self.outputs = tuple(layers), math.prod(image)
        self.work = sum(layer.multiplications for layer in layers)
        for index, layer in enumerate(layers):
            weight = torch.empty(layer.kernel**2 * layer.channels, layer.width)
            nn.init.orthogonal_(weight, head_gain if head_gain and layer.activation == LINEAR else math.sqrt(2))
            self.register_parameter(f"weight{index}", nn.Parameter(weight))
            self.register_parameter(f"bias{index}", nn.Parameter(torch.zeros(layer.width)))

    def forward(self, x: Tensor) -> Tensor:
        params: list[Any] = list(self._parameters.values())
        if any(map(any, self.padding)):
            sides = [side for pair in reversed(self.padding) for side in pair]
            x = functional.pad(x.reshape(-1, *self.shape), sides).flatten(1)
        if self.native:
            threads = min(torch.get_num_threads(), len(x) * self.work // THREAD_WORK, len(x) // THREAD_SAMPLES)
            return NativePass.apply(native_layers(self.geometry), max(threads, 1), x, *params)
        for layer, weight, bias in zip(self.geometry, params[::2], params[1::2], strict=True):
            x = layer.apply(x, weight, bias)
        return x

    def on_arrays(self) -> Any:
        """The forward pass as a function of a float32 array. It follows in-place changes to the weights."""
        layers, params = native_layers(self.geometry), [param.detach().numpy() for param in self.parameters()]
        if not any(map(any, self.padding)):
            return lambda x: _cnet.forward(layers, params, x)[-1]
        padded = [side + sum(pair) for side, pair in zip(self.shape, self.padding, strict=True)]
        inside: Any = (
            ...,
            *(slice(start, start + side) for side, (start, _) in zip(self.shape, self.padding, strict=True)),
        )

        def forward(x: np.ndarray) -> np.ndarray:
            images = np.zeros((len(x), *padded), np.float32)
            images[inside] = x.reshape(-1, *self.shape)
            return _cnet.forward(layers, params, images)[-1]

        return forward
