"""The twin of the built-in ways to act, which goes from the ring's observations to its actions on the native kernel.

For a few envs, a round of torch's calls takes ten times as long as the arithmetic. Torch only draws the random numbers
here, the same ones that it would draw for `Algorithm.act`.
"""

from typing import Any

import numpy as np
import torch

from asyncrl.algos.algorithm import Algorithm
from asyncrl.algos.twins import Methods
from asyncrl.algos.value_based import ValueBased
from asyncrl.nets.actions import ActionDecoder, BoxActions, DiscreteActions
from asyncrl.nets.distributions import ILLEGAL, LOG_STD_RANGE, Categorical, EpsilonGreedy, Gaussian, SquashedGaussian
from asyncrl.nets.inference import Inference, plan_inference
from asyncrl.nets.native import _cnet, _csample, can_take
from asyncrl.nets.native.passes import rows_of
from asyncrl.nets.native.stack import Kernel, is_untouched
from asyncrl.nets.policy import Policy

# For each distribution, the method that the twin stands for.
ACTS = dict.fromkeys((Categorical, Gaussian, SquashedGaussian), Algorithm.act) | {EpsilonGreedy: ValueBased.act}
PARTS = [Methods(kind) for kind in (Policy, ActionDecoder, BoxActions, DiscreteActions, *ACTS)]


class NativeAct:
    """Acts for a policy with no memory, one array for an observation, and one for an action."""

    def __init__(self, policy: Policy, inference: Inference) -> None:
        self.inference = inference
        self.distribution: Any = policy.distribution
        self.kind = type(policy.distribution)
        self.decoder: Any = policy.decoder[0]
        self.params = [*inference.params, *policy.distribution.parameters()]

    @classmethod
    def plan(cls, policy: Policy) -> list["NativeAct"]:
        distribution, decoder = policy.distribution, policy.decoder
        if type(policy) is not Policy or policy.state_size or type(distribution) not in ACTS:
            return []
        if type(decoder) is not ActionDecoder or not all(map(is_untouched, (distribution, *decoder.modules()))):
            return []
        if (
            len(decoder) > 1
            or type(decoder[0]) not in (BoxActions, DiscreteActions)
            or getattr(decoder[0], "whole", False)
        ):
            return []
        noise_fits = all(
            x.dtype is torch.float32 and x.shape == (distribution.size,) for x in distribution.parameters()
        )
        fitting = (each for each in plan_inference(policy) if each.heads[0].shape == (distribution.size,))
        return [cls(policy, each) for each in fitting if noise_fits]

    def read(self, agent: Algorithm) -> None:
        """Take views of the buffers, which the user's code may have replaced."""
        normalizer, decoder = self.inference.normalizer, self.decoder
        self._standard = normalizer.shift.numpy(), normalizer.scale.numpy(), normalizer.limit
        if type(decoder) is BoxActions:
            self._box = decoder.centre.numpy(), decoder.reach.numpy(), decoder.bounds.numpy()
        if self.kind is Gaussian:
            self._log_std = rows_of(self.distribution.log_std)
        if self.kind is EpsilonGreedy:
            self._epsilon = np.asarray(agent.epsilon)

    def __call__(
        self, obs: np.ndarray, mask: np.ndarray | None = None, *, noise: np.ndarray | None = None
    ) -> tuple[np.ndarray, Any, np.ndarray]:
        """Return the [N, K] raw actions, their log-probabilities or None, and the [N, K] actions for the envs."""
        outputs = self.inference.outputs(self.inference.features(_cnet.standardise(obs, *self._standard)))
        if mask is not None:
            outputs[mask.reshape(outputs.shape) == 0] = ILLEGAL
        actions, log_probs = self._sample(outputs, noise)
        if type(self.decoder) is BoxActions:
            return actions, log_probs, _csample.to_box(actions, *self._box)
        return actions, log_probs, actions + self.decoder.starts.numpy() if self.decoder.shifted else actions

    def _sample(self, outputs: np.ndarray, noise: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        rows, size = outputs.shape
        if self.kind is Categorical:
            uniform = torch.rand((rows, *self.distribution.shape), dtype=torch.float32).numpy()
            return _csample.categorical(outputs, uniform, self.distribution.counts)
        if self.kind is Gaussian:
            return _csample.gaussian(outputs, torch.randn((rows, size), dtype=torch.float32).numpy(), self._log_std)
        if self.kind is SquashedGaussian:
            if noise is None:
                noise = torch.randn((rows, size // 2), dtype=torch.float32).numpy()
            return _csample.squashed(outputs, noise, *LOG_STD_RANGE)
        uniform = torch.rand((rows, size + 1), dtype=torch.float32).numpy()
        return _csample.epsilon_greedy(outputs, uniform, float(self._epsilon), ILLEGAL / 2), None


def native_act(agent: Algorithm) -> NativeAct | None:
    """Return the twin of the agent's `act`, unless it would hide the user's code. It holds until such code runs."""
    policy = agent.policy
    if not (policy.native and all(map(Methods.are_unpatched, PARTS))):
        return None
    for twin in vars(agent).setdefault("_acting", Kernel(NativeAct.plan)).steps_for(policy):
        is_ours = getattr(agent.act, "__func__", None) is ACTS[twin.kind]
        if is_ours and can_take(twin.inference.normalizer.scale) and np.ndim(getattr(agent, "epsilon", 0)) == 0:
            twin.read(agent)
            return twin
    return None
