"""From raw observations to features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from asyncrl.core.spaces import Leaf, Space
from asyncrl.nets.layers import CNN
from asyncrl.nets.normalizers import CLIP
from asyncrl.nets.ragged import SetEncoder, TextEncoder, trimmed

Obs: TypeAlias = list[Tensor]  # It has the raw leaves of N observations, and then the action mask if there is one.
State: TypeAlias = Tensor | None  # The memory's [B, state_size] state, or None without a memory.


class OneHot(nn.Module):
    """Maps [N, ...] Discrete or MultiDiscrete values to [N, size].

    A lone 1 among many zeros hardly moves a layer, so with `scaled` it is made as large as standardising would make it.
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


def shifted(images: Tensor, share: float, channels_first: bool) -> Tensor:
    """Move each image by whole pixels, up to a `share` of its side each way and at least one. Zeros move in."""
    axes = (2, 3) if channels_first else (1, 2)
    most = max(round(share * min(images.shape[axis] for axis in axes)), 1)
    padded = nn.functional.pad(images, [0, 0] * (not channels_first) + [most] * 4)
    places = 2 * most + 1
    strides = padded.stride(0), *(padded.stride(axis) for axis in axes), *padded.stride()[1:]
    crops = padded.as_strided((len(images), places, places, *images.shape[1:]), strides)
    rows, columns = torch.randint(places, (2, len(images)), device=images.device)
    return crops[torch.arange(len(images), device=images.device), rows, columns]


class View(NamedTuple):
    """What the networks of one algorithm see of an observation."""

    space: Space
    actors: Space  # The part that the actor sees, which is all but the `critic_keys`.
    indices: list[int]  # Its leaves are these of the whole.
    typed: list[bool]  # By leaf of the whole: a user's module gets it as the integers or bools that it is.


class Encoder(nn.Module):
    """Maps N observations to the [N, size] features of the leaves that it `reads`.

    Images go through `cnns`, texts and Sequences through `readers`, and the rest stays as it is. The encoders of one
    algorithm share their `inputs`, so they all see an observation normalised alike.
    """

    state_size = 0

    def __init__(
        self, view: View, inputs: Sequence[nn.Module], cnn_for: Callable[[Leaf], CNN | None], reads: Sequence[int]
    ) -> None:
        super().__init__()
        self.view = view
        self.space = space = view.space
        self.reads = reads
        cnns = {index: cnn for index in reads if (cnn := cnn_for(space.units[index]))}
        self.inputs = nn.ModuleList(inputs)
        self.cnns = nn.ModuleDict({str(index): cnn for index, cnn in cnns.items()})
        self.layouts = {index: (cnn.frames, cnn.input_shape) for index, cnn in cnns.items()}
        self._sets = {index: space.ragged[index] for index in reads if space.ragged.get(index)}
        self._plain = [n for n in reads if space.leaves[n].size and n not in self._sets and n not in space.masks]
        self.readers = nn.ModuleDict({str(index): TextEncoder() for index in self._plain if index in space.ragged})
        self.model: nn.Module | None = None
        self.shift = 0.0  # Each image is moved at random by up to this share of its side.
        with torch.no_grad():
            for index, items in self._sets.items():
                self.readers[str(index)] = SetEncoder(self._width(items), self._width(self._plain))
            self.size: int = sum(x.shape[1] for x in self._parts(self._blank(2)))

    def _width(self, indices: list[int]) -> int:
        return sum(self._features(n, torch.from_numpy(self.space.units[n].blank(1))).shape[1] for n in indices)

    def _blank(self, count: int) -> Obs:
        obs = [torch.from_numpy(leaf.blank(count)) for leaf in self.space.leaves]
        for mask in self.space.masks.values():
            obs[mask][:, 0] = True
        return obs

    def require_leaves(self, obs: Obs) -> None:
        """Refuse a bare batch, or a list of rows, whose first row would be read as the batch and its last as a mask."""
        leaves = self.space.leaves
        is_list = isinstance(obs, list | tuple) and len(obs) - len(leaves) in (0, 1)
        if not (is_list and isinstance(obs[0], Tensor) and obs[0].ndim > len(leaves[0].shape)):
            raise TypeError(
                f"obs must be a list of {len(leaves)} batched tensors, one for each leaf of the observation, and then "
                "any action mask. For observations as the env gives them, use the policy's act, probabilities, "
                "q_values or value."
            )

    def forward(self, obs: Obs) -> Tensor:
        self.require_leaves(obs)
        parts = self._parts(obs)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _parts(self, obs: Obs) -> list[Tensor]:
        plain, sets = [self._features(index, obs[index]) for index in self._plain], []
        obs = trimmed(self.space, obs) if self._sets else obs
        for index, items in self._sets.items():
            x = torch.cat([self._features(n, obs[n].flatten(0, 1)) for n in items], 1)
            sets.append(self.readers[str(index)](x.unflatten(0, obs[index].shape), obs[index], plain))
        return plain + sets

    def _features(self, index: int, x: Tensor) -> Tensor:
        if index in self.space.ragged:
            return self.readers[str(index)](self.space.leaves[index].rows(x))
        x = self.inputs[index](x)
        if index not in self.layouts:
            return x
        frames, shape = self.layouts[index]
        if frames > 1:  # The frames' colours go side by side.
            x = x.view(-1, frames, shape[0] * shape[1], shape[2] // frames).transpose(1, 2)
        cnn: Any = self.cnns[str(index)]
        x = x.reshape(-1, *shape)
        return cnn(shifted(x, self.shift, cnn.channels_first) if self.shift else x)

    @contextmanager
    def shifting(self, share: float) -> Iterator[None]:
        """Shift the images of the built-in CNNs meanwhile. It comes after normalising, which is pixel by pixel."""
        self.shift = share
        try:
            yield
        finally:
            self.shift = 0.0

    def model_inputs(self, obs: Obs) -> list[Tensor]:
        """Return the leaves of the actor's part as a user's module gets them."""
        self.require_leaves(obs)
        space, values = self.space, []
        obs = trimmed(space, obs)
        for index in self.view.indices:
            x = obs[index]
            if self.view.typed[index]:
                x = x.bool() if space.leaves[index].dtype == bool else x.long()
            else:
                x = self.inputs[index](x).reshape(x.shape)
                if index in space.masks:
                    x = x * obs[space.masks[index]].view(*x.shape[:2], *[1] * (x.ndim - 2))
            values.append(x)
        return values

    def track(self, obs: Obs) -> None:
        """Update running statistics, such as a BatchNorm's, in the parts of a model that came in training mode."""
