"""The network: inputs, an encoder, an optional LSTM, and heads for the actions and the value."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.algos.distributions import ILLEGAL, Gaussian, distribution_for, epsilon_greedy
from asyncrl.algos.inputs import Numbers, OneHot, Space, leaves, nested
from asyncrl.algos.stack import RELU, TANH, Stack

EVALUATION_EPSILON = 0.05


class Policy(nn.Module):
    """Maps raw observations to actions, with the normaliser included. `run` and `load` return one.

    Use `act`, `value` and calling the module; the constructor and the other methods belong to the library.
    """

    reward_scale: Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        head: str,  # "actor-critic", "q" or "dueling"
        hidden: Sequence[int],
        activation: str,
        convs: Sequence[Sequence[int]],
        image_features: int,
        lstm: int,
        normalize_obs: bool,
        mask: str,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.space, self.head, self.encoder, self.mask_source = observation_space, head, encoder, mask
        self.paths, spaces = zip(*leaves(observation_space), strict=True)
        masks = [f"obs:{'.'.join(map(str, path))}" == mask for path in self.paths]
        self.mask_leaf = masks.index(True) if any(masks) else None
        inputs: Any = nn.ModuleList(
            OneHot(space) if "Discrete" in space["kind"] else Numbers(space, normalize_obs and not is_mask)
            for space, is_mask in zip(spaces, masks, strict=True)
        )
        self.inputs: Any = inputs
        self.eyes: Any = nn.ModuleList(
            Stack(part.image[0], [image_features], RELU, convs=convs, channels_first=part.image[1])
            if part.image and encoder is None
            else nn.Identity()
            for part in inputs
        )
        with torch.no_grad():
            self.eval()
            size = self.encode([torch.zeros(2, *part.shape) for part in inputs]).shape[1]
        self.memory = nn.LSTMCell(size, lstm) if lstm else None
        self.state_size = 2 * lstm
        self.distribution = distribution_for(action_space)
        features, kind = (1, 1, size + lstm), RELU if activation == "relu" else TANH
        self.actor = Stack(features, [*hidden, self.distribution.size], kind, head_gain=0.01)
        self.critic = Stack(features, [*hidden, 1], kind, head_gain=1.0) if head != "q" else None
        self.register_buffer("reward_scale", torch.ones(()))
        self._rng = np.random.default_rng()

    def encode(self, obs: Sequence[Tensor]) -> Tensor:
        """[N, features], from the leaves of N observations."""
        if self.encoder is None:
            parts = [eye(part(x)) for eye, part, x in zip(self.eyes, self.inputs, obs, strict=True)]
            return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        values = (
            x.long() if isinstance(part, OneHot) else part(x).view(x.shape)
            for part, x in zip(self.inputs, obs, strict=True)
        )
        features = self.encoder(nested(self.space, values))
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(obs[0]):
            raise ValueError(f"the model must return a [batch, features] tensor, got {getattr(features, 'shape', '')}")
        return features.float()

    def features(self, obs: Sequence[Tensor], state: Any, first: Tensor | None = None) -> tuple[Tensor, Any]:
        """Features of B observations, or of T·B if `first` ([T, B]) is given, and the state after them."""
        x = self.encode(obs)
        if self.memory is None:
            return x, None
        h, c = state.chunk(2, 1)
        outputs = []
        for t, step in enumerate(x.split(len(state))):
            if first is not None:
                keep = ~first[t, :, None]
                h, c = h * keep, c * keep
            h, c = self.memory(step, (h, c))
            outputs.append(h)
        # The heads see the present as well as the memory, so a task that needs none is learnt no slower.
        return torch.cat([x, torch.cat(outputs)], 1), torch.cat([h, c], 1).float()

    def outputs(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """What the distribution takes, or the Q-values."""
        outputs = self.actor(features).float()
        if self.head == "dueling":
            outputs = outputs - outputs.mean(1, keepdim=True) + self.state_values(features)[:, None]
        if isinstance(self.distribution, Gaussian):
            return torch.cat([outputs, self.distribution.log_std.expand_as(outputs)], 1)
        return outputs if mask is None else outputs.masked_fill(mask == 0, ILLEGAL)

    def state_values(self, features: Tensor) -> Tensor:
        assert self.critic is not None
        return self.critic(features).float()[:, 0]

    def on_arrays(self) -> Callable[[Sequence[np.ndarray]], np.ndarray] | None:
        """Unmasked outputs with no torch call, where the network allows it. A dueling head gives only advantages."""
        if self.encoder is not None or self.memory is not None or any(isinstance(p, OneHot) for p in self.inputs):
            return None
        inputs, actor = [part.on_arrays() for part in self.inputs], self.actor.on_arrays()
        eyes = [eye.on_arrays() if isinstance(eye, Stack) else None for eye in self.eyes]
        log_std = self.distribution.log_std.detach().numpy() if isinstance(self.distribution, Gaussian) else None

        def forward(obs: Sequence[np.ndarray]) -> np.ndarray:
            parts = [eye(part(x)) if eye else part(x) for eye, part, x in zip(eyes, inputs, obs, strict=False)]
            outputs = actor(parts[0] if len(parts) == 1 else np.concatenate(parts, 1))
            return outputs if log_std is None else np.concatenate([outputs, np.zeros_like(outputs) + log_std], 1)

        return forward

    def forward(self, obs: Any, state: Tensor | None = None, mask: Tensor | None = None) -> Any:
        """The best actions for a batch of raw observations, as tensors. With an LSTM: (actions, state)."""
        parts = [reduce(getitem, path, obs) for path in self.paths]
        features, state = self.features(parts, self._state(state, parts[0].shape[0]))
        actions = self.distribution.best_action(self.outputs(features, self._mask(parts, mask)))
        return actions if self.memory is None else (actions, state)

    @torch.no_grad()
    def act(self, obs: Any, state: Any = None, mask: Any = None, deterministic: bool = True) -> tuple[Any, Any]:
        """An action for one raw observation, or actions for a batch, and the state for the next call.

        `state` is None at the start of an episode, and always without an LSTM. `mask` is true for legal actions;
        one that is part of the observation is found there.
        """
        parts, single = self._tensors(obs)
        features, state = self.features(parts, self._state(state, len(parts[0])))
        outputs = self.outputs(features, self._checked_mask(parts, mask)).cpu()
        if deterministic:
            actions = self.distribution.best_action(outputs.to(features.device)).cpu().numpy()
            actions = actions.astype(self.distribution.dtype)
        elif self.head == "actor-critic":
            actions = self.distribution.action(self.distribution.sample(outputs.numpy(), self._rng)[0])
        else:
            actions = self.distribution.action(epsilon_greedy(outputs.numpy(), EVALUATION_EPSILON, self._rng))
        return actions[0] if single else actions, state

    @torch.no_grad()
    def value(self, obs: Any, state: Any = None, mask: Any = None) -> Any:
        """The expected discounted return from one raw observation, or from each of a batch."""
        parts, single = self._tensors(obs)
        features, _ = self.features(parts, self._state(state, len(parts[0])))
        if self.head == "actor-critic":
            values = self.state_values(features)
        else:
            values = self.outputs(features, self._checked_mask(parts, mask)).amax(1)
        array = (values / self.reward_scale).cpu().numpy()
        return float(array[0]) if single else array

    def _tensor(self, value: Any) -> Tensor:
        return (value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))).to(self.reward_scale.device)

    def _tensors(self, obs: Any) -> tuple[list[Tensor], bool]:
        parts = [self._tensor(reduce(getitem, path, obs)) for path in self.paths]
        single = parts[0].ndim == len(self.inputs[0].shape)
        for path, part, x in zip(self.paths, self.inputs, parts, strict=True):
            if tuple(x.shape[not single :]) != part.shape:
                where = "".join(f"[{key!r}]" for key in path)
                raise ValueError(f"obs{where} has shape {tuple(x.shape)}; the policy takes {part.shape}, or a batch")
        return [x[None] for x in parts] if single else parts, single

    def _state(self, state: Any, count: int) -> Any:
        return self.reward_scale.new_zeros(count, self.state_size) if state is None and self.state_size else state

    def _mask(self, parts: Sequence[Tensor], mask: Tensor | None) -> Tensor | None:
        if mask is None and self.mask_leaf is not None:
            return parts[self.mask_leaf].flatten(1)
        if mask is None and self.mask_source:
            raise ValueError(f"this policy was trained with an action mask ({self.mask_source}): pass mask=")
        return mask

    def _checked_mask(self, parts: Sequence[Tensor], mask: Any) -> Tensor | None:
        if isinstance(mask, tuple) and np.ndim(mask[0]):  # gymnasium's form for MultiDiscrete
            mask = np.concatenate(mask, -1)
        mask = self._mask(parts, mask if mask is None else self._tensor(mask))
        if mask is None:
            return None
        if isinstance(self.distribution, Gaussian):
            raise ValueError("continuous actions cannot be masked")
        if mask.numel() != len(parts[0]) * self.distribution.size:
            raise ValueError(f"a mask needs {self.distribution.size} entries for each observation, got {mask.shape}")
        mask = mask.reshape(len(parts[0]), -1)
        if not all(part.any(1).all() for part in mask.split(self.distribution.counts, 1)):
            raise ValueError("the action mask is all false: no action is legal")
        return mask
