"""A rollout as an algorithm sees it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from asyncrl.devices.share import Portion, Share
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import Policy, State


class Slots(NamedTuple):
    """What an algorithm gets beside its observations, with the same leading axes, if its `sees` asks for it.

    Attributes:
        agent: The agent's index in the game's `possible_agents`.
        game: The number of the game, or the env, among this rank's `num_envs`.
        state: What the game's `state()` gave with the observation, as floats, or None if it is not asked for.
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
        obs: A list with a [T, B, ...] tensor for each leaf of the raw observations, and then the action mask if any.
        actions: The [T, B, K] raw actions, as `act` gave them.
        rewards: The [T, B] rewards, already clipped and normalised if the settings say so.
        discounts: The [T, B] discounts: gamma, or 0 where an episode terminated.
        first: The [T, B] flags of the observations that begin an episode.
        present: The [T, B] flags that are false at the steps of an absent agent, or None if no agent can be absent.
        state: The memory's [B, ...] state before the first step, or None.
        extras: The [T, B, ...] tensors that `act` recorded.
        ends: The observations that `bootstrap` needs.
        next_obs: What each step led to, an episode's last observation included, if the algorithm `needs_next_obs`.
        slots: Each step's agent, game and state as [T, B, ...], or None unless the algorithm `sees` them.
        end_slots: The same for the N observations that `bootstrap` passes to its function.
        slot_ids: The [B] numbers of the slots that filled the columns, among this process's slots of this policy. Keep
            whatever lasts from one rollout to the next by these, and not by the column. Where envs go at their own
            pace, a slot may fill several columns, which then come in their order.
        versions: The [T, B] numbers of updates that the weights had had when they chose the actions.
        portion: The batch's weight among those of several learners or ranks, which `mean` applies.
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
    slot_ids: Tensor | None = None
    versions: Tensor | None = None
    portion: Portion | None = None

    def bootstrap(self, values: Callable[[Obs, State], Tensor]) -> tuple["Batch", Tensor]:
        """Handle time limits: add gamma × V(final observation) to each truncated step's reward, and set its
        discount to 0. Return the new batch, and the [B] values of the observations that follow the last step.

        Args:
            values: A function from N observations and their memory's state to [N] values.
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
        """Return the [T·B, features] of all the observations. A memory is run through the steps in order.

        Args:
            policy: The algorithm's policy, or its target network.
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
        """Return the mean over the steps that are present, in which all the learners' steps weigh the same.

        Args:
            x: One number for each step. If it has a gradient, the result is this learner's term of that mean, and the
                optimizer combines the terms. If it has none, every learner must make the call.
        """
        mean = _own_mean(self, x)
        if self.portion is None:
            return mean
        mean = mean * self.portion.weight
        return mean if x.requires_grad or not self.portion.share.divides else self.portion.share.average(mean)

    @property
    def size(self) -> Tensor | int:
        """The number of steps that are present, or 1 if there are none."""
        return self.rewards.numel() if self.present is None else self.present.sum().clamp(min=1)

    def shuffle(self, minibatches: int) -> tuple[Tensor, ...]:
        """Return indices for `select` that cover the batch once, in a random order.

        Args:
            minibatches: The number of parts, or fewer if the batch is too small. Several learners each get their
                portion of every part.
        """
        if self.portion and (share := self.portion.share).divides:
            length = len(self.rewards)
            return share.deal_steps(length, minibatches) if self.state is None else share.deal_columns(minibatches)
        count = self.rewards.numel() if self.state is None else len(self.state)
        # Sorting is the slower way on a CPU, but a CUDA graph can hold it.
        order = (
            torch.randperm(count) if self.rewards.is_cpu else torch.rand(count, device=self.rewards.device).argsort()
        )
        return order.tensor_split(min(minibatches, count))

    def select(self, index: Tensor) -> "Batch":
        """Return a minibatch. It has whole columns if the policy has a memory, and otherwise steps as [1, n, ...].

        Args:
            index: One of the tensors that `shuffle` returned.
        """
        dealt = index if self.present is None else None
        if is_empty := not len(index):  # A learner that has no portion of a minibatch goes through it with no weight.
            index = index.new_zeros(1)

        def take(x: Tensor) -> Tensor:
            return x.flatten(0, 1).index_select(0, index)[None] if self.state is None else x.index_select(1, index)

        batch = Batch(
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
            slot_ids=None if self.state is None or self.slot_ids is None else self.slot_ids[index],
            versions=None if self.versions is None else take(self.versions),
        )
        if is_empty:
            batch = batch._replace(present=torch.zeros_like(batch.first))
        return with_portion(batch, self.portion.share, dealt) if self.portion else batch


def with_portion(batch: Batch, share: Share, dealt: Tensor | None = None) -> Batch:
    count = batch.rewards.numel() if batch.present is None else batch.present.sum()
    return batch._replace(portion=share.portion(count, dealt))


def total_size(batch: Batch) -> Tensor | int:
    """Return the number of steps that are present in all the peers' portions."""
    return batch.size if batch.portion is None else batch.portion.total


def _own_mean(batch: Batch, x: Tensor) -> Tensor:
    return x.mean() if batch.present is None else torch.where(batch.present.view(x.shape), x, 0).sum() / batch.size


def variance(batch: Batch, x: Tensor) -> Tensor:
    """Return the variance over this learner's own steps."""
    return x.var(correction=0) if batch.present is None else _own_mean(batch, (x - _own_mean(batch, x)).square())


def standardized(batch: Batch, x: Tensor) -> Tensor:
    """The mean and the variance are those of all the peers' steps, so that their number changes nothing."""
    mean, var = _own_mean(batch, x), variance(batch, x)
    if portion := batch.portion:
        weight = torch.ones_like(mean) * portion.weight * portion.share.fraction
        weights, means, variances = torch.stack(portion.share.peers.gather_tensor(torch.stack([weight, mean, var]))).T
        mean = (weights * means).sum()
        var = (weights * (variances + (means - mean).square())).sum()
    return (x - mean) / (var.sqrt() + 1e-8)
