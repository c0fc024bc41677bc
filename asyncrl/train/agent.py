"""Everything that a run learns, in shared memory. Each learner works on a private replica of it."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.algos.inputs import Space
from asyncrl.algos.policy import Policy
from asyncrl.core.arrays import SharedArrays
from asyncrl.core.optim import SharedAdam, SharedOptimizer, SharedRMSProp
from asyncrl.train.settings import VALUE_BASED, Settings
from asyncrl.train.spaces import rebuild

Model = Callable[[Any], nn.Module]


def head_of(s: Settings) -> str:
    return "dueling" if s.algo == "dqn" and s.dueling else "q" if s.algo in VALUE_BASED else "actor-critic"


def build_policy(spaces: tuple[Space, Space], s: Settings, model: Model | None) -> Policy:
    encoder = model(rebuild(spaces[0])) if model else None
    if model and not isinstance(encoder, nn.Module):
        raise TypeError(f"model(observation_space) must return a torch.nn.Module, got {encoder!r:.80}")
    return Policy(
        *spaces,
        head=head_of(s),
        hidden=s.hidden,
        activation=s.activation,
        convs=s.convs,
        image_features=s.image_features,
        lstm=s.lstm,
        normalize_obs=s.normalize_obs,
        mask=s.mask,
        encoder=encoder,
    )


def trainable(policy: Policy) -> list[nn.Parameter]:
    return [param for param in policy.parameters() if param.requires_grad]


def flat_weights(policy: Policy) -> np.ndarray:
    return nn.utils.parameters_to_vector(trainable(policy)).detach().numpy()


class Replica:
    """A private copy of the policy, whose weights and gradients are views into two flat tensors.

    Private, because autograd would not notice another process writing a weight between forward and backward.
    """

    def __init__(self, policy: Policy, device: torch.device, native: bool) -> None:
        self.policy = copy.deepcopy(policy).to(device)
        params = trainable(self.policy)
        self.weights = nn.utils.parameters_to_vector(params).detach()
        self.grads = torch.zeros_like(self.weights)
        sizes = [param.numel() for param in params]
        for param, weight, grad in zip(params, self.weights.split(sizes), self.grads.split(sizes), strict=True):
            param.data, param.grad = weight.view_as(param), grad.view_as(param)
        for module in self.policy.modules():
            if module.__module__.startswith("asyncrl.") and hasattr(module, "native"):
                module.native = native and device.type == "cpu"  # type: ignore[assignment]

    def load(self, weights: np.ndarray) -> None:
        self.weights.copy_(torch.from_numpy(weights))


class Agent:
    """`tallies` holds the step count, the target network, the normalisers' sums and the user's model's buffers."""

    def __init__(self, policy: Policy, s: Settings) -> None:
        self.policy = policy
        self.params = SharedArrays({"weights": flat_weights(policy)})
        self.optimizer: SharedOptimizer
        if s.optimizer == "adam":
            self.optimizer = SharedAdam(self.params, eps=s.eps)
        else:
            self.optimizer = SharedRMSProp(self.params, eps=s.eps, bias_correction=s.bias_correction)
        tallies: dict[str, Any] = {"steps": np.int64(0), "returns": np.zeros(2)}  # a count, and a sum of squares
        for index, part in enumerate(policy.inputs):
            if getattr(part, "adaptive", False):
                tallies[f"obs/{index}"] = np.zeros(1 + 2 * part.size)  # a count, sums, and sums of squares
        if s.algo in VALUE_BASED:
            tallies |= {"target": self.params["weights"], "target_age": np.int64(0)}
        self.tallies = SharedArrays(tallies | {name: value.numpy() for name, value in model_buffers(policy).items()})

    @property
    def steps(self) -> int:
        return int(self.tallies["steps"])

    def adapt(self, policy: Policy) -> None:
        """Sets a policy's normalisers from the sums."""
        for index, part in enumerate(policy.inputs):
            if getattr(part, "adaptive", False) and (sums := self.tallies[f"obs/{index}"])[0]:
                mean, square = (sums[1:] / sums[0]).reshape(2, -1)
                part.adapt(mean, np.maximum(square - mean * mean, 0))
        count, square = self.tallies["returns"]
        if square > 0:
            policy.reward_scale.fill_((count / square) ** 0.5)

    def current_policy(self) -> Policy:
        """Brings `policy` up to date, and returns it."""
        nn.utils.vector_to_parameters(torch.tensor(self.params["weights"]), trainable(self.policy))
        for name, buffer in model_buffers(self.policy).items():
            buffer.copy_(torch.from_numpy(self.tallies[name]))
        self.adapt(self.policy)
        return self.policy

    def state(self) -> dict[str, dict[str, Tensor]]:
        return {
            "policy": {name: value.clone() for name, value in self.current_policy().state_dict().items()},
            "optimizer": {name: torch.from_numpy(value) for name, value in self.optimizer.state_dict().items()},
            "tallies": {name: torch.tensor(value) for name, value in self.tallies.items()},
        }

    def restore(self, state: Mapping[str, Mapping[str, Tensor]], *, weights_only: bool = False) -> None:
        """With `weights_only`, takes the network and its normalisers, and leaves the optimizer and the counts."""
        self.policy.load_state_dict(state["policy"])
        self.params["weights"] = flat_weights(self.policy)
        for name, value in state["tallies"].items():
            if name in self.tallies and not (weights_only and name in ("steps", "target_age")):
                self.tallies[name] = value.numpy()
        if not weights_only:
            self.optimizer.load_state_dict({name: value.numpy() for name, value in state["optimizer"].items()})

    def close(self) -> None:
        for shared in (self.optimizer, self.params, self.tallies):
            shared.close()


def model_buffers(policy: Policy) -> dict[str, Tensor]:
    """Such as the running statistics of a BatchNorm in the user's model."""
    return {} if policy.encoder is None else dict(policy.encoder.named_buffers("buffer"))
