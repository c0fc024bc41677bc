"""Where the learner computes. This is the CPU's side of the interface; `cuda.py` has the other."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Device:
    """Work may finish after the call that started it, in order within `acting()` and within `learning()`."""

    place = torch.device("cpu")
    staged = False  # true if the device has memory of its own, so that weights and rollouts are kept there

    def pin(self, arrays: Sequence[np.ndarray]) -> None:
        """Speeds up uploads from these arrays."""

    def acting(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def learning(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def upload(self, array: np.ndarray, out: Tensor | None = None) -> Tensor:
        """A pinned `array` must stay as it is until the next `download` in the same block."""
        return torch.from_numpy(array) if out is None else out.copy_(torch.from_numpy(array))

    def download(self, tensor: Tensor) -> np.ndarray:
        """Waits for the work before it."""
        return tensor.numpy()

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Speeds up a function of tensors that does the same work at every call."""
        return function

    def synchronize(self) -> None:
        """Waits for acting and learning both."""

    def close(self) -> None:
        pass


def open_device(name: str, *, bf16: bool = False, index: int = 0) -> Device:
    """May start CUDA, so it comes after the workers' template has forked. `index` is the GPU if `name` gives none."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        if bf16:
            warnings.warn("bf16 applies to CUDA only; training in float32", stacklevel=2)
        return Device()
    from asyncrl.train.cuda import CudaDevice

    return CudaDevice(cuda_place(name, index), bf16)


def cuda_place(name: str, index: int = 0) -> torch.device:
    if not torch.cuda.is_available():
        why = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise ValueError(f"device {name} was asked for, and torch {torch.__version__} {why}. Use --device cpu.")
    count = torch.cuda.device_count()
    index = int(name.partition(":")[2] or index % count)
    if index >= count:
        raise ValueError(f"device {name} was asked for, and the GPUs here are cuda:0 to cuda:{count - 1}")
    return torch.device("cuda", index)
