"""From raw observations to features."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from asyncrl.core.spaces import Leaf, Space
from asyncrl.nets.layers import CNN
from asyncrl.nets.memory import packed_size, unroll_packed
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


class Encoder(nn.Module):
    """Maps N observations to [N, size]: all through `model`, or else each part by its kind.

    Images go through `cnns`, texts and Sequences through `readers`, and the rest stays as it is.

    The encoders of one algorithm share their `inputs`, so they all see an observation normalised alike. A model gets
    the leaves that are `typed` as the integers or bools that they are.
    """

    def __init__(
        self,
        space: Space,
        inputs: Sequence[nn.Module],
        typed: Sequence[bool],
        cnn_for: Callable[[Leaf], CNN | None],
        model: nn.Module | None,
    ) -> None:
        super().__init__()
        cnns = [cnn_for(leaf) if model is None else None for leaf in space.units]
        self.space = space
        self.inputs = nn.ModuleList(inputs)
        self.typed = typed
        self.cnns = nn.ModuleDict({str(index): cnn for index, cnn in enumerate(cnns) if cnn})
        self.layouts = {index: (cnn.frames, cnn.input_shape) for index, cnn in enumerate(cnns) if cnn}
        self.readers = nn.ModuleDict()
        self.model = model
        self._plain = [n for n, leaf in enumerate(space.leaves) if leaf.size and n not in space.masks | space.ragged]
        if model is None:
            self._add_readers()
        self._tracked = self._in_training_mode()
        self.state_size = packed_size(model)
        try:
            self.size = self._probe()
        except RuntimeError as error:
            if any(typed):
                error.add_note("A model gets integers as int64 and bools as bools. For a Linear layer, call .float().")
            raise

    @torch.no_grad()
    def _add_readers(self) -> None:
        """Texts come first, since they are a part of the context in which a Sequence's items are read."""
        space = self.space
        texts = [index for index, items in space.ragged.items() if not items]
        self.readers.update({str(index): TextEncoder() for index in texts})
        self._plain += texts

        def width(indices: list[int]) -> int:
            return sum(self._features(n, torch.from_numpy(space.units[n].blank(1))).shape[1] for n in indices)

        for index, items in space.ragged.items():
            if items:
                self.readers[str(index)] = SetEncoder(width(items), width(self._plain))

    @torch.no_grad()
    def _probe(self) -> int:
        """Return the number of features. A memory gets two like episodes in each of two like slots."""
        obs = [torch.from_numpy(leaf.blank(8 if self.state_size else 2)) for leaf in self.space.leaves]
        for mask in self.space.masks.values():
            obs[mask][:, 0] = True
        if not self.state_size:
            return self(obs).shape[1]
        first = torch.tensor([True, False, True, False])[:, None].repeat(1, 2)
        x = self.unroll(obs, torch.zeros(2, self.state_size), first)[0]
        is_random = not torch.allclose(x[::2], x[1::2], 1e-3, 1e-4)
        if not is_random and not torch.allclose(x[:4], x[4:], 1e-3, 1e-4):
            raise ValueError(
                "the model gives other features for an episode that begins inside a sequence, so it would not learn "
                "as it acts. Where first[t] is true, step t must start from initial_state() and see no earlier step."
            )
        return x.shape[1]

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
        """A model that has a memory takes each of these observations for the first of an episode."""
        if self.model is not None:
            return self.unroll(obs)[0]
        self.require_leaves(obs)
        parts = [self._features(index, obs[index]) for index in self._plain]
        if self.space.masks:
            parts += self._sets(trimmed(self.space, obs), parts)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _features(self, index: int, x: Tensor) -> Tensor:
        if index in self.space.ragged:
            return self.readers[str(index)](self.space.leaves[index].rows(x))
        x = self.inputs[index](x)
        if index not in self.layouts:
            return x
        frames, shape = self.layouts[index]
        if frames > 1:  # The frames' colours go side by side.
            x = x.view(-1, frames, shape[0] * shape[1], shape[2] // frames).transpose(1, 2)
        return self.cnns[str(index)](x.reshape(-1, *shape))

    def _sets(self, obs: Obs, context: list[Tensor]) -> list[Tensor]:
        found = []
        for index, items in self.space.ragged.items():
            if items:
                x = torch.cat([self._features(n, obs[n].flatten(0, 1)) for n in items], 1)
                found.append(self.readers[str(index)](x.unflatten(0, obs[index].shape), obs[index], context))
        return found

    def _in_training_mode(self) -> list[nn.Module]:
        return [] if self.model is None else [each for each in self.model.modules() if getattr(each, "training", False)]

    def model_inputs(self, obs: Obs) -> list[Tensor]:
        self.require_leaves(obs)
        space, values = self.space, []
        obs = trimmed(space, obs)
        for index, (leaf, x) in enumerate(zip(space.leaves, obs, strict=True)):
            if self.typed[index]:
                x = x.bool() if leaf.dtype == bool else x.long()
            else:
                x = self.inputs[index](x).reshape(x.shape)
                if index in space.masks:
                    x = x * obs[space.masks[index]].view(*x.shape[:2], *[1] * (x.ndim - 2))
            values.append(x)
        return values

    def unroll(self, obs: Obs, state: State = None, first: Tensor | None = None) -> tuple[Tensor, State]:
        """Return the model's [T·B, size] features for T steps of B slots, and its state after them."""
        return self._through_model(obs, state, first, [] if torch.is_grad_enabled() else self._in_training_mode())

    def _through_model(self, obs: Obs, state: State, first: Any, switched: list[nn.Module]) -> tuple[Tensor, State]:
        """The `switched` modules are in their other mode for this pass only, so a mode that the user has set lasts."""
        assert self.model is not None
        values = self.model_inputs(obs)
        axes: tuple[int, ...] = (values[0].shape[0],)
        for module in switched:
            module.training = not module.training
        try:
            if self.state_size:
                state = torch.zeros(*axes, self.state_size, device=values[0].device) if state is None else state
                first = state.new_zeros(1, *axes, dtype=torch.bool) if first is None else first
                axes = tuple(first.shape)
                inputs = self.space.nest([x.unflatten(0, axes) for x in values])
                features, state = unroll_packed(self.model, inputs, state, first)
            else:
                features = self.model(self.space.nest(values))
        finally:
            for module in switched:
                module.training = not module.training
        if not isinstance(features, Tensor) or features.shape[:-1] != axes:
            wanted = "[steps, batch, features]" if self.state_size else "[batch, features]"
            raise ValueError(f"the model must return a {wanted} tensor, got {getattr(features, 'shape', '')}")
        return features.flatten(0, -2).float(), state

    @torch.no_grad()
    def track(self, obs: Obs) -> None:
        """Updates running statistics, such as a BatchNorm's, in the parts of the model that came in training mode."""
        if self.model is not None and any(True for _ in self.model.buffers()):
            self._through_model(obs, None, None, [module for module in self._tracked if not module.training])
