"""The network that acts: an encoder, an optional memory, and heads for the actions and the value."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.core.padding import padded
from asyncrl.core.spaces import Leaf, Space, dotted
from asyncrl.nets.actions import Q_HEADS, ActionDecoder, Head, distribution_for
from asyncrl.nets.distributions import ILLEGAL
from asyncrl.nets.encoders import Encoder, Obs, State
from asyncrl.nets.inference import plan_inference
from asyncrl.nets.memory import LSTM, moves_of
from asyncrl.nets.models import ModelEncoder
from asyncrl.nets.native import Accelerated
from asyncrl.nets.native.stack import Kernel
from asyncrl.nets.normalizers import RewardNormalizer, can_standardise


def mask_leaf(space: Space, source: str) -> Leaf | None:
    """Return the part of the observation that the `mask` setting names, if it names one."""
    return next((leaf for leaf in space.leaves if f"obs:{dotted(leaf.path)}" == source), None)


class Columns(nn.Module):
    """This stands for a head when the user's own network gives all of the outputs."""

    def __init__(self, start: int, count: int) -> None:
        super().__init__()
        self.start = start
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return x.narrow(1, self.start, self.count)


class Policy(Accelerated):
    """A policy maps raw observations to actions, and includes their normaliser. `run` and `load` return one.

    `act`, `value`, `probabilities`, `q_values` and calling the module take `obs` as the env gives it. The other methods
    are for algorithms, which get a policy from `Context.policy`. There, `obs` is a list with a tensor for each leaf of
    the observation space, and then the action mask if there is one.

    By default a policy acts as it learnt to: it samples from probabilities over discrete actions, takes the highest of
    Q-values, and takes the mean for a Box. With `deterministic=True` it always takes its best action, and with
    `deterministic=False` it always samples.

    `state` is the state of the memory, which is the LSTM or a module of your own, with a row for each observation. It
    is None at the start of an episode, and always without a memory. `mask` is true for legal actions; if the mask is
    part of the observation, it is found there. Only `value` needs the parts that `critic_keys` names.
    """

    origin: Mapping[str, Any] | None = None  # A trained policy has here what its checkpoint says besides the weights.

    def __init__(
        self,
        encoder: Encoder,
        privileged: Encoder | None,
        action_space: Space,
        reward_normalizer: RewardNormalizer,
        mlp: Callable[..., nn.Module] | None,
        *,
        head: Head,
        lstm: int,
        action_std: float,
        mask: str,
    ) -> None:
        super().__init__()
        if lstm and encoder.state_size:
            raise ValueError("the model has a memory of its own, so leave out lstm")
        self.action_space = action_space
        self.head = head
        self.mask_source = mask
        self.obs_leaves = len(encoder.space.leaves)
        self.state_size = 2 * lstm + encoder.state_size
        self.actor_size = encoder.size + lstm  # The actor takes these of the features, and the critic all.
        self.feature_size = self.actor_size + (privileged.size if privileged else 0)
        self.encoder = encoder
        self.lstm = LSTM(encoder.size, lstm) if lstm else None
        self.privileged = privileged
        self.distribution = distribution_for(action_space, head, action_std)
        size, has_value = self.distribution.size, head in ("actor-critic", "dueling")
        if mlp is None and encoder.size != size + has_value:
            wanted = f"{size} outputs and then a value" if has_value else f"{size} outputs"
            raise ValueError(f"the network gives {encoder.size} columns, and the {head} head needs {wanted}")
        self.actor = mlp(self.actor_size, size, 0.01) if mlp else Columns(0, size)
        self.critic: nn.Module | None = None
        if has_value:
            self.critic = mlp(self.feature_size, 1, 1.0, critic=True) if mlp else Columns(size, 1)
        self.decoder = ActionDecoder(action_space)
        self.reward_normalizer = reward_normalizer
        self._kernel = Kernel(plan_inference)

    # For algorithms.

    def features(
        self, obs: Obs, state: State = None, first: Tensor | None = None, present: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Return the features of B observations, and the memory's state after them.

        If `first` is given, `obs` holds T steps of B envs, and the features have T·B rows. `first` is [T, B], and
        resets the state where an episode begins. The memory passes over the steps where `present` is false, and no
        state is returned then. The features of any `critic_keys` come last, and `outputs` does not read them.
        """
        x, state = self._actors_features(obs, state, first, present)
        return x if self.privileged is None else torch.cat([x, self.privileged(obs)], 1), state

    def _actors_features(
        self, obs: Obs, state: State, first: Tensor | None = None, present: Tensor | None = None
    ) -> tuple[Tensor, State]:
        if not self.state_size:
            return self.encoder(obs), None
        self.encoder.require_leaves(obs)
        envs = obs[0].shape[0] if first is None else first.shape[1]
        if state is None or state.shape != (envs, self.state_size):
            found = "is None" if state is None else f"has shape {tuple(state.shape)}"
            raise ValueError(f"the memory's state {found}, and {envs} envs need {(envs, self.state_size)}")
        if first is None:
            first = state.new_zeros(1, envs, dtype=torch.bool)
        if present is not None:
            steps, moves, first = moves_of(first, present)
            obs = [leaf.rows(x)[steps] for leaf, x in zip(self.encoder.space.leaves, obs, strict=False)]
            return self._actors_features(obs, state, first)[0][moves], None
        if self.lstm is None:
            return cast(ModelEncoder, self.encoder).unroll(obs, state, first)
        x = self.encoder(obs)
        recalled, state = self.lstm(x.unflatten(0, first.shape), state, first)
        # The heads see the present as well as the memory, so a task that needs none is learnt no slower.
        return torch.cat([x, recalled.flatten(0, 1)], 1), state

    def outputs(self, features: Tensor, obs: Obs) -> Tensor:
        """Map `features` to logits, means or Q-values. The action mask in `obs`, if any, rules out illegal actions."""
        outputs = self.actor(features if self.privileged is None else features[:, : self.actor_size]).float()
        if self.head == "dueling":
            outputs = outputs - outputs.mean(1, keepdim=True) + self.values(features)[:, None]
        return self._masked(obs, outputs)

    def _masked(self, obs: Obs, outputs: Tensor) -> Tensor:
        if len(obs) > self.obs_leaves:
            outputs = outputs.masked_fill(obs[-1].reshape(outputs.shape) == 0, ILLEGAL)
        return outputs

    def values(self, features: Tensor) -> Tensor:
        """Return the critic's [N] values of `features`, in units of normalised reward."""
        assert self.critic is not None
        return self.critic(features).float().squeeze(1)

    def predict(self, obs: Obs, state: State = None) -> tuple[Tensor, State]:
        """Return the `outputs` for N observations, and the memory's state after them."""
        self.encoder.require_leaves(obs)
        if self.native and not torch.is_grad_enabled() and can_standardise(obs[0]):
            for inference in self._kernel.steps_for(self):
                if inference.takes(obs[0], state):
                    outputs, state = inference(obs[0], state)
                    return self._masked(obs, outputs), state
        features, state = self.features(obs, state) if self.privileged is None else self._actors_features(obs, state)
        return self.outputs(features, obs), state

    def named(self, obs: Obs) -> Any:
        """Nest the list `obs` as the observation space is nested, so that a Dict's parts have their names."""
        return self.encoder.space.nest(obs)

    def inputs(self, obs: Obs) -> Any:
        """Return `obs` as your own network or model gets it: nested like `named`, with floats and images normalised."""
        return self.encoder.view.actors.nest(self.encoder.model_inputs(obs))

    @property
    def network(self) -> Any:
        """This is the module of your own that the policy was made with, or None."""
        return self.encoder.model

    # For everyone.

    def forward(
        self, obs: Any, state: State = None, mask: Tensor | None = None, deterministic: bool | None = None
    ) -> Any:
        """Return the actions for a batch of raw observations, as tensors. A memory makes it (actions, state)."""
        outputs, state = self.outputs_for(obs, state, mask)
        leaves = self.decoder(self.distribution.play(outputs, deterministic))
        actions = self.action_space.nest([x.float() if x.is_floating_point() else x for x in leaves])
        return (actions, state) if self.state_size else actions

    def outputs_for(self, obs: Any, state: State, mask: Tensor | None) -> tuple[Tensor, State]:
        parts = self._with_mask(self._filled(self.encoder.view.actors.split(obs, "obs")), mask)
        return self.predict(parts, self._state(state, parts))

    @torch.no_grad()
    def act(self, obs: Any, state: Any = None, mask: Any = None, deterministic: bool | None = None) -> tuple[Any, Any]:
        """Return an action for one raw observation, or actions for a batch, and the state for the next call."""
        parts, single = self._tensors(obs)
        outputs, state = self._checked_outputs(parts, state, mask)
        raw_actions = self.distribution.play(outputs, deterministic)
        pairs = zip(self.decoder(raw_actions), self.action_space.leaves, strict=True)
        leaves = [x.cpu().numpy().astype(leaf.dtype) for x, leaf in pairs]
        if single:  # a Box holds arrays, even of no dimensions
            kinds = [leaf.kind for leaf in self.action_space.leaves]
            leaves = [x[0, ...] if kind == "Box" else x[0] for x, kind in zip(leaves, kinds, strict=True)]
        return self.action_space.nest(leaves), state

    @torch.no_grad()
    def probabilities(self, obs: Any, state: Any = None, mask: Any = None) -> np.ndarray:
        """Return the probability of each discrete action, for one raw observation or for each of a batch.

        The choices of a MultiDiscrete, a MultiBinary or several parts lie end to end, as they do in an action mask.
        """
        if "sampled" not in self.distribution.way():
            raise ValueError("this policy has no probabilities over discrete actions: use q_values or act")
        parts, single = self._tensors(obs)
        array = self.distribution.probabilities(self._checked_outputs(parts, state, mask)[0]).cpu().numpy()
        return array[0] if single else array

    @torch.no_grad()
    def q_values(self, obs: Any, state: Any = None, mask: Any = None) -> np.ndarray:
        """Return the Q-value of each action, for one raw observation or for each of a batch.

        They are in the units of the env's rewards, and an illegal action has -inf.
        """
        if self.head not in Q_HEADS:
            raise ValueError("this policy has no Q-values: use probabilities, value or act")
        parts, single = self._tensors(obs)
        q = self._checked_outputs(parts, state, mask)[0]
        array = (q.masked_fill(q == ILLEGAL, -torch.inf) / self.reward_normalizer.scale).cpu().numpy()
        return array[0] if single else array

    @torch.no_grad()
    def value(self, obs: Any, state: Any = None, mask: Any = None) -> Any:
        """Return the expected discounted return from one raw observation, or from each of a batch."""
        parts, single = self._tensors(obs, whole=self.head == "actor-critic")
        if self.head == "actor-critic":
            values = self.values(self.features(parts, self._state(state, parts))[0])
        elif self.head in Q_HEADS:
            values = self._checked_outputs(parts, state, mask)[0].amax(1)
        else:
            raise ValueError("this policy has no value: its algorithm keeps the critics apart")
        array = (values / self.reward_normalizer.scale).cpu().numpy()
        return float(array[0]) if single else array

    def _tensor(self, value: Any) -> Tensor:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        return tensor.to(self.reward_normalizer.scale.device)

    def _filled(self, parts: Obs) -> Obs:
        """Return the actor's leaves in their places among all the leaves, with zeros in the critic's."""
        given = dict(zip(self.encoder.view.indices, parts, strict=True))
        leaves = enumerate(self.encoder.space.leaves)
        return [given[n] if n in given else parts[0].new_zeros(parts[0].shape[0], *leaf.shape) for n, leaf in leaves]

    def _tensors(self, obs: Any, whole: bool = False) -> tuple[Obs, bool]:
        space = self.encoder.space if whole else self.encoder.view.actors
        try:
            arrays = padded(space, obs, "obs")
        except ValueError as error:
            try:
                arrays = padded(space, obs, "obs", batched=True)
            except ValueError as other:
                raise (error if str(other) == str(error) else ValueError(f"{error}; as a batch, {other}")) from None
        parts = [self._tensor(part) for part in arrays]
        single = parts[0].ndim == len(space.leaves[0].shape)
        for leaf, x in zip(space.leaves, parts, strict=True):
            if tuple(x.shape if single else x.shape[1:]) != leaf.shape:
                wanted = f"the policy takes {leaf.shape}, or a batch"
                raise ValueError(f"obs{leaf.label} has shape {tuple(x.shape)}; {wanted}")
            if "Discrete" in leaf.kind:
                values = x.cpu().numpy()
                if not ((leaf.low <= values) & (values <= leaf.high) & (values % 1 == 0)).all():
                    raise ValueError(f"obs{leaf.label} must be whole numbers from {leaf.low} to {leaf.high}")
        parts = [x[None] for x in parts] if single else parts
        return parts if whole else self._filled(parts), single

    def _state(self, state: State, obs: Obs) -> State:
        blank = state is None and self.state_size
        return torch.zeros(obs[0].shape[0], self.state_size, device=obs[0].device) if blank else state

    def _with_mask(self, parts: Obs, mask: Tensor | None) -> Obs:
        if mask is None and (leaf := mask_leaf(self.encoder.view.actors, self.mask_source)):
            mask = parts[self.encoder.space.leaves.index(leaf)]
        if mask is None and self.mask_source:
            raise ValueError(f"this policy was trained with an action mask ({self.mask_source}): pass mask=")
        return parts if mask is None else [*parts, mask]

    def _checked_outputs(self, parts: Obs, state: State, mask: Any) -> tuple[Tensor, State]:
        if isinstance(mask, tuple) and np.ndim(mask[0]):  # gymnasium's form for MultiDiscrete
            mask = np.concatenate(mask, -1)
        obs = self._with_mask(parts, mask if mask is None else self._tensor(mask))
        if len(obs) > len(parts):
            leaves, size = self.action_space.leaves, self.distribution.size
            if any(leaf.kind == "Box" for leaf in leaves):
                raise ValueError("continuous actions cannot be masked")
            if obs[-1].numel() != len(parts[0]) * size:
                raise ValueError(f"a mask needs {size} entries for each observation, got {obs[-1].shape}")
            choices = obs[-1].reshape(-1, size).split([count for leaf in leaves for count in leaf.counts()], 1)
            if not all(choice.any(1).all() for choice in choices):
                raise ValueError("the action mask is all false: no action is legal")
        return self.predict(obs, self._state(state, parts))
