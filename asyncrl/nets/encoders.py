"""From raw observations to features."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.core.spaces import Leaf, Space
from asyncrl.nets.layers import Image
from asyncrl.nets.normalizers import CLIP, ObsNormalizer

Obs: TypeAlias = list[Tensor]  # the raw leaves of a batch of observations, and then the action mask if there is one
LEAST_SIDE = 8  # anything narrower is read as a plain vector


def guess_channels(shape: tuple[int, ...]) -> str | None:
    """Where three axes have their channels: beside a square, or on the one short axis. None if neither tells."""
    first, middle, last = shape
    if first != last and middle in (first, last):
        return "first" if middle == last else "last"
    if min(first, last) < LEAST_SIDE:
        return "first" if first <= last else "last"
    return None


def image_of(leaf: Leaf, channels: str) -> Image | None:
    """`channels` is "first", "last", "shorter" (of the two end axes) or "auto"."""
    if leaf.kind != "Box" or not (len(leaf.shape) == 3 or (len(leaf.shape) == 2 and leaf.dtype == np.uint8)):
        return None
    if len(leaf.shape) == 2:
        image = Image(leaf.shape[0], leaf.shape[1], 1, True)
    else:
        if channels == "auto":
            channels = guess_channels(leaf.shape) or "shorter"
        a, b, c = leaf.shape
        first = a <= c if channels == "shorter" else channels == "first"
        image = Image(b, c, a, True) if first else Image(a, b, c, False)
    return image if min(image.rows, image.columns) >= LEAST_SIDE else None


class OneHot(nn.Module):
    """Maps [N, ...] Discrete or MultiDiscrete values to [N, size].

    A lone 1 among many zeros hardly moves a layer, so if `scaled` it is as large as standardising would make it.
    """

    source: Tensor
    value: Tensor
    height: Tensor

    def __init__(self, leaf: Leaf, scaled: bool) -> None:
        super().__init__()
        counts = leaf.counts()
        values = [torch.arange(count) + int(start) for count, start in zip(counts, leaf.bounds()[0], strict=True)]
        self.elements = leaf.size
        self.register_buffer("source", torch.repeat_interleave(torch.tensor(counts)), persistent=False)
        self.register_buffer("value", torch.cat(values), persistent=False)
        heights = torch.tensor(counts).sqrt().clamp(max=CLIP if scaled else 1)
        self.register_buffer("height", heights[self.source], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, self.elements).long()[:, self.source] == self.value) * self.height


def inputs_for(
    space: Space, normalize: bool, scale_one_hot: bool, pixel_floor: float, channels: str, mask: Leaf | None
) -> list[nn.Module]:
    """For each leaf, the module that turns it into floats."""

    def to_floats(leaf: Leaf) -> nn.Module:
        if "Discrete" in leaf.kind:
            return OneHot(leaf, scale_one_hot)
        adaptive = normalize and leaf.kind == "Box" and leaf is not mask
        return ObsNormalizer(leaf, adaptive, pixel_floor if image_of(leaf, channels) else 0.0)

    return [to_floats(leaf) for leaf in space.leaves]


class Encoder(nn.Module):
    """Maps N observations to [N, size]: images through `cnns` and the rest as they are, or all through `model`.

    The encoders of one algorithm share their `inputs`, so they all see an observation normalised alike.
    """

    def __init__(
        self,
        space: Space,
        inputs: Sequence[nn.Module],
        cnn_for: Callable[[Leaf], nn.Module | None],
        model: nn.Module | None,
    ) -> None:
        super().__init__()
        cnns = [cnn_for(leaf) if model is None else None for leaf in space.leaves]
        self.space = space
        self.inputs = nn.ModuleList(inputs)
        self.cnns = nn.ModuleDict({str(index): cnn for index, cnn in enumerate(cnns) if cnn})
        self.model = model
        self._paths = list(zip(space.leaves, inputs, cnns, strict=True))  # far quicker to walk than the containers
        with torch.no_grad():
            blank = [np.full((2, *leaf.shape), 0.0 if leaf.kind == "Box" else leaf.low) for leaf in space.leaves]
            self.size: int = self([torch.from_numpy(x) for x in blank]).shape[1]

    def forward(self, obs: Obs) -> Tensor:
        if self.model is not None:
            return self._through_model(self.model, obs, self.training and torch.is_grad_enabled())
        parts = []
        for (leaf, to_floats, cnn), x in zip(self._paths, obs, strict=False):
            x = to_floats.forward(x)
            parts.append(x if cnn is None else cnn.forward(x.view(-1, *(1, *leaf.shape)[-3:])))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _through_model(self, model: nn.Module, obs: Obs, training: bool) -> Tensor:
        values = [
            (x.long() if isinstance(to_floats, OneHot) else to_floats(x)).reshape(-1, *leaf.shape)
            for (leaf, to_floats, _), x in zip(self._paths, obs, strict=False)
        ]
        if model.training != training:
            model.train(training)
        features = model(self.space.nest(values))
        if not isinstance(features, Tensor) or features.ndim != 2 or features.shape[0] != values[0].shape[0]:
            raise ValueError(f"the model must return a [batch, features] tensor, got {getattr(features, 'shape', '')}")
        return features.float()

    @torch.no_grad()
    def track(self, obs: Obs) -> None:
        """Updates the running statistics of the user's model, such as a BatchNorm's, and nothing else."""
        if self.model is not None and any(True for _ in self.model.buffers()):
            self._through_model(self.model, obs, training=True)
