"""RMSProp, Adam and SOAP over one flat block of weights: shared in Hogwild mode, and averaged across ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from asyncrl.algos import soap
from asyncrl.algos.placement import Device, relocate
from asyncrl.core import _coptim
from asyncrl.core.fields import setting

ALPHA, BETA1, BETA2 = 0.99, 0.9, 0.999


@dataclass(frozen=True)
class OptimizerConfig:
    optimizer: Literal["rmsprop", "adam", "soap"] = setting(
        "rmsprop", "`rmsprop`, `adam`, or `soap`, whose updates take longer and learn more"
    )
    lr: float = setting(1e-3, "the learning rate. Presets lower Hogwild's as workers are added", 0, 10)
    lr_decay: bool = setting(False, "the rate falls to 0 at `steps`")
    lr_halving_steps: int = setting(
        0, "above 0, divides the rate by `1 + steps so far / lr_halving_steps`: for a run of unknown length", 0
    )
    eps: float = setting(1e-10, "inside the root for RMSProp, and outside it for the others", 1e-30)
    bias_correction: bool = setting(True, "RMSProp's start-up correction")
    weight_decay: float = setting(0.0, "times the rate, is the share of each weight matrix that an update takes", 0, 10)
    max_norm: float = setting(0.5, "the gradient's norm clip", 0, above=True)


class Optimizer:
    """From `Context.optimizer`. `step` is for algorithms, and the other methods are the run's."""

    def __init__(self, sources: tuple[nn.Module | Tensor, ...], config: OptimizerConfig) -> None:
        self._sources = sources
        self._config = config
        size = sum(param.numel() for param in self.parameters())
        if not size:
            raise ValueError("an optimizer needs at least one parameter that requires a gradient")
        self.lr = torch.tensor(config.lr)
        self.state = {"updates": torch.tensor(0), "square": torch.zeros(size)}
        if config.optimizer != "rmsprop":
            self.state["mean"] = torch.zeros(size)
        if config.optimizer == "soap":
            self.state |= soap.first_state(self.parameters())
        self._beta2 = soap.BETA2 if config.optimizer == "soap" else BETA2

    def parameters(self) -> list[Tensor]:
        groups = (each.parameters() if isinstance(each, nn.Module) else [each] for each in self._sources)
        return list(dict.fromkeys(param for group in groups for param in group if param.requires_grad))

    def start(self, device: Device, average: Callable[[Tensor], Tensor]) -> None:
        """Makes each parameter and its gradient a view into one flat tensor."""
        place = device.place
        self._native = device.is_host
        self._average = average
        self._params = self.parameters()
        self.state = {name: tensor.to(place) for name, tensor in self.state.items()}
        self.lr = self.lr.to(place)
        self.failures = torch.zeros((), device=place)  # off the CPU, the steps that were left out as not finite
        self._grads = torch.zeros_like(self.state["square"])
        self.weights = torch.zeros_like(self._grads)
        # In Hogwild mode this becomes the shared block. The parameters stay a private copy of it, because autograd
        # would not notice another process writing a weight between the forward and the backward pass.
        self.master = self.weights
        sizes = [param.numel() for param in self._params]
        for param, weight, grad in zip(self._params, self.weights.split(sizes), self._grads.split(sizes), strict=True):
            if param.dtype != torch.float32:
                raise ValueError(f"an optimizer needs float32 parameters, and one is {param.dtype}")
            param.data = relocate(param, weight).copy_(param.detach())
            param.grad = relocate(param, grad)
        decays = [torch.full((param.numel(),), self._config.weight_decay * (param.ndim > 1)) for param in self._params]
        self._decay = torch.cat(decays).to(place) if self._config.weight_decay else None
        self._axes = None
        if self._config.optimizer == "soap":
            self._change = torch.zeros_like(self._grads)
            self._axes = soap.Axes(self._params, self.state, self._grads, self._change)

    def refresh(self, updates: int) -> None:
        """The work that a graph cannot hold, between two rollouts. `updates` counts this process's."""
        if self._axes and self._axes.search(updates):
            self._average(self.weights)  # ranks on unlike processors may find other axes, and would drift apart

    def schedule(self, steps: int, total: int) -> float:
        config = self._config
        lr = config.lr * max(1 - steps / total, 0) if config.lr_decay else config.lr
        if config.lr_halving_steps:
            lr /= 1 + steps / config.lr_halving_steps
        self.lr.fill_(lr)
        return lr

    def step(self, loss: Tensor) -> Tensor:
        """One update of this optimizer's parameters, and no others. Returns the gradient's norm before clipping.

        A gradient that is not finite changes nothing, and ends the run with an error.

        Args:
            loss: a scalar.
        """
        self._grads.zero_()
        loss.backward(inputs=self._params)
        self._average(self._grads)
        return torch.scalar_tensor(self._native_step()) if self._native else self._tensor_step()

    def _native_step(self) -> float:
        config, grads, state = self._config, self._grads.numpy(), self.state
        norm = math.sqrt(_coptim.squared_norm(grads))
        if not math.isfinite(norm):
            raise FloatingPointError
        scale = config.max_norm / max(norm, config.max_norm)
        count = _coptim.increment(state["updates"].numpy())
        weights, square, lr = self.master.numpy(), state["square"].numpy(), float(self.lr)
        if self._decay is not None:
            self.master.addcmul_(self.master, self._decay, value=-lr)
        if self._axes:
            grads *= scale
            self._axes.enter()
            weights, scale = self._change.zero_().numpy(), 1.0
        if config.optimizer == "rmsprop":
            unbias = 1 / (1 - ALPHA**count) if config.bias_correction else 1.0
            _coptim.rmsprop(weights, square, grads, scale, lr, ALPHA, unbias, config.eps)
        else:
            lr, unbias, mean = lr / (1 - BETA1**count), 1 / (1 - self._beta2**count), state["mean"].numpy()
            _coptim.adam(weights, mean, square, grads, scale, lr, BETA1, self._beta2, unbias, config.eps)
        if self._axes:
            self._axes.leave()
            self.master += self._change
        self.pull()
        return norm

    @torch.no_grad()
    def _tensor_step(self) -> Tensor:
        """The same as tensor operations, none of which waits for the host."""
        config, state = self._config, self.state
        norm = self._grads.norm()
        finite = norm.isfinite()
        self.failures += ~finite
        grad = torch.where(finite, self._grads * (config.max_norm / norm).clamp(max=1), 0)
        count = state["updates"].add_(1).double()
        if self._axes:
            grad = self._grads.copy_(grad)
            self._axes.enter()
        if config.optimizer == "rmsprop":
            square = state["square"].lerp_(grad * grad, 1 - ALPHA)
            change = grad / ((square / (1 - ALPHA**count) if config.bias_correction else square) + config.eps).sqrt()
        else:
            mean = state["mean"].lerp_(grad, 1 - BETA1) / (1 - BETA1**count)
            square = state["square"].lerp_(grad * grad, 1 - self._beta2) / (1 - self._beta2**count)
            change = mean / (square.sqrt() + config.eps)
        if self._axes:
            change = self._change.copy_(change)
            self._axes.leave()
        if self._decay is not None:
            change.addcmul_(self.weights, self._decay)
        self.weights -= self.lr * finite * change
        return norm

    def pull(self) -> None:
        if self.master is not self.weights:
            self.weights.copy_(self.master)
