"""A rollout as an algorithm sees it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import Policy, State


class Ends(NamedTuple):
    """The B observations that follow the last step, and then the true last one of each of K truncated episodes."""

    obs: Obs
    state: State
    truncated: Tensor  # [K]: where those episodes ended, as t·B + b


class Batch(NamedTuple):
    """T steps of each of B slots, on the run's device.

    Attributes:
        obs: the leaves of the raw observations, each [T, B, ...], and then the action mask if there is one.
        actions: [T, B, K], raw, as `act` gave them.
        rewards: [T, B], clipped and normalised as the settings say.
        discounts: [T, B]: the discount, or 0 where an episode terminated.
        first: [T, B]: the observation begins an episode.
        present: [T, B]: the step is a transition, and not an absent agent's. None if that always holds.
        state: [B, ...], the LSTM's before the first step, or None.
        extras: [T, B, ...] tensors: what `act` recorded.
        ends: what `bootstrap` needs.
    """

    obs: Obs
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    first: Tensor
    present: Tensor | None
    state: State
    extras: dict[str, Tensor]
    ends: Ends | None

    def bootstrap(self, values: Callable[[Obs, State], Tensor]) -> tuple["Batch", Tensor]:
        """Returns the batch with each truncation paid its last observation's discounted value, after which it is an
        ending like any other; and the [B] values that follow the last step.

        Args:
            values: maps N observations and their state to [N] values.
        """
        assert self.ends, "this batch is bootstrapped already"
        obs, state, truncated = self.ends
        with torch.no_grad():
            found = values(obs, state)
        if not len(truncated):
            return self._replace(ends=None), found
        last, final = found.split([len(found) - len(truncated), len(truncated)])
        discounts = self.discounts.flatten()
        rewards = self.rewards.flatten().index_add(0, truncated, discounts[truncated] * final)
        discounts = discounts.index_fill(0, truncated, 0)
        shape = self.rewards.shape
        return self._replace(rewards=rewards.view(shape), discounts=discounts.view(shape), ends=None), last

    def features(self, policy: Policy) -> Tensor:
        """[T·B, features], with the LSTM run through the steps.

        Args:
            policy: the algorithm's, or its target.
        """
        return policy.features(self.obs, self.state, self.first, self.present)[0]

    def mean(self, x: Tensor) -> Tensor:
        """The mean over the steps that are present.

        Args:
            x: one number for each step.
        """
        if self.present is None:
            return x.mean()
        return torch.where(self.present.view(x.shape), x, 0).sum() / self.size

    @property
    def size(self) -> Tensor | int:
        """The steps that are present, and at least 1."""
        return self.rewards.numel() if self.present is None else self.present.sum().clamp(min=1)

    def shuffle(self, minibatches: int) -> tuple[Tensor, ...]:
        """Indices for `select` that cover the batch once, in a random order.

        Args:
            minibatches: how many, if there is enough to go round.
        """
        count = self.rewards.numel() if self.state is None else len(self.state)
        return torch.rand(count, device=self.rewards.device).argsort().tensor_split(min(minibatches, count))

    def select(self, index: Tensor) -> "Batch":
        """A minibatch: whole columns for a policy with memory, and otherwise single steps as [1, n, ...].

        Args:
            index: one of `shuffle`'s.
        """

        def take(x: Tensor) -> Tensor:
            return x.flatten(0, 1).index_select(0, index)[None] if self.state is None else x.index_select(1, index)

        return Batch(
            obs=[take(x) for x in self.obs],
            actions=take(self.actions),
            rewards=take(self.rewards),
            discounts=take(self.discounts),
            first=take(self.first),
            present=None if self.present is None else take(self.present),
            state=None if self.state is None else self.state[index],
            extras={name: take(x) for name, x in self.extras.items()},
            ends=None,
        )
