"""An update by the clipped surrogate loss on the native kernel, with no autograd between the features and the loss.

On a small network, autograd and torch's calls take three times as long as the arithmetic. The loss that this must
equal is the one that the algorithm writes in torch, and the tests compare the two.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.ppo import _closs
from asyncrl.learning.batch import Batch
from asyncrl.learning.stats import Stats
from asyncrl.nets.distributions import BOUND_WEIGHT, FLOOR_WEIGHT, ILLEGAL, Categorical, Gaussian
from asyncrl.nets.encoders import Encoder, Obs
from asyncrl.nets.inference import plan_inference, whole_chain, whole_lstm
from asyncrl.nets.layers import MLP
from asyncrl.nets.memory import LSTM
from asyncrl.nets.native import _cnet, can_take
from asyncrl.nets.native._clstm import Sequence
from asyncrl.nets.native.passes import CHUNK_ROWS, Chain, GradientArrays, rows_of
from asyncrl.nets.native.stack import is_untouched
from asyncrl.nets.normalizers import ObsNormalizer, can_standardise
from asyncrl.nets.policy import Policy

STATS = "policy_loss", "entropy", "approx_kl", "clip_fraction", "value_loss"


class Surrogate:
    """The twin of `PPO.update`."""

    parts = Batch, Policy, Encoder, ObsNormalizer, MLP, LSTM, Categorical, Gaussian

    def __init__(self, policy: Policy, actor: Chain, critic: Chain, distribution: Categorical | Gaussian) -> None:
        self.policy = policy
        self.actor = actor
        self.critic = critic
        self.distribution = distribution
        self.lstm = [] if policy.privileged else whole_lstm(policy.lstm, policy.encoder.size, np.inf)
        self.params = [*actor.params, *critic.params, *self.lstm, *distribution.parameters()]
        if isinstance(distribution, Gaussian):
            self.bound_weights = BOUND_WEIGHT * distribution.closed.numpy()
        # This is the whole encoder, if the policy has one that only standardises.
        self.normalizer = next((each.normalizer for each in plan_inference(policy) if not each.cnns), None)
        self._gradient_arrays = GradientArrays(self.params)

    @classmethod
    def plan(cls, ppo: Any) -> list["Surrogate"]:
        """Plan nothing unless the kernel can run both heads whole, and the actions are all of one kind."""
        policy = ppo.policy
        distribution = policy.distribution
        if type(policy) is not Policy or policy.critic is None:
            return []
        if type(distribution) is not Categorical and type(distribution) is not Gaussian:
            return []
        actor, critic = whole_chain(policy.actor, policy.actor_size), whole_chain(policy.critic, policy.feature_size)
        if not (actor and critic and is_untouched(policy) and is_untouched(distribution)):
            return []
        fits = (actor.shape, critic.shape) == ((distribution.size,), (1,))
        ends_linear = not (actor.layers[-1].activation or critic.layers[-1].activation)
        return [cls(policy, actor, critic, distribution)] if fits and ends_linear else []

    def suits(self, ppo: Any, batch: Batch, index: Tensor) -> bool:
        """Tell whether nothing would be left out: an option, a hook, a frozen weight, or a loss's own gradient."""
        config = ppo.config
        has_options = config.sum_losses or config.clip_value or config.normalize_advantages == "minibatch"
        if has_options or config.conventions != "asyncrl" or type(batch) is not Batch:
            return False
        fields = batch.actions, *(batch.extras[name] for name in ("prox_log_probs", "advantages", "targets"))
        return (
            can_take(batch.rewards)
            and all(x.requires_grad and x.grad is not None and not x._backward_hooks for x in self.params)
            and not any(x.requires_grad for x in fields)
            and all(x.dtype is torch.float32 and x.shape == batch.rewards.shape for x in fields[1:])
            and batch.actions.dtype is (torch.float32 if isinstance(self.distribution, Gaussian) else torch.int64)
        )

    def update(self, ppo: Any, batch: Batch, index: Tensor) -> Stats:
        """Learn from the steps at `index`. The batch's extras hold "prox_log_probs", "advantages" and "targets"."""
        optimizer = ppo.optimizer
        params = optimizer.begin_step(ppo.context.undisturbed)
        steps = rows_of(index)
        if batch.state is not None:  # The index chooses whole columns.
            steps = np.arange(batch.rewards.numel()).reshape(batch.rewards.shape)[:, steps].ravel()
        if batch.present is not None:
            steps = steps[batch.present.numpy().ravel()[steps]]
        sums = np.zeros(len(STATS))
        # On several learners, a step weighs as it would in the whole minibatch.
        count: float = len(steps)
        if batch.portion:
            share = batch.portion.share
            count = share.total(len(steps), index if batch.present is None else None) * share.fraction
        if len(steps):
            obs = [torch.from_numpy(x.flatten(0, 1).numpy().take(steps, 0)) for x in batch.obs]
            illegal = obs[-1].numpy().reshape(len(steps), -1) == 0 if len(obs) > self.policy.obs_leaves else None
            heads = partial(self._backward, batch, steps, illegal, ppo, count, sums)
            if self.lstm and batch.state is not None and batch.present is None:
                features = self.policy.encoder(obs)
                grad = self._through_lstm(features, batch.state, batch.first, rows_of(index), heads)
            else:
                features = self._features(batch, index, obs)
                grad = heads(rows_of(features), features.requires_grad)
            if features.requires_grad:
                features.backward(torch.from_numpy(grad), inputs=params)
        means = torch.from_numpy((sums / (count or 1)).astype(np.float32)).unbind()
        return {**dict(zip(STATS, means, strict=True)), "grad_norm": optimizer.end_step()}

    def _through_lstm(
        self, x: Tensor, state: Tensor, first: Tensor, columns: np.ndarray, heads: Callable[..., np.ndarray]
    ) -> np.ndarray:
        """Add the gradients of the LSTM and the heads to their parameters', and return that of the encoder's `x`."""
        rows, width, size = rows_of(x), x.shape[1], state.shape[1] // 2
        begins, weights = first.numpy().take(columns, 1), [rows_of(weight) for weight in self.lstm]
        sequence = Sequence(rows.reshape(*begins.shape, width), begins, rows_of(state).take(columns, 0), weights)
        after = sequence.after.reshape(len(rows), -1)
        grad = heads(np.concatenate([rows, after[:, :size]], 1), True)
        dafter = np.zeros_like(after)
        dafter[:, :size] = grad[:, width:]
        dx, _, *dweights = sequence.backward(dafter.reshape(sequence.after.shape), x.requires_grad)
        start = len(self.actor.params) + len(self.critic.params)
        for total, own in zip(self._gradient_arrays()[start:], dweights, strict=False):
            total += own.T
        return grad[:, :width] + dx.reshape(rows.shape) if x.requires_grad else dx

    def _features(self, batch: Batch, index: Tensor, obs: Obs) -> Tensor:
        """Return the features of the steps that are present, which have the observations `obs`."""
        if batch.state is None:
            if self.normalizer is not None and can_standardise(obs[0]):
                return torch.from_numpy(self.normalizer.standardise(obs[0]))
            return self.policy.features(obs)[0]
        state, first = batch.state.index_select(0, index), batch.first.index_select(1, index)
        if batch.present is None:
            return self.policy.features(obs, state, first)[0]
        present = batch.present[:, index]
        return self.policy.features([x[:, index] for x in batch.obs], state, first, present)[0][present.flatten()]

    def _backward(
        self,
        batch: Batch,
        steps: np.ndarray,
        illegal: np.ndarray | None,
        ppo: Any,
        count: float,
        sums: np.ndarray,
        rows: np.ndarray,
        to_input: bool,
    ) -> np.ndarray:
        """Add the heads' gradients to their parameters', and return that of the features' `rows` if `to_input`."""
        config, floor = ppo.config, float(ppo.floor)
        old_log_probs, advantages, targets = (
            rows_of(batch.extras[name]).ravel() for name in ("prox_log_probs", "advantages", "targets")
        )
        actions = rows_of(batch.actions).reshape(len(targets), -1)
        loss = _closs.Loss(old_log_probs, advantages, config.clip, config.entropy_weight, 1 / count, sums)
        grads = self._gradient_arrays()
        feature_grads, width = [], self.policy.actor_size
        for start in range(0, len(steps), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            values = _cnet.forward(self.actor.layers, self.actor.arrays, np.ascontiguousarray(rows[chunk, :width]))
            outputs, grad = values[-1], np.empty_like(values[-1])
            if illegal is not None:
                outputs[illegal[chunk]] = ILLEGAL
            if isinstance(self.distribution, Gaussian):
                log_std = rows_of(self.distribution.log_std)
                loss.gaussian(steps[chunk], outputs, actions, log_std, self.bound_weights, grad, grads[-1])
            else:
                loss.categorical(steps[chunk], outputs, actions, self.distribution.counts, grad)
                if floor:
                    scale = FLOOR_WEIGHT / count
                    _closs.add_shortfall(outputs, self.distribution.counts, floor, ILLEGAL / 2, scale, grad)
            if illegal is not None:
                grad[illegal[chunk]] = 0
            from_actor = _cnet.backward(self.actor.layers, self.actor.arrays, to_input, grads, values, grad)

            values = _cnet.forward(self.critic.layers, self.critic.arrays, rows[chunk])
            errors = values[-1][:, 0] - targets[steps[chunk]]
            sums[-1] += errors @ errors
            grad = errors[:, None] * (2 * config.value_weight / count)
            critic_grads = grads[len(self.actor.params) :]
            from_critic = _cnet.backward(self.critic.layers, self.critic.arrays, to_input, critic_grads, values, grad)
            from_critic[:, :width] += from_actor
            feature_grads.append(from_critic)
        return np.concatenate(feature_grads)
