"""From raw observations to features."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from asyncrl.core.spaces import Leaf, Space
from asyncrl.nets.layers import CNN
from asyncrl.nets.normalizers import CLIP

Obs: TypeAlias = list[Tensor]  # It has the raw leaves of N observations, and then the action mask if there is one.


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
    """Maps N observations to [N, size]: images through `cnns` and the rest as they are, or all through `model`.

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
        cnns = [cnn_for(leaf) if model is None else None for leaf in space.leaves]
        self.space = space
        self.inputs = nn.ModuleList(inputs)
        self.typed = typed
        self.cnns = nn.ModuleDict({str(index): cnn for index, cnn in enumerate(cnns) if cnn})
        self.layouts = {index: (cnn.frames, cnn.input_shape) for index, cnn in enumerate(cnns) if cnn}
        self.model = model
        self._tracked = self._in_training_mode()
        try:
            with torch.no_grad():
                self.size: int = self([torch.from_numpy(leaf.blank(2)) for leaf in space.leaves]).shape[1]
        except RuntimeError as error:
            if any(typed):
                error.add_note("A model gets integers as int64 and bools as bools. For a Linear layer, call .float().")
            raise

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
        if (model := self.model) is not None:
            return self._through_model(model, obs, [] if torch.is_grad_enabled() else self._in_training_mode())
        parts, cnns = [], self.cnns
        for index, to_floats in enumerate(self.inputs):
            if not self.space.leaves[index].size:
                continue
            x = to_floats(obs[index])
            if str(index) in cnns:
                frames, shape = self.layouts[index]
                if frames > 1:  # The frames' colours go side by side.
                    x = x.view(-1, frames, shape[0] * shape[1], shape[2] // frames).transpose(1, 2)
                x = cnns[str(index)](x.reshape(-1, *shape))
            parts.append(x)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _in_training_mode(self) -> list[nn.Module]:
        return [] if self.model is None else [each for each in self.model.modules() if getattr(each, "training", False)]

    def model_inputs(self, obs: Obs) -> list[Tensor]:
        self.require_leaves(obs)
        values = []
        for leaf, to_floats, typed, x in zip(self.space.leaves, self.inputs, self.typed, obs, strict=False):
            x = x.flatten(0, x.ndim - len(leaf.shape) - 1)
            if typed:
                values.append(x.bool() if leaf.dtype == bool else x.long())
            else:
                values.append(to_floats(x).reshape(x.shape))
        return values

    def _through_model(self, model: nn.Module, obs: Obs, switched: list[nn.Module]) -> Tensor:
        """The `switched` modules are in their other mode for this pass only, so a mode that the user has set lasts."""
        values = self.model_inputs(obs)
        for module in switched:
            module.training = not module.training
        try:
            features = model(self.space.nest(values))
        finally:
            for module in switched:
                module.training = not module.training
        if not isinstance(features, Tensor) or features.ndim != 2 or features.shape[0] != values[0].shape[0]:
            raise ValueError(f"the model must return a [batch, features] tensor, got {getattr(features, 'shape', '')}")
        return features.float()

    @torch.no_grad()
    def track(self, obs: Obs) -> None:
        """Updates running statistics, such as a BatchNorm's, in the parts of the model that came in training mode."""
        if self.model is not None and any(True for _ in self.model.buffers()):
            self._through_model(self.model, obs, [module for module in self._tracked if not module.training])
