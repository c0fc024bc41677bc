"""From raw observations to floats.

A space arrives as plain data, so that a checkpoint can hold it: {"kind": "Box", "shape": ..., "dtype": ..., "low":
..., "high": ...}, {"kind": "Discrete" | "MultiDiscrete" | "MultiBinary", "shape", "dtype", "counts", "starts"} or
{"kind": "Dict" | "Tuple", "parts": {key: space}}.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.algos import _cnet

Space = dict[str, Any]
CLIP = 10.0  # normalised observations stay within this many deviations


def leaves(space: Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Space]]:
    if "parts" not in space:
        yield path, space
    for key, part in space.get("parts", {}).items():
        yield from leaves(part, (*path, key))


def nested(space: Space, values: Iterator[Any]) -> Any:
    if "parts" not in space:
        return next(values)
    parts = {key: nested(part, values) for key, part in space["parts"].items()}
    return parts if space["kind"] == "Dict" else tuple(parts.values())


def image_shape(space: Space) -> tuple[tuple[int, int, int], bool] | None:
    """(rows, columns, channels) and whether the channels come first; None if the space is no image."""
    shape = tuple(space["shape"])
    if len(shape) == 2 and space["dtype"] == "uint8":
        shape = (1, *shape)
    if space["kind"] != "Box" or len(shape) != 3:
        return None
    first = shape[0] <= shape[2]
    rows, columns, channels = (*shape[1:], shape[0]) if first else shape
    return ((rows, columns, channels), first) if min(rows, columns) >= 8 else None


class Numbers(nn.Module):
    """Maps [N, ...] to [N, size] as (x - mean)·scale. Training sets the two if `adaptive`."""

    mean: Tensor
    scale: Tensor

    def __init__(self, space: Space, normalise: bool) -> None:
        super().__init__()
        self.shape, self.size, self.image = tuple(space["shape"]), math.prod(space["shape"]), image_shape(space)
        self.adaptive = normalise and space["kind"] == "Box"
        self.limit = CLIP if self.adaptive else math.inf
        self.native = False
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("scale", torch.full((self.size,), 1 / 255 if self.is_pixels(space) else 1.0))

    def is_pixels(self, space: Space) -> bool:
        return space["kind"] == "Box" and space["dtype"] == "uint8" and np.max(space["high"]) == 255

    def adapt(self, mean: np.ndarray, variance: np.ndarray) -> None:
        # A pixel that has hardly changed yet must not be amplified without bound when it does.
        floor = 0.1 * variance.mean() if self.image else 0.0
        self.mean.copy_(torch.from_numpy(mean))
        self.scale.copy_(torch.from_numpy(1 / np.sqrt(variance + floor + 1e-8)))

    def forward(self, x: Tensor) -> Tensor:
        if self.native:
            return torch.from_numpy(self.on_arrays()(x.numpy()))
        return ((x.reshape(-1, self.size).float() - self.mean) * self.scale).clamp(-self.limit, self.limit)

    def on_arrays(self) -> Any:
        mean, scale, limit = self.mean.numpy(), self.scale.numpy(), self.limit
        return lambda x: _cnet.standardise(x, mean, scale, limit)


class OneHot(nn.Module):
    """Maps [N, ...] Discrete or MultiDiscrete values to [N, size]."""

    source: Tensor
    value: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        counts = space["counts"]
        self.shape, self.size, self.image = tuple(space["shape"]), sum(counts), None
        values = [torch.arange(count) + start for count, start in zip(counts, space["starts"], strict=True)]
        self.register_buffer("source", torch.repeat_interleave(torch.tensor(counts)), persistent=False)
        self.register_buffer("value", torch.cat(values), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x.reshape(x.shape[0], -1).long()[:, self.source] == self.value).float()
