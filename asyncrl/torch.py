"""torch modules and optimizers on top of the core's shared arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from asyncrl.core.checks import Mismatch
from asyncrl.core.shared import optim
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.core.shared.store import Store

__all__ = ["SharedAdam", "SharedRMSProp", "publish", "pull", "state_arrays"]

# The options of torch's Adam and RMSprop that change an update. A group may not set one that its optimizer lacks.
TORCH_OPTIONS = ("alpha", "amsgrad", "betas", "centered", "differentiable", "maximize", "momentum", "weight_decay")


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor  # numpy has no bfloat16


def _state(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict()
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"the module's {name} is not a tensor, so it cannot be shared with another process")
    return state


def state_arrays(module: nn.Module) -> dict[str, np.ndarray]:
    """Return the `module`'s parameters and buffers, on any device, as arrays to build a Store from."""
    return {name: _bits(tensor).cpu().numpy() for name, tensor in _state(module).items()}


def publish(store: Store, module: nn.Module) -> int:
    """Publish the `module`'s parameters and buffers to `store` as one version, and return its number."""
    for name, tensor in _state(module).items():
        if tensor.dtype == torch.bfloat16 and name in store.fields and store.fields[name][1] != np.int16:
            raise Mismatch(f"{name!r} is bfloat16 in the module and {store.fields[name][1]} in the Store")
    return store.publish(state_arrays(module))


def pull(store: Store, module: nn.Module, *, newer_than: int | None = None, timeout: float | None = None) -> int:
    """Load the newest version in `store` into a `module` on any device, and return its number.

    Given a version number as `newer_than`, it first waits up to `timeout` seconds for a later version.
    """
    state = {name: _bits(tensor) for name, tensor in _state(module).items()}
    # A tensor on another device goes through one on the CPU, so the Store checks every shape and dtype.
    staged = {name: x if x.is_cpu else torch.empty_like(x, device="cpu") for name, x in state.items()}
    out = {name: tensor.numpy() for name, tensor in staged.items()}
    version = store.pull(out=out, newer_than=newer_than, timeout=timeout)[0]
    for name, tensor in state.items():
        if not tensor.is_cpu:
            tensor.copy_(staged[name])
    return version


class _SharedOptimizer(torch.optim.Optimizer):
    """The optimizer owns the shared weights, and the module in each process is a private copy of them.

    `step` applies this process's gradients to the shared weights and refreshes the copy; `pull` only refreshes it.
    Make the optimizer before the workers, and hand it to them together with its module. A later change to an option
    in `param_groups` applies to the steps of the process that makes it.
    """

    _core: Callable[..., optim.SharedOptimizer]
    _options: tuple[str, ...]

    def __init__(self, params: ParamsT, max_norm: float | None, **defaults: object) -> None:
        self.max_norm = max_norm
        self.shared: list[optim.SharedOptimizer] = []  # one for each parameter group
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a `param_group`, as in torch, and share its weights. Call it before the workers start."""
        self._refuse_unknown_options(param_group)
        super().add_param_group(param_group)
        params = param_group["params"]
        if not all(param.is_cpu and param.dtype == torch.float32 for param in params):
            self.param_groups.pop()
            raise TypeError("shared optimizers need float32 parameters on the CPU")
        arrays = SharedArrays({str(index): param.detach().numpy() for index, param in enumerate(params)})
        self.shared.append(self._core(arrays, **{name: param_group[name] for name in self._options}))

    def _refuse_unknown_options(self, group: dict[str, Any]) -> None:
        for name in TORCH_OPTIONS:
            if group.get(name) and name not in self._options:
                raise ValueError(f"{type(self).__name__} has no {name}, but a parameter group sets it to {group[name]}")

    def _apply_options(self) -> None:
        for group, shared in zip(self.param_groups, self.shared, strict=True):
            self._refuse_unknown_options(group)
            for name in self._options:
                setattr(shared, name, group[name])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the shared weights and refresh this process's, after calling `closure` if there is one.

        A gradient that is not finite raises FloatingPointError, and no weight of its group changes.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        self._apply_options()
        for group, shared in zip(self.param_groups, self.shared, strict=True):
            grads = {
                str(index): param.grad.detach().to_dense().numpy()
                for index, param in enumerate(group["params"])
                if param.grad is not None
            }
            shared.step(grads, max_norm=group.get("max_norm", self.max_norm))
        self.pull()
        return loss

    @torch.no_grad()
    def pull(self) -> None:
        """Copy the shared weights into this process's parameters."""
        for group, shared in zip(self.param_groups, self.shared, strict=True):
            for param, array in zip(group["params"], shared.params.values(), strict=True):
                param.copy_(torch.from_numpy(array))

    def state_dict(self) -> dict[str, Any]:
        """Return the options and a copy of the shared moments, for `load_state_dict`."""
        states = [{name: torch.from_numpy(x) for name, x in shared.state_dict().items()} for shared in self.shared]
        return {**super().state_dict(), "shared": states, "max_norm": self.max_norm}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a `state_dict`. This process's parameters become the shared weights, so load the module first."""
        saved = state_dict["param_groups"]
        if "shared" not in state_dict or not all(name in group for group in saved for name in self._options):
            raise ValueError(f"this state_dict was not saved by a {type(self).__name__}")
        super().load_state_dict(state_dict)
        self.max_norm = state_dict.get("max_norm", self.max_norm)
        self._apply_options()
        for group, shared, state in zip(self.param_groups, self.shared, state_dict["shared"], strict=True):
            shared.load_state_dict({name: tensor.numpy() for name, tensor in state.items()})
            for name, param in zip(shared.params, group["params"], strict=True):
                shared.params[name] = param.detach().numpy()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "shared": self.shared, "max_norm": self.max_norm}


class SharedRMSProp(_SharedOptimizer):
    """`asyncrl.SharedRMSProp` as a torch optimizer for `params`, which are parameters or parameter groups.

    `lr` is the learning rate, `alpha` is the decay of the mean square, and `eps` is added to it inside the root.
    `bias_correction` corrects it for starting at 0, as Adam does. `max_norm` clips the gradient norm of each group.
    """

    _core, _options = optim.SharedRMSProp, ("lr", "alpha", "eps", "bias_correction")

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float = 7e-4,
        alpha: float = 0.99,
        eps: float = 1e-10,
        bias_correction: bool = True,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(params, max_norm, lr=lr, alpha=alpha, eps=eps, bias_correction=bias_correction)


class SharedAdam(_SharedOptimizer):
    """`asyncrl.SharedAdam` as a torch optimizer for `params`, which are parameters or parameter groups.

    `lr` is the learning rate, `betas` are the decays of the gradient's mean and mean square, and `eps` is added to the
    root of the mean square. `max_norm` clips the gradient norm of each group.
    """

    _core, _options = optim.SharedAdam, ("lr", "betas", "eps")

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(params, max_norm, lr=lr, betas=betas, eps=eps)
