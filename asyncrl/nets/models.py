"""A module of the user's as an encoder."""

from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.nets.encoders import Encoder, Obs, State
from asyncrl.nets.memory import packed_size, unroll_packed


class ModelEncoder(Encoder):
    """Gives the features of `model`, which gets what the actor sees, and then those of any leaves that it `reads`."""

    model: nn.Module

    def __init__(self, model: nn.Module, *args: Any) -> None:
        super().__init__(*args)
        self.model = model
        self.state_size = packed_size(model)
        self._tracked = self._in_training_mode()
        try:
            self.size += self._probe()
        except RuntimeError as error:
            if any(self.view.typed):
                error.add_note("A model gets integers as int64 and bools as bools. For a Linear layer, call .float().")
            raise

    @torch.no_grad()
    def _probe(self) -> int:
        """Return the number of the model's features. A memory gets two like episodes in each of two like slots."""
        if not self.state_size:
            return self.unroll(self._blank(2))[0].shape[1]
        first = torch.tensor([True, False, True, False])[:, None].repeat(1, 2)
        x = self.unroll(self._blank(8), torch.zeros(2, self.state_size), first)[0]
        is_random = not torch.allclose(x[::2], x[1::2], 1e-3, 1e-4)
        if not is_random and not torch.allclose(x[:4], x[4:], 1e-3, 1e-4):
            raise ValueError(
                "the model gives other features for an episode that begins inside a sequence, so it would not learn "
                "as it acts. Where first[t] is true, step t must start from initial_state() and see no earlier step."
            )
        return x.shape[1]

    def forward(self, obs: Obs) -> Tensor:
        """A model that has a memory takes each of these observations for the first of an episode."""
        features = self.unroll(obs)[0]
        return torch.cat([features, *self._parts(obs)], 1) if self.reads else features

    def unroll(self, obs: Obs, state: State = None, first: Tensor | None = None) -> tuple[Tensor, State]:
        """Return the model's [T·B, features] for T steps of B slots, and its state after them."""
        return self._through_model(obs, state, first, [] if torch.is_grad_enabled() else self._in_training_mode())

    def _in_training_mode(self) -> list[nn.Module]:
        return [each for each in self.model.modules() if getattr(each, "training", False)]

    def _through_model(self, obs: Obs, state: State, first: Any, switched: list[nn.Module]) -> tuple[Tensor, State]:
        """The `switched` modules are in their other mode for this pass only, so a mode that the user has set lasts."""
        values, nest = self.model_inputs(obs), self.view.actors.nest
        axes: tuple[int, ...] = (values[0].shape[0],)
        for module in switched:
            module.training = not module.training
        try:
            if self.state_size:
                state = torch.zeros(*axes, self.state_size, device=values[0].device) if state is None else state
                first = state.new_zeros(1, *axes, dtype=torch.bool) if first is None else first
                axes = tuple(first.shape)
                features, state = unroll_packed(self.model, nest([x.unflatten(0, axes) for x in values]), state, first)
            else:
                features = self.model(nest(values))
        finally:
            for module in switched:
                module.training = not module.training
        if not isinstance(features, Tensor) or features.shape[:-1] != axes:
            wanted = "[steps, batch, features]" if self.state_size else "[batch, features]"
            raise ValueError(f"the model must return a {wanted} tensor, got {getattr(features, 'shape', '')}")
        return features.flatten(0, -2).float(), state

    @torch.no_grad()
    def track(self, obs: Obs) -> None:
        if any(True for _ in self.model.buffers()):
            self._through_model(obs, None, None, [module for module in self._tracked if not module.training])
