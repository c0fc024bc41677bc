"""The two updates of a soft actor-critic on the native kernel, with no autograd.

The losses that these must equal are the ones that the algorithm writes in torch, and the tests compare the two.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.sac.critics import Critics
from asyncrl.algos.sac.histogram import Histogram
from asyncrl.learning.replay import Sequences, Transitions
from asyncrl.learning.stats import Stats
from asyncrl.learning.target import Target
from asyncrl.nets.distributions import HALF_LOG_TAU, LOG_STD_RANGE, SquashedGaussian
from asyncrl.nets.encoders import Encoder
from asyncrl.nets.inference import whole_chain
from asyncrl.nets.layers import MLP, Ensemble
from asyncrl.nets.native import _cnet, can_take
from asyncrl.nets.native.passes import Chain, Members, in_memory_order, rows_of
from asyncrl.nets.native.stack import is_untouched, plan_ensemble
from asyncrl.nets.policy import Policy


def shares_of(q: np.ndarray, pessimism: float, gap: float) -> np.ndarray:
    """Return each critic's [2, N] part in the value of an action, as in `soft_values`."""
    distances = q[::-1] - q
    doubt = min(float(np.sort(abs(distances[0]))[q.shape[1] // 2]) / gap, 1) if gap else 1
    return 0.5 + 0.5 * pessimism * doubt * np.sign(distances)


class Sample:
    """The actor's actions for some features, with what its backward pass needs."""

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
    """The critics' [2, N] values of some actions, with what their backward pass needs."""

    def __init__(self, critics: Members, histogram: Histogram | None, inputs: np.ndarray) -> None:
        self.histogram = histogram
        outputs, self.activations = critics.forward(inputs)
        if histogram:
            self.probs = torch.from_numpy(outputs).softmax(-1).numpy()
            self.q = np.einsum("cnb,b", self.probs, histogram.values.numpy())
        else:
            self.q = outputs[..., 0]

    def loss_slopes(self, targets: np.ndarray) -> np.ndarray:
        """Return the gradient of each value's loss with respect to the critics' outputs."""
        if self.histogram:
            return self.probs - self.histogram.spread(torch.from_numpy(targets)).numpy()
        return 2 * (self.q - targets)[..., None]

    def slopes(self) -> np.ndarray | float:
        """Return the gradient of each value itself."""
        return self.probs * (self.histogram.values.numpy() - self.q[..., None]) if self.histogram else 1.0


class SoftUpdate:
    """The twin of SAC's update."""

    parts = Transitions, Policy, Encoder, MLP, SquashedGaussian, Critics, Ensemble, Histogram, Target

    def __init__(self, sac: Any, actor: Chain, critics: Members, targets: Members) -> None:
        self.action_scale = sac.critics.action_scale
        self.histogram = sac.critics.histogram
        self.encoder = sac.policy.encoder
        self.actor = actor
        self.critics = critics
        self.targets = targets
        self.params = [*actor.params, *critics.params, *targets.params]

    @classmethod
    def plan(cls, sac: Any) -> list["SoftUpdate"]:
        """Plan nothing unless no encoder learns, and the kernel can run the actor and both ensembles whole."""
        policy, both = sac.policy, (sac.critics, sac.targets.module)
        if type(policy) is not Policy or type(policy.distribution) is not SquashedGaussian or policy.state_size:
            return []
        if not all(type(each) is Critics and type(each.heads) is Ensemble for each in both):
            return []
        encoders = policy.encoder, *(each.encoder for each in both)
        if not all(type(each) is Encoder and not [*each.parameters()] for each in encoders):
            return []
        histogram = sac.critics.histogram
        if both[0].action_scale != both[1].action_scale or (histogram and type(histogram) is not Histogram):
            return []
        if not all(is_untouched(each) for part in (policy, sac.critics, sac.targets) for each in part.modules()):
            return []
        actor = whole_chain(policy.actor, policy.encoder.size)
        if not actor or actor.shape != (policy.distribution.size,) or actor.layers[-1].activation:
            return []
        members = [step for each in both for step in plan_ensemble(each.heads) if isinstance(step, Members)]
        shapes = [(len(each.members), each.params[0].shape[1], each.params[-1].shape[-1]) for each in members]
        outputs = len(histogram.values) if histogram else 1
        fits = shapes == [(2, policy.encoder.size + policy.distribution.size // 2, outputs)] * 2
        return [cls(sac, actor, members[0], members[1])] if fits else []

    def suits(self, sac: Any, batch: Transitions | Sequences, actors_turn: bool) -> bool:
        """Tell whether nothing of the user's would be left out: a hook, a frozen weight, or a loss's own gradient."""
        if type(batch) is not Transitions:
            return False
        learnt = *self.actor.params, *self.critics.params, sac.log_temperature[0]
        numbers = batch.rewards, batch.discounts, batch.weights
        return (
            can_take(batch.rewards)
            and all(x.requires_grad and not x._backward_hooks for x in learnt)
            and not any(x.requires_grad for x in (*batch.obs, batch.actions, *numbers))
            and all(x.dtype is torch.float32 and x.shape == batch.actions.shape[:1] for x in numbers)
            and batch.actions.dtype is torch.float32
            and batch.actions.shape[1:] == (self.actor.shape[0] // 2,)
        )

    def _values(self, critics: Members, features: np.ndarray, actions: np.ndarray) -> Values:
        return Values(critics, self.histogram, np.concatenate([features, self.action_scale * actions], 1))

    @np.errstate(all="ignore")  # The optimizer reports what is not finite.
    def update(self, sac: Any, batch: Transitions, actors_turn: bool) -> tuple[Stats, Tensor]:
        stats, errors, features = self._update_critics(sac, batch)
        sac.targets.update(sac.config.tau)
        return stats | self._update_actor(sac, features) if actors_turn else stats, errors

    def _update_critics(self, sac: Any, batch: Transitions) -> tuple[Stats, Tensor, Tensor]:
        """Return the scalars, each transition's larger error, and the features of its observation."""
        config, optimizer, temperature = sac.config, sac.critic_optimizer, sac.log_temperature[0].exp().item()
        next_features = rows_of(self.encoder(batch.next_obs))
        ahead = Sample(self.actor, next_features)
        next_q = self._values(self.targets, next_features, ahead.actions).q
        shares = shares_of(next_q, config.pessimism, config.pessimism_gap)
        ahead_values = (shares * next_q).sum(0) - temperature * ahead.log_probs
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

    def _update_actor(self, sac: Any, features: Tensor) -> Stats:
        config, optimizer, log_temperature = sac.config, sac.actor_optimizer, sac.log_temperature[0]
        sample, temperature = Sample(self.actor, rows_of(features)), log_temperature.exp().item()
        count, width = sample.actions.shape
        values = self._values(self.critics, features.numpy(), sample.actions)
        shares = shares_of(values.q, config.pessimism, config.pessimism_gap)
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
        log_temperature.grad.fill_(entropy - sac.target_entropy)
        optimizer.end_step()
        return _scalars(policy_loss=-temperature * entropy - value, entropy=entropy, temperature=temperature)


def _scalars(**values: float) -> Stats:
    return {name: torch.scalar_tensor(float(value)) for name, value in values.items()}
