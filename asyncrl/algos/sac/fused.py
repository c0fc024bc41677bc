"""The two updates of a soft actor-critic on the native kernel, with no autograd.

The losses that these must equal are the ones that the algorithm writes in torch, and the tests compare the two.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.algos.sac.histogram import Histogram
from asyncrl.learning.optimizer import Optimizer
from asyncrl.learning.replay import Transitions
from asyncrl.learning.stats import Stats
from asyncrl.nets.distributions import HALF_LOG_TAU, LOG_STD_RANGE, SquashedGaussian
from asyncrl.nets.inference import whole_chain
from asyncrl.nets.layers import Ensemble
from asyncrl.nets.native import _cnet, can_take
from asyncrl.nets.native.passes import Chain, Members, in_memory_order, rows_of
from asyncrl.nets.native.stack import is_untouched, plan_ensemble
from asyncrl.nets.policy import Policy


class Pessimism(NamedTuple):
    """An action's value lies this far from the critics' mean towards the lower one: `most`, or less if they agree."""

    most: float
    gap: float  # The pessimism falls in proportion once the median gap between the critics is below this.

    def of(self, q: Tensor) -> Tensor | float:
        if not self.gap:
            return self.most
        gaps = (q[0] - q[1]).detach().abs().sort().values
        return self.most * (gaps[len(gaps) // 2] / self.gap).clamp(max=1)

    def shares(self, q: np.ndarray) -> np.ndarray:
        """Returns each critic's [2, N] part in the value of an action."""
        gaps = q[::-1] - q
        doubt = min(float(np.sort(abs(gaps[0]))[q.shape[1] // 2]) / self.gap, 1) if self.gap else 1
        return 0.5 + 0.5 * self.most * doubt * np.sign(gaps)


class Sample:
    """These are the actor's actions for some features, with what its backward pass needs."""

    def __init__(self, actor: Chain, features: np.ndarray) -> None:
        self.activations = _cnet.forward(actor.layers, actor.arrays, features)
        mean, unclipped = np.hsplit(self.activations[-1], 2)
        log_std = unclipped.clip(*LOG_STD_RANGE)
        noise = torch.randn(mean.shape).numpy()
        self.is_free = log_std == unclipped
        self.offsets = noise * np.exp(log_std)
        x = mean + self.offsets
        self.actions = np.tanh(x)
        terms = 2 * (abs(x) + np.log1p(np.exp(-2 * abs(x)))) - log_std - 0.5 * noise * noise
        self.log_probs = terms.sum(1) - (HALF_LOG_TAU + math.log(4)) * mean.shape[1]


class Values:
    """These are the critics' [2, N] values of some actions, with what their backward pass needs."""

    def __init__(self, critics: Members, histogram: Histogram | None, inputs: np.ndarray) -> None:
        self.histogram = histogram
        outputs, self.activations = critics.forward(inputs)
        if histogram:
            self.probs = torch.from_numpy(outputs).softmax(-1).numpy()
            self.q = np.einsum("cnb,b", self.probs, histogram.values.numpy())
        else:
            self.q = outputs[..., 0]

    def loss_slopes(self, targets: np.ndarray) -> np.ndarray:
        """Returns the gradient of each value's loss with respect to the critics' outputs."""
        if self.histogram:
            return self.probs - self.histogram.spread(torch.from_numpy(targets)).numpy()
        return 2 * (self.q - targets)[..., None]

    def slopes(self) -> np.ndarray | float:
        """Returns the gradient of each value itself."""
        return self.probs * (self.histogram.values.numpy() - self.q[..., None]) if self.histogram else 1.0


class SoftUpdates:
    def __init__(
        self,
        policy: Policy,
        actor: Chain,
        critics: Members,
        targets: Members,
        action_scale: float,
        histogram: Histogram | None,
    ) -> None:
        self.action_scale = action_scale
        self.histogram = histogram
        self.encoder = policy.encoder
        self.actor = actor
        self.critics = critics
        self.targets = targets
        self.params = [*actor.params, *critics.params, *targets.params]

    def suits(self, batch: Transitions, log_temperature: Tensor) -> bool:
        """Tells whether nothing of the user's would be left out: a hook, a frozen weight, or a loss's own gradient."""
        learnt = *self.actor.params, *self.critics.params, log_temperature
        numbers = batch.rewards, batch.discounts, batch.weights
        return (
            can_take(batch.rewards)
            and torch.get_num_threads() == 1
            and all(x.requires_grad and not x._backward_hooks for x in learnt)
            and not any(x.requires_grad for x in (*batch.obs, batch.actions, *numbers))
            and all(x.dtype is torch.float32 and x.shape == batch.actions.shape[:1] for x in numbers)
            and batch.actions.dtype is torch.float32
            and batch.actions.shape[1:] == (self.actor.shape[0] // 2,)
        )

    def _values(self, critics: Members, features: np.ndarray, actions: np.ndarray) -> Values:
        return Values(critics, self.histogram, np.concatenate([features, self.action_scale * actions], 1))

    @np.errstate(all="ignore")  # The optimizer reports what is not finite.
    def critics_step(
        self, batch: Transitions, log_temperature: Tensor, pessimism: Pessimism, optimizer: Optimizer
    ) -> tuple[Stats, Tensor, Tensor]:
        """Returns the scalars, each transition's larger error, and the features of its observation."""
        next_features = rows_of(self.encoder(batch.next_obs))
        ahead = Sample(self.actor, next_features)
        next_q = self._values(self.targets, next_features, ahead.actions).q
        ahead_values = (pessimism.shares(next_q) * next_q).sum(0) - log_temperature.exp().item() * ahead.log_probs
        targets = batch.rewards.numpy() + batch.discounts.numpy() * ahead_values
        features = self.encoder(batch.obs)
        values = self._values(self.critics, features.numpy(), batch.actions.numpy())
        q = values.q
        errors, weights = q - targets, batch.weights.numpy() / q.size
        slopes = values.loss_slopes(targets) * weights[:, None]

        optimizer.begin_step()
        grads = [x.grad.numpy() for x in self.critics.params if x.grad is not None]
        self.critics.add_gradients(values.activations, slopes, False, grads)
        stats = _scalars(q_loss=(errors**2 @ weights).sum(), q_mean=q.mean()) | {"grad_norm": optimizer.end_step()}
        return stats, torch.from_numpy(abs(errors).max(0)), features

    @np.errstate(all="ignore")
    def actor_step(
        self, features: Tensor, log_temperature: Tensor, pessimism: Pessimism, entropy_goal: float, optimizer: Optimizer
    ) -> Stats:
        sample, temperature = Sample(self.actor, rows_of(features)), log_temperature.exp().item()
        count, width = sample.actions.shape
        values = self._values(self.critics, features.numpy(), sample.actions)
        shares = pessimism.shares(values.q)
        value = (shares * values.q).sum(0).mean()
        to_inputs = self.critics.add_gradients(values.activations, shares[..., None] * values.slopes(), True)
        slope = self.action_scale * to_inputs[:, -width:]
        to_mean = (2 * temperature * sample.actions - slope * (1 - sample.actions**2)) / count
        to_log_std = (to_mean * sample.offsets - temperature / count) * sample.is_free
        entropy = -float(sample.log_probs.mean())

        optimizer.begin_step()
        grads = [in_memory_order(x.grad).numpy() for x in self.actor.params if x.grad is not None]
        to_outputs = np.concatenate([to_mean, to_log_std], 1)
        _cnet.backward(self.actor.layers, self.actor.arrays, False, grads, sample.activations, to_outputs)
        assert log_temperature.grad is not None
        log_temperature.grad.fill_(entropy - entropy_goal)
        optimizer.end_step()
        return _scalars(policy_loss=-temperature * entropy - value, entropy=entropy, temperature=temperature)


def _scalars(**values: float) -> Stats:
    return {name: torch.scalar_tensor(float(value)) for name, value in values.items()}


def plan_soft_updates(
    policy: Policy, critics: nn.Module, targets: nn.Module, action_scale: float, histogram: Histogram | None
) -> list[SoftUpdates]:
    """Plans nothing unless the encoder learns nothing, and the kernel can run the actor and both ensembles whole."""
    encoder, ensembles = policy.encoder, (critics, targets)
    if type(policy) is not Policy or type(policy.distribution) is not SquashedGaussian or policy.lstm is not None:
        return []
    if encoder.cnns or encoder.model is not None or not all(map(is_untouched, policy.modules())):
        return []
    if not all(type(each) is Ensemble and is_untouched(each) for each in ensembles):
        return []
    actor = whole_chain(policy.actor, encoder.size)
    if not actor or actor.shape != (policy.distribution.size,) or actor.layers[-1].activation:
        return []
    members = [step for each in ensembles for step in plan_ensemble(each) if isinstance(step, Members)]
    shapes = [(len(each.members), each.params[0].shape[1], each.params[-1].shape[-1]) for each in members]
    outputs = len(histogram.values) if histogram else 1
    fits = shapes == [(2, encoder.size + policy.distribution.size // 2, outputs)] * 2
    return [SoftUpdates(policy, actor, members[0], members[1], action_scale, histogram)] if fits else []
