"""The CPU, and the interface that another device fills in."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.nets.native import accelerate

T = TypeVar("T")
NOTHING = nullcontext()
WIDER = {"H": np.int32, "I": np.int64, "L": np.float64, "Q": np.float64}  # torch can do little with these unsigned


class Device:
    """Work runs in the order of the calls, but may finish after the call that started it."""

    place = torch.device("cpu")
    is_host = True

    def speed_up(self, module: nn.Module, ring: Sequence[np.ndarray]) -> None:
        """Once the module's tensors are where they will stay. Observations will be uploaded from `ring`."""
        accelerate(module)

    def working(self) -> AbstractContextManager[Any]:
        """Surrounds all acting and learning."""
        return NOTHING

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Copies, in one transfer that is not waited for. A part of the ring must not change until the next wait."""
        return [torch.from_numpy(array.astype(WIDER.get(array.dtype.char, array.dtype), "C")) for array in arrays]

    def download_later(self, tensor: Tensor) -> Tensor:
        """A tensor on the host, which holds the values from the next wait on."""
        return tensor

    def download(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Waits for all the work so far."""
        return tensors

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Calls a function that does the same tensor work at every call with the same shapes."""
        return function(*args)

    def has_room(self, nbytes: int) -> bool:
        return True

    def close(self) -> None:
        pass
