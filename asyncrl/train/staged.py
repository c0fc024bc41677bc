"""Acting and optimizing on a device with memory of its own. Nothing here is particular to CUDA."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.optim import SharedAdam
from asyncrl.train.agent import Agent, Replica
from asyncrl.train.device import Device


class StagedForward:
    """Inference with weights of its own, so that it can run beside learning.

    Each observation is uploaded once, into the rollout that the learner will use.
    """

    def __init__(self, source: Replica, device: Device, length: int, envs: int) -> None:
        self.source, self.device, self.shape = source, device, (length, envs)
        self.replica = Replica(source.policy, device.place, native=False)
        self.filling: list[Tensor] = []
        self.filled: list[Tensor] = []
        self.infer = device.capture(self._infer)

    @torch.no_grad()
    def _infer(self, obs: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        policy = self.replica.policy
        with self.device.autocast():
            features, state = policy.features(obs[: len(policy.inputs)], state)
            return policy.outputs(features, None), state

    def __call__(self, obs: list[np.ndarray], state: Any, t: int, columns: Any) -> tuple[np.ndarray, Any]:
        device = self.device
        with device.acting():
            if not self.filling:
                self.filling = [
                    torch.from_numpy(x).new_empty(*self.shape, *x.shape[1:], device=device.place) for x in obs
                ]
            leaves = [device.upload(x, kept[t, columns]) for x, kept in zip(obs, self.filling, strict=True)]
            outputs, state = self.infer(leaves, state if state is None else device.upload(state))
            # The download waits behind the uploads, so the ring's rows are free before the envs get their actions.
            return device.download(outputs), state if state is None else device.download(state)

    def turn(self) -> list[Tensor]:
        """Between rollouts: takes the learner's newest weights, and hands over the observations just collected."""
        self.device.synchronize()
        self.replica.weights.copy_(self.source.weights)
        for ours, theirs in zip(self.replica.policy.buffers(), self.source.policy.buffers(), strict=True):
            ours.copy_(theirs)
        self.device.synchronize()
        self.filling, self.filled = self.filled, self.filling
        return self.filled


class StagedOptimizer:
    """The agent's optimizer as tensor operations that never wait for the host."""

    def __init__(self, agent: Agent, replica: Replica, device: Device, max_norm: float) -> None:
        self.agent, self.replica, self.device, self.max_norm = agent, replica, device, max_norm
        self.state = {name: torch.tensor(x, device=device.place) for name, x in agent.optimizer.state_dict().items()}
        self.lr, self.failures = torch.zeros((), device=device.place), torch.zeros((), device=device.place)
        self.update = device.capture(self._update)

    def step(self, lr: float) -> None:
        self.lr.fill_(lr)
        self.update()

    @torch.no_grad()
    def _update(self) -> None:
        rule: Any = self.agent.optimizer
        norm = self.replica.grads.norm()
        finite = norm.isfinite()
        self.failures += ~finite
        grad = torch.where(finite, self.replica.grads * (self.max_norm / norm).clamp(max=1), 0)
        count, square = self.state["updates"].add_(1).double(), self.state["square/weights"]
        if isinstance(rule, SharedAdam):
            mean = self.state["mean/weights"].lerp_(grad, 1 - rule.betas[0]) / (1 - rule.betas[0] ** count)
            square = square.lerp_(grad * grad, 1 - rule.betas[1]) / (1 - rule.betas[1] ** count)
            change = mean / (square.sqrt() + rule.eps)
        else:
            square.lerp_(grad * grad, 1 - rule.alpha)
            change = grad / ((square / (1 - rule.alpha**count) if rule.bias_correction else square) + rule.eps).sqrt()
        self.replica.weights -= self.lr * finite * change

    def check(self) -> None:
        if self.device.download(self.failures):
            raise FloatingPointError

    def write_back(self) -> None:
        self.device.synchronize()
        self.agent.params["weights"] = self.device.download(self.replica.weights)
        self.agent.optimizer.load_state_dict({name: self.device.download(x) for name, x in self.state.items()})
