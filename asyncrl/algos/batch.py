"""A rollout as the losses see it."""

from typing import Any, NamedTuple

from torch import Tensor

from asyncrl.algos.policy import Policy


class Steps(NamedTuple):
    """What the policy saw and did, [T, B, ...]."""

    obs: list[Tensor]
    mask: Tensor | None
    first: Tensor
    state: Tensor | None  # [B, ...], before the first step
    choices: Tensor

    def features(self, policy: Policy) -> Tensor:
        return policy.features([x.flatten(0, 1) for x in self.obs], self.state, self.first)[0]

    def outputs(self, policy: Policy, features: Tensor) -> Tensor:
        return policy.outputs(features, None if self.mask is None else self.mask.flatten(0, 1))

    def evaluate(self, policy: Policy, entropy_weight: float = 0.0) -> tuple[Tensor, Tensor, Any]:
        """The choices' log-probabilities and the values, [T, B], and the loss that keeps the policy exploring."""
        features, shape = self.features(policy), self.first.shape
        outputs = self.outputs(policy, features)
        log_probs, entropies = policy.distribution.log_prob_and_entropy(outputs, self.choices.flatten(0, 1))
        penalty = policy.distribution.penalty(outputs) - (entropy_weight and entropy_weight * entropies.mean())
        return log_probs.view(shape), policy.state_values(features).view(shape), penalty

    def select(self, index: Tensor) -> "Steps":
        obs, mask, first, state, choices = self

        def pick(x: Any) -> Any:
            return x if x is None else select(x, index, state is not None)

        own_state = None if state is None else state[index]
        return Steps([pick(x) for x in obs], pick(mask), pick(first), own_state, pick(choices))


def select(x: Tensor, index: Tensor, whole_columns: bool) -> Tensor:
    """A minibatch of [T, B, ...]: whole columns for a policy with memory, otherwise single steps as [1, n, ...]."""
    return x.index_select(1, index) if whole_columns else x.flatten(0, 1).index_select(0, index)[None]


class Batch(NamedTuple):
    """Truncations are already folded into the rewards, so `discounts` is 0 wherever an episode ended."""

    steps: Steps
    log_probs: Tensor  # of the behaviour policy
    rewards: Tensor
    discounts: Tensor
    bootstrap: Tensor  # [B]
