"""The two updates of a soft actor-critic on the native kernel, with no autograd.

The losses that these must equal are the ones that the algorithm writes in torch, and the tests compare the two.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.sac import _csoft
from asyncrl.algos.sac.critics import Critics
from asyncrl.algos.sac.histogram import LIMIT, Histogram
from asyncrl.learning.draws import Sequences, Transitions
from asyncrl.learning.stats import Stats
from asyncrl.learning.target import Target
from asyncrl.nets.distributions import LOG_STD_RANGE, SquashedGaussian
from asyncrl.nets.encoders import Encoder, Obs
from asyncrl.nets.inference import plan_inference, whole_chain
from asyncrl.nets.layers import MLP, Ensemble
from asyncrl.nets.native import _cnet, _csample, can_take
from asyncrl.nets.native.passes import Activations, Chain, GradientArrays, Members, rows_of
from asyncrl.nets.native.stack import is_untouched, plan_ensemble
from asyncrl.nets.normalizers import ObsNormalizer, can_standardise
from asyncrl.nets.policy import Policy

Softness: TypeAlias = tuple[float, float]  # The temperature and the pessimism.


class Sample:
    """The actor's actions for some features, with what its backward pass needs."""

    def __init__(self, actor: Chain, features: np.ndarray) -> None:
        self.activations = _cnet.forward(actor.layers, actor.arrays, features)
        self.noise = torch.randn((len(features), actor.shape[0] // 2), dtype=torch.float32).numpy()
        self.actions, self.log_probs = _csample.squashed(self.activations[-1], self.noise, *LOG_STD_RANGE)


class SoftUpdate:
    """The twin of SAC's update."""

    parts = Transitions, Policy, Encoder, ObsNormalizer, MLP, SquashedGaussian, Critics, Ensemble, Histogram, Target

    def __init__(self, sac: Any, actor: Chain, critics: Members, targets: Members) -> None:
        self.action_scale = sac.critics.action_scale
        self.histogram = sac.critics.histogram
        self.bins = self.histogram and rows_of(self.histogram.values)
        self.normalizer = next((each.normalizer for each in plan_inference(sac.policy)), None)
        self.encoder = sac.policy.encoder
        self.actor = actor
        self.critics = critics
        self.targets = targets
        self.params = [*actor.params, *critics.params, *targets.params]
        self._followers = [param.detach() for param in targets.params], [param.detach() for param in critics.params]
        self._actor_grads = GradientArrays(actor.params)
        self._critic_grads = GradientArrays(critics.params, critics.split)

    @classmethod
    def plan(cls, sac: Any) -> list["SoftUpdate"]:
        """Plan nothing unless no encoder learns, and the kernel can run the actor and both ensembles whole."""
        policy, both = sac.policy, (sac.critics, sac.targets.module)
        if type(policy) is not Policy or type(policy.distribution) is not SquashedGaussian or sac.shares:
            return []
        if not all(type(each) is Critics and type(each.heads) is Ensemble for each in both):
            return []
        encoders = policy.encoder, *(each.encoder for each in both)
        if not all(type(each) is Encoder and not [*each.parameters()] for each in encoders):
            return []
        histogram = sac.critics.histogram
        if both[0].action_scale != both[1].action_scale or (histogram and type(histogram) is not Histogram):
            return []
        # The twin moves only the layers of the targets.
        if sac.targets.source is not sac.critics or any(len([*each.children()]) > 2 + bool(histogram) for each in both):
            return []
        if any(each._parameters or each._buffers for each in both):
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
        fits = fits and [x.shape for x in members[0].params] == [x.shape for x in members[1].params]
        return [cls(sac, actor, members[0], members[1])] if fits else []

    def suits(self, sac: Any, batch: Transitions | Sequences, actors_turn: bool) -> bool:
        """Tell whether nothing of the user's would be left out: a hook, a frozen weight, or a loss's own gradient."""
        if type(batch) is not Transitions or sac.is_anchored():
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

    def _features(self, obs: Obs) -> np.ndarray:
        if self.normalizer is not None and can_standardise(obs[0]):
            return self.normalizer.standardise(obs[0])
        return rows_of(self.encoder(obs))

    def _values(self, critics: Members, features: np.ndarray, actions: np.ndarray) -> tuple[_csoft.Values, Activations]:
        activations = critics.activations(np.concatenate([features, self.action_scale * actions], 1))
        return _csoft.Values([each[-1] for each in activations], self.bins), activations

    @np.errstate(all="ignore")  # The optimizer reports what is not finite.
    def update(self, sac: Any, batch: Transitions, actors_turn: bool) -> tuple[Stats, Tensor]:
        features, config = self._features(batch.obs), sac.config
        softness = math.exp(sac.log_temperature[0].item()), sac.pessimism.item()
        stats, errors = self._update_critics(sac, batch, features, softness)
        torch._foreach_lerp_(*self._followers, config.tau)
        return stats | self._update_actor(sac, features, softness) if actors_turn else stats, errors

    def _update_critics(
        self, sac: Any, batch: Transitions, features: np.ndarray, softness: Softness
    ) -> tuple[Stats, Tensor]:
        next_features, histogram, optimizer = self._features(batch.next_obs), self.histogram, sac.critic_optimizer
        ahead = Sample(self.actor, next_features)
        ahead_values = self._values(self.targets, next_features, ahead.actions)[0].soft(ahead.log_probs, *softness)
        targets = batch.rewards.numpy() + batch.discounts.numpy() * ahead_values
        spread = histogram and _csoft.spread(targets, rows_of(histogram.places), histogram.blur, LIMIT)
        values, activations = self._values(self.critics, features, batch.actions.numpy())
        slopes, errors, q_loss = values.loss_slopes(targets, spread, batch.weights.numpy())
        optimizer.begin_step(sac.context.undisturbed)
        self.critics.add_gradients(activations, slopes, False, self._critic_grads())
        stats = _scalars(q_loss=q_loss, q_mean=values.q.sum() / values.q.size) | {"grad_norm": optimizer.end_step()}
        return stats, torch.from_numpy(errors)

    def _update_actor(self, sac: Any, features: np.ndarray, softness: Softness) -> Stats:
        sample, optimizer, temperature = Sample(self.actor, features), sac.actor_optimizer, softness[0]
        count, width = sample.actions.shape
        values, activations = self._values(self.critics, features, sample.actions)
        loss, entropy = -values.soft(sample.log_probs, *softness).sum() / count, -sample.log_probs.sum() / count
        slopes = self.action_scale * self.critics.add_gradients(activations, values.soft_slopes(), True)[:, -width:]
        outputs = sample.activations[-1]
        grad = _csoft.actor_slopes(outputs, sample.noise, sample.actions, slopes, temperature, *LOG_STD_RANGE)
        optimizer.begin_step(sac.context.undisturbed)
        _cnet.backward(self.actor.layers, self.actor.arrays, False, self._actor_grads(), sample.activations, grad)
        sac.log_temperature[0].grad.fill_(entropy - sac.target_entropy)
        optimizer.end_step()
        return _scalars(policy_loss=loss, entropy=entropy, temperature=temperature)


def _scalars(**values: float) -> Stats:
    return {name: torch.scalar_tensor(float(value)) for name, value in values.items()}
