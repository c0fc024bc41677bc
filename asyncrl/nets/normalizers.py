"""Running statistics that bring observations and rewards to unit size, whatever their scale and dtype."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.spaces import Leaf
from asyncrl.nets.native import Accelerated, _cnet, can_take

CLIP = 10.0  # Normalised rewards and scaled one-hots stay within this bound.
SETTLED = 1_000_000  # A starting policy's statistics weigh at least as much as this many observations.
SUMMABLE = (torch.uint8, torch.float32, torch.float64)  # The kernel takes the moments of these.


class Normalizer(Accelerated):
    """Keeps a running mean and variance of `size` values. A batch's *moments* are its count, means and variances."""

    count: Tensor
    mean: Tensor
    var: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        for name, shape in (("count", ()), ("mean", (size,)), ("var", (size,))):
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def moments(self, x: Tensor, present: Tensor | None) -> Tensor:
        """The moments are summed about one of the rows, so that a far offset is not lost to rounding."""
        if self.native and present is None and can_take(x) and x.dtype in SUMMABLE:
            return torch.from_numpy(_cnet.moments(np.ascontiguousarray(x.numpy()).reshape(-1, self.size)))
        x = x.reshape(-1, self.size).double()
        weights = x.new_ones(len(x)) if present is None else present.flatten().double()
        count = weights.sum(0, keepdim=True)
        weights = weights / count.clamp(min=1)
        origin = x.index_select(0, weights.argmax(0, keepdim=True))
        offsets = x - origin
        mean = weights @ offsets
        return torch.cat([count, origin[0] + mean, (weights @ offsets.square() - mean * mean).clamp(min=0)])

    def merge(self, *batches: Tensor) -> None:
        """Take in the moments of some batches by Chan's formula.

        The count is read first and written last, so Hogwild's races only lose a batch.
        """
        running = self.count, self.mean, self.var
        if self.native and can_take(batches[0]) and all(x.dtype is torch.float64 for x in running):
            arrays = [x.numpy() for x in running]
            for moments in batches:
                _cnet.merge(moments.numpy(), *arrays)
        else:
            for count, mean, var in (moments.split([1, self.size, self.size]) for moments in batches):
                total = self.count + count[0]
                share = count / total.clamp(min=1)
                self.var.lerp_(var + (1 - share) * (mean - self.mean).square(), share)
                self.mean.lerp_(mean, share)
                self.count.copy_(total)
        self.refresh()

    def refresh(self) -> None:
        raise NotImplementedError


def inverse_root(square: Tensor, dtype: torch.dtype) -> Tensor:
    """What has never varied gets 1. No epsilon is added, since that would drown a small signal."""
    return square.rsqrt().nan_to_num_(1, 1).clamp_(max=torch.finfo(dtype).max)


def can_standardise(x: Tensor) -> bool:
    return can_take(x) and not x.requires_grad and x.dtype is not torch.bfloat16


class ObsNormalizer(Normalizer):
    """Maps a leaf's [N, ...] values to [N, size] float32, as (x - shift)·scale. Training sets the two if `adaptive`.

    `floor` times the mean variance is added to each variance, so that a pixel that has hardly changed yet is not
    amplified without bound when it does.
    """

    shift: Tensor

    def __init__(self, leaf: Leaf, adaptive: bool, floor: float, limit: float) -> None:
        super().__init__(leaf.size)
        self.adaptive = adaptive
        self.floor = floor
        self.limit = limit if adaptive else math.inf
        dtype = torch.float32 if np.can_cast(leaf.dtype, np.float32) else torch.float64
        pixels = leaf.kind == "Box" and leaf.dtype == np.uint8 and leaf.high.max(initial=0) == 255
        self.register_buffer("shift", torch.zeros(leaf.size, dtype=dtype))
        self.register_buffer("scale", torch.full((leaf.size,), 1 / 255 if pixels else 1.0, dtype=dtype))

    def refresh(self) -> None:
        var = self.var + self.floor * self.var.mean() if self.floor else self.var
        self.shift.copy_(self.mean)
        self.scale.copy_(inverse_root(var, self.scale.dtype))

    def settle(self) -> None:
        """Take the present shift and scale for the statistics of many observations, so that new ones move them slowly.

        Weights that were fitted to these inputs, by cloning say, would be ruined if the next rollouts replaced them.
        """
        if self.count < SETTLED:
            floored = self.scale.double() ** -2
            self.var.copy_(floored - self.floor / (1 + self.floor) * floored.mean()).clamp_(min=0)
            self.mean.copy_(self.shift)
            self.count.fill_(SETTLED)

    def suits_kernel(self) -> bool:
        buffers: Any = self._buffers
        return buffers["shift"].dtype is buffers["scale"].dtype and buffers["scale"].dtype in SUMMABLE

    def standardise(self, x: Tensor) -> np.ndarray:
        """This is the native form of `forward`. It reads the buffers directly, since attribute access is slow."""
        buffers: Any = self._buffers
        return _cnet.standardise(x.numpy(), buffers["shift"].numpy(), buffers["scale"].numpy(), self.limit)

    def forward(self, x: Tensor) -> Tensor:
        if not self.size:
            return x.float()
        if self.native and can_standardise(x) and self.suits_kernel():
            return torch.from_numpy(self.standardise(x))
        x = x.reshape(-1, self.size).to(self.shift.dtype)
        return ((x - self.shift) * self.scale).clamp(-self.limit, self.limit).float()


class RewardNormalizer(Normalizer):
    """If `adaptive`, divides rewards by the root mean square of the discounted returns that it has merged."""

    about_mean = False  # If this is true, it divides by their standard deviation, as gymnasium's NormalizeReward does.

    def __init__(self, adaptive: bool) -> None:
        super().__init__(1)
        self.adaptive = adaptive
        self.register_buffer("scale", torch.ones(()))

    def refresh(self) -> None:
        square = self.var if self.about_mean else self.var.addcmul(self.mean, self.mean)
        self.scale.copy_(inverse_root(square, torch.float32)[0])

    def forget_unless_adaptive(self) -> None:
        """A checkpoint may bring the scale of a run that did normalise its rewards."""
        if not self.adaptive:
            self.scale.fill_(1)

    def forward(self, rewards: Tensor, summed: int = 1) -> Tensor:
        """Each of `rewards` may be the sum of several steps', and is then clipped as far out."""
        scaled = rewards * self.scale
        return scaled.clamp(-CLIP * summed, CLIP * summed) if self.adaptive else scaled
