"""From an action space to a distribution over raw actions, and from raw actions back to the env's."""

from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.core.spaces import Leaf, Space
from asyncrl.nets import distributions
from asyncrl.nets.distributions import Distribution

Head: TypeAlias = Literal["actor-critic", "q", "dueling", "squashed", "deterministic"]
Q_HEADS = ("q", "dueling")


def closed_sides(leaf: Leaf) -> np.ndarray:
    """Return [2, size] flags: whether a Box has a lower and an upper bound. A huge number counts as none."""
    far = min(1e30, float(np.finfo(leaf.dtype).max)) if leaf.dtype.kind == "f" else 2.0**31 - 1
    return np.abs(np.stack(leaf.bounds()).astype(float)) < far


class BoxActions(nn.Module):
    """Raw actions of -1 and 1 map to the bounds. A lone bound's size gives the scale; with none, it is 1."""

    centre: Tensor
    reach: Tensor
    bounds: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.shape = leaf.shape
        self.whole = leaf.dtype.kind != "f"
        bounds = np.stack(leaf.bounds()).astype(float)
        closed = closed_sides(leaf)
        low, high = np.where(closed, bounds, 0)
        reach = np.where(closed.all(0), (high - low + self.whole) / 2, np.maximum(np.abs(low + high), 1))
        centre = np.select([closed.all(0), closed[0], closed[1]], [(low + high) / 2, low + reach, high - reach])
        self.register_buffer("centre", torch.tensor(centre))
        self.register_buffer("reach", torch.tensor(reach))
        self.register_buffer("bounds", torch.tensor(bounds), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        if 0 in self.shape:  # There is no view of nothing with an unknown number of rows.
            return raw.new_zeros(raw.shape[0], *self.shape)
        actions = torch.addcmul(self.centre, self.reach, raw).clamp(*self.bounds).view(-1, *self.shape)
        return actions.round().long() if self.whole else actions


class DiscreteActions(nn.Module):
    starts: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.shape = leaf.shape
        self.shifted = bool(leaf.low.any())
        self.register_buffer("starts", torch.tensor(leaf.bounds()[0].astype(np.int64)), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        indices = raw if raw.dtype is torch.int64 else raw.long()
        return (indices + self.starts if self.shifted else indices).view(-1, *self.shape)


class ActionDecoder(nn.ModuleList):
    """Maps [N, K] raw actions to the leaves of the env's, as float64 or int64. They always lie inside the space."""

    def __init__(self, space: Space) -> None:
        parts = [BoxActions(leaf) if leaf.kind == "Box" else DiscreteActions(leaf) for leaf in space.leaves]
        super().__init__(parts)
        self.widths = [leaf.size for leaf in space.leaves]

    def only_clip(self) -> None:
        """Make the raw actions of a Box the env's own, so that they are clipped to its bounds and not scaled."""
        for part in self:
            if isinstance(part, BoxActions):
                part.centre.zero_()
                part.reach.fill_(1)

    def forward(self, raw: Tensor) -> list[Tensor]:
        if len(self.widths) == 1:
            return [part.forward(raw) for part in self]
        return [part(x.contiguous()) for part, x in zip(self, raw.split(self.widths, 1), strict=True)]


def distribution_for(space: Space, head: Head, std: float) -> Distribution:
    leaves = space.leaves
    kinds = leaves[0].kind if isinstance(space.tree, int) else " and ".join(leaf.kind + leaf.label for leaf in leaves)
    if head in Q_HEADS:
        if [leaf.kind for leaf in leaves] != ["Discrete"]:
            raise ValueError(f"this algorithm needs Discrete actions, and the env's are {kinds}; use ppo or a3c")
        return distributions.EpsilonGreedy(leaves[0].counts()[0])
    if head in ("squashed", "deterministic"):
        if not all(leaf.kind == "Box" and closed_sides(leaf).all() for leaf in leaves):
            raise ValueError(f"this algorithm needs Box actions with both bounds, and the env's are {kinds}; use ppo")
        kind = distributions.SquashedGaussian if head == "squashed" else distributions.Deterministic
        return kind(sum(leaf.size for leaf in leaves))
    parts = [
        distributions.Gaussian(torch.from_numpy(closed_sides(leaf)), std)
        if leaf.kind == "Box"
        else distributions.Categorical(leaf.counts())
        for leaf in leaves
    ]
    return parts[0] if len(parts) == 1 else distributions.Joint(parts, [leaf.size for leaf in leaves])
