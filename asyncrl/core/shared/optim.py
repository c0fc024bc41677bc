"""Lock-free optimizers whose weights and moments are shared between processes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.core.checks import conform, same_keys
from asyncrl.core.shared import _coptim
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.core.shared.segment import Shared

Array = np.ndarray
FLOAT = np.dtype(np.float32)
FLOAT_MAX = 3.4e38  # the kernels take float32
LEAST_EPS = 1e-30  # below this the divisor could be 0 in float32
RANGES = {"lr": (0, FLOAT_MAX), "eps": (LEAST_EPS, FLOAT_MAX), "alpha": (0, 1)}


def _within(name: str, value: float, least: float, below: float = FLOAT_MAX) -> float:
    if not least <= value < below:
        raise ValueError(f"{name} must be at least {least} and below {below}, got {value!r}")
    return float(value)


class SharedOptimizer(Shared[dict[str, np.ndarray]]):
    MOMENTS: tuple[str, ...]
    _TO_COPY = "Use its state_dict()"
    _COPIES = True

    def __init__(self, params: SharedArrays, lr: float, eps: float) -> None:
        if not isinstance(params, SharedArrays):
            raise TypeError(f"params must be a SharedArrays, got {type(params).__name__}")
        for name, array in params.items():
            if array.dtype != FLOAT:
                raise TypeError(f"shared optimizers need float32, and {name!r} is {array.dtype}")
        self.params = params
        self.lr = lr
        self.eps = eps
        self._shapes = {name: array.shape for name, array in params.items()}
        self._create("the optimizer")

    def __setattr__(self, name: str, value: Any) -> None:
        """Check each option, since it may be changed between steps."""
        if name == "betas":
            value = _within("betas[0]", value[0], 0, 1), _within("betas[1]", value[1], 0, 1)
        elif name in RANGES:
            value = _within(name, value, *RANGES[name])
        super().__setattr__(name, value)

    def _attach(self) -> dict[str, np.ndarray]:
        moments = {f"{kind}/{name}": (shape, FLOAT) for kind in self.MOMENTS for name, shape in self._shapes.items()}
        return self._segment.arrays({"updates": ((), np.int64), **moments})

    @property
    def updates(self) -> int:
        """The steps taken so far by all processes together."""
        return int(self._open()["updates"])

    def step(self, grads: Mapping[str, ArrayLike], *, lr: float | None = None, max_norm: float | None = None) -> float:
        """Apply `grads` to some or all of the weights, and return their norm before clipping.

        `lr` replaces the learning rate for this step, and `max_norm` clips the joint norm. A gradient that is not
        finite raises FloatingPointError, and nothing is changed.
        """
        state = self._open()
        lr = _within("lr", self.lr if lr is None else lr, 0)
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm must be above 0, got {max_norm!r}")
        checked = []
        total = 0.0
        for name, value in grads.items():
            weight = self.params[name]
            grad = conform(f"the gradient of {name!r}", value, weight.shape, FLOAT)
            total += _coptim.squared_norm(grad)
            if not math.isfinite(total):
                raise FloatingPointError(f"the gradient of {name!r} is not finite; the weights were left as they were")
            checked.append((weight, [state[f"{kind}/{name}"] for kind in self.MOMENTS], grad))
        norm = math.sqrt(total)
        scale = max_norm / norm if max_norm is not None and norm > max_norm else 1.0
        count = _coptim.increment(state["updates"])
        for weight, moments, grad in checked:
            self._update(weight, moments, grad, scale, lr, count)
        return norm

    def _update(self, weight: Array, moments: list[Array], grad: Array, scale: float, lr: float, count: int) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return a copy of the moments and of the count of updates."""
        return {name: array.copy() for name, array in self._open().items()}

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Restore the moments and the count of updates from a `state` that `state_dict` returned."""
        arrays = self._open()
        same_keys(state, arrays)
        values = {name: conform(repr(name), state[name], array.shape, array.dtype) for name, array in arrays.items()}
        for name, value in values.items():
            arrays[name][...] = value


class SharedRMSProp(SharedOptimizer):
    """RMSProp that any number of processes apply, with no lock, to `params`, a SharedArrays of float32 weights.

    For a gradient d, it sets g = alpha·g + (1-alpha)·d² and then w -= lr·d / sqrt(g + eps), where g starts at 0. `lr`
    is the learning rate, and `alpha` the decay of the mean square. `eps` is inside the root, as in the A3C paper and
    unlike torch. `bias_correction` divides g by 1 - alpha^t, where t counts the updates of all processes.
    """

    MOMENTS = ("square",)

    def __init__(
        self,
        params: SharedArrays,
        *,
        lr: float = 7e-4,
        alpha: float = 0.99,
        eps: float = 1e-10,
        bias_correction: bool = True,
    ) -> None:
        self.alpha = alpha
        self.bias_correction = bias_correction
        super().__init__(params, lr, eps)

    def _update(self, weight: Array, moments: list[Array], grad: Array, scale: float, lr: float, count: int) -> None:
        unbias = 1 / (1 - self.alpha**count) if self.bias_correction else 1.0
        _coptim.rmsprop(weight, moments[0], grad, scale, lr, self.alpha, unbias, self.eps)


class SharedAdam(SharedOptimizer):
    """Adam that any number of processes apply, with no lock, to `params`, a SharedArrays of float32 weights.

    As in torch, `lr` is the learning rate, `betas` are the decays of the gradient's mean and mean square, and `eps` is
    added to the root of the mean square. The bias correction counts the updates of all processes.
    """

    MOMENTS = ("mean", "square")

    def __init__(
        self, params: SharedArrays, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        self.betas = betas
        super().__init__(params, lr, eps)

    def _update(self, weight: Array, moments: list[Array], grad: Array, scale: float, lr: float, count: int) -> None:
        beta1, beta2 = self.betas
        lr /= 1 - beta1**count
        unbias = 1 / (1 - beta2**count)
        _coptim.adam(weight, moments[0], moments[1], grad, scale, lr, beta1, beta2, unbias, self.eps)
