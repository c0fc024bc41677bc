"""A rollout as an algorithm sees it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from asyncrl.devices.peers import Peers
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import Policy, State


class Slots(NamedTuple):
    """An algorithm gets these beside its observations if its `sees` asks for them. They have the same leading axes.

    Attributes:
        agent: This is the agent's index in the game's `possible_agents`.
        game: This is the number of the game, or the env, among this rank's `num_envs`.
        state: This is what the game's `state()` gave with the observation, as floats, or None if it is not asked for.
    """

    agent: Tensor
    game: Tensor
    state: Tensor | None = None


class Ends(NamedTuple):
    """`obs` has the B observations that follow the last step, and then the true last one of each truncated episode."""

    obs: Obs
    state: State
    truncated: Tensor  # Those episodes ended at these steps, each given as t·B + b.


class Batch(NamedTuple):
    """A batch holds T steps of each of B slots, on the run's device. A slot is an env, or one agent of a game.

    Attributes:
        obs: The list has a [T, B, ...] tensor for each leaf of the raw observations, and then the action mask if any.
        actions: These are the [T, B, K] raw actions, as `act` gave them.
        rewards: The [T, B] rewards are already clipped and normalised, if the settings say so.
        discounts: These [T, B] are the discount factor, or 0 where an episode terminated.
        first: These [T, B] flags mark the observations that begin an episode.
        present: These [T, B] flags are false at the steps of an absent agent. It is None if no agent can be absent.
        state: This is the LSTM's [B, ...] state before the first step, or None.
        extras: These [T, B, ...] tensors are what `act` recorded.
        ends: This holds the observations that `bootstrap` needs.
        next_obs: If the algorithm `needs_next_obs`, each step led to these, an episode's last observation included.
        slots: These [T, B, ...] tell each step's agent, game and state, or are None unless the algorithm `sees` them.
        end_slots: These go likewise with the N observations that `bootstrap` passes to its function.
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
    next_obs: Obs | None = None
    slots: Slots | None = None
    end_slots: Slots | None = None

    def bootstrap(self, values: Callable[[Obs, State], Tensor]) -> tuple["Batch", Tensor]:
        """Handles time limits: adds gamma × V(final observation) to each truncated step's reward, and sets its
        discount to 0. Returns the new batch, and the [B] values of the observations that follow the last step.

        Args:
            values: This function maps N observations and their LSTM state to [N] values.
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
        """Returns the [T·B, features] of all the observations. An LSTM is run through the steps in order.

        Args:
            policy: This is the algorithm's policy, or its target network.
        """
        return policy.features(self.obs, self.state, self.first, self.present)[0]

    def log_prob_and_entropy(self, policy: Policy, outputs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the [T, B] log-probabilities of the batch's actions, and the [T, B] entropies.

        Args:
            policy: The policy whose present weights give both, with gradients.
            outputs: Its outputs for this batch, if they are at hand. They save a second pass.
        """
        if outputs is None:
            outputs = policy.outputs(self.features(policy), self.obs)
        log_probs, entropies = policy.distribution.log_prob_and_entropy(outputs, self.actions.flatten(0, 1))
        return log_probs.view_as(self.rewards), entropies.view_as(self.rewards)

    def mean(self, x: Tensor) -> Tensor:
        """Returns the mean over the steps that are present.

        Args:
            x: This tensor has one number for each step.
        """
        if self.present is None:
            return x.mean()
        return torch.where(self.present.view(x.shape), x, 0).sum() / self.size

    @property
    def size(self) -> Tensor | int:
        """This is the number of steps that are present, or 1 if there are none."""
        return self.rewards.numel() if self.present is None else self.present.sum().clamp(min=1)

    def shuffle(self, minibatches: int) -> tuple[Tensor, ...]:
        """Returns indices for `select` that cover the batch once, in a random order.

        Args:
            minibatches: The batch is split into this many parts, or into fewer if it is too small.
        """
        count = self.rewards.numel() if self.state is None else len(self.state)
        # Sorting is the slower way on a CPU, but a CUDA graph can hold it.
        order = (
            torch.randperm(count) if self.rewards.is_cpu else torch.rand(count, device=self.rewards.device).argsort()
        )
        return order.tensor_split(min(minibatches, count))

    def select(self, index: Tensor) -> "Batch":
        """Returns a minibatch. It has whole columns if the policy has an LSTM, and otherwise steps as [1, n, ...].

        Args:
            index: This is one of the tensors that `shuffle` returned.
        """

        def take(x: Tensor) -> Tensor:
            return x.flatten(0, 1).index_select(0, index)[None] if self.state is None else x.index_select(1, index)

        return Batch(
            obs=[take(x) for x in self.obs],
            next_obs=self.next_obs and [take(x) for x in self.next_obs],
            actions=take(self.actions),
            rewards=take(self.rewards),
            discounts=take(self.discounts),
            first=take(self.first),
            present=None if self.present is None else take(self.present),
            state=None if self.state is None else self.state[index],
            extras={name: take(x) for name, x in self.extras.items()},
            ends=None,
            slots=tree_map_only(Tensor, take, self.slots) if self.slots else None,
        )


def variance(batch: Batch, x: Tensor) -> Tensor:
    return x.var(correction=0) if batch.present is None else batch.mean((x - batch.mean(x)).square())


def standardized(batch: Batch, x: Tensor, peers: Peers) -> Tensor:
    """The mean and the variance are those of all the learners' steps, so that their number changes nothing."""
    mean, var = batch.mean(x), variance(batch, x)
    if peers.size > 1:
        means, variances = torch.stack(peers.gather_tensor(torch.stack([mean, var]))).T
        mean, var = means.mean(), variances.mean() + means.var(correction=0)
    return (x - mean) / (var.sqrt() + 1e-8)
