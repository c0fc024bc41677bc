"""An update by the clipped surrogate loss on the native kernel, with no autograd between the features and the loss.

On a small network, autograd and torch's calls take three times as long as the arithmetic. The loss that this must
equal is the one that the algorithm writes in torch, and the tests compare the two.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.ppo import _closs
from asyncrl.learning.batch import Batch
from asyncrl.learning.optimizer import Optimizer
from asyncrl.learning.stats import Stats
from asyncrl.nets.distributions import BOUND_WEIGHT, FLOOR_WEIGHT, ILLEGAL, Categorical, Gaussian
from asyncrl.nets.inference import whole_chain
from asyncrl.nets.native import _cnet, can_take
from asyncrl.nets.native.passes import CHUNK_ROWS, Chain, in_memory_order, rows_of
from asyncrl.nets.native.stack import is_untouched
from asyncrl.nets.policy import Policy

STATS = "policy_loss", "entropy", "approx_kl", "clip_fraction", "value_loss"


class Weights(NamedTuple):
    clip: float
    value: float
    entropy: float
    action_floor: float


class Surrogate:
    def __init__(self, policy: Policy, actor: Chain, critic: Chain, distribution: Categorical | Gaussian) -> None:
        self.encoder = policy.encoder
        self.obs_leaves = policy.obs_leaves
        self.actor = actor
        self.critic = critic
        self.distribution = distribution
        self.params = [*actor.params, *critic.params, *distribution.parameters()]
        self._grads: list[tuple[Tensor, np.ndarray]] = []

    def suits(self, batch: Batch) -> bool:
        """Tells whether nothing of the user's would be left out: a hook, a frozen weight, or a loss's own gradient."""
        fields = batch.actions, *(batch.extras[name] for name in ("prox_log_probs", "advantages", "targets"))
        return (
            can_take(batch.rewards)
            and torch.get_num_threads() == 1
            and all(x.requires_grad and x.grad is not None and not x._backward_hooks for x in self.params)
            and not any(x.requires_grad for x in fields)
            and all(x.dtype is torch.float32 and x.shape == batch.rewards.shape for x in fields[1:])
            and batch.actions.dtype is (torch.float32 if isinstance(self.distribution, Gaussian) else torch.int64)
        )

    def update(self, batch: Batch, index: Tensor, weights: Weights, optimizer: Optimizer) -> Stats:
        """Learns from the steps at `index`. The batch's extras hold "prox_log_probs", "advantages" and "targets"."""
        params = optimizer.begin_step()
        steps = rows_of(index)
        if batch.present is not None:
            steps = steps[batch.present.numpy().ravel()[steps]]
        sums = np.zeros(len(STATS))
        if len(steps):
            obs = [torch.from_numpy(x.flatten(0, 1).numpy().take(steps, 0)) for x in batch.obs]
            features = self.encoder(obs)
            illegal = obs[-1].numpy().reshape(len(steps), -1) == 0 if len(obs) > self.obs_leaves else None
            grad = self._backward(batch, steps, features, illegal, weights, sums)
            if features.requires_grad:
                features.backward(torch.from_numpy(grad), inputs=params)
        means = torch.from_numpy((sums / max(len(steps), 1)).astype(np.float32)).unbind()
        return {**dict(zip(STATS, means, strict=True)), "grad_norm": optimizer.end_step()}

    def _backward(
        self,
        batch: Batch,
        steps: np.ndarray,
        features: Tensor,
        illegal: np.ndarray | None,
        weights: Weights,
        sums: np.ndarray,
    ) -> np.ndarray:
        """Adds the heads' gradients to their parameters', and returns that of the features, if they need one."""
        old_log_probs, advantages, targets = (
            rows_of(batch.extras[name]).ravel() for name in ("prox_log_probs", "advantages", "targets")
        )
        actions = rows_of(batch.actions).reshape(len(targets), -1)
        loss = _closs.Loss(old_log_probs, advantages, weights.clip, weights.entropy, 1 / len(steps), sums)
        grads = self._gradient_arrays()
        rows, to_input = rows_of(features), features.requires_grad
        feature_grads = []
        for start in range(0, len(steps), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            values = _cnet.forward(self.actor.layers, self.actor.arrays, rows[chunk])
            outputs, grad = values[-1], np.empty_like(values[-1])
            if illegal is not None:
                outputs[illegal[chunk]] = ILLEGAL
            if isinstance(self.distribution, Gaussian):
                log_std, bound_weights = (
                    rows_of(self.distribution.log_std),
                    BOUND_WEIGHT * self.distribution.closed.numpy(),
                )
                loss.gaussian(steps[chunk], outputs, actions, log_std, bound_weights, grad, grads[-1])
            else:
                loss.categorical(steps[chunk], outputs, actions, self.distribution.counts, grad)
                if weights.action_floor:
                    scale = FLOOR_WEIGHT / len(steps)
                    _closs.add_shortfall(
                        outputs, self.distribution.counts, weights.action_floor, ILLEGAL / 2, scale, grad
                    )
            if illegal is not None:
                grad[illegal[chunk]] = 0
            from_actor = _cnet.backward(self.actor.layers, self.actor.arrays, to_input, grads, values, grad)

            values = _cnet.forward(self.critic.layers, self.critic.arrays, rows[chunk])
            errors = values[-1][:, 0] - targets[steps[chunk]]
            sums[-1] += errors @ errors
            grad = errors[:, None] * (2 * weights.value / len(steps))
            critic_grads = grads[len(self.actor.params) :]
            from_critic = _cnet.backward(self.critic.layers, self.critic.arrays, to_input, critic_grads, values, grad)
            feature_grads.append(from_actor + from_critic)
        return np.concatenate(feature_grads)

    def _gradient_arrays(self) -> list[np.ndarray]:
        if not self._grads or any(x.grad is not grad for x, (grad, _) in zip(self.params, self._grads, strict=True)):
            self._grads = [(x.grad, in_memory_order(x.grad).numpy()) for x in self.params if x.grad is not None]
        return [array for _, array in self._grads]


def plan_surrogate(policy: Policy) -> list[Surrogate]:
    """Plans nothing unless the kernel can run both heads whole, and the actions are all discrete or all continuous."""
    distribution = policy.distribution
    if type(policy) is not Policy or policy.lstm is not None or policy.critic is None:
        return []
    if type(distribution) is not Categorical and type(distribution) is not Gaussian:
        return []
    actor, critic = (whole_chain(head, policy.encoder.size) for head in (policy.actor, policy.critic))
    if not (actor and critic and is_untouched(policy) and is_untouched(distribution)):
        return []
    fits = (actor.shape, critic.shape) == ((distribution.size,), (1,))
    ends_linear = not (actor.layers[-1].activation or critic.layers[-1].activation)
    return [Surrogate(policy, actor, critic, distribution)] if fits and ends_linear else []
