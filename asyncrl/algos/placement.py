"""What an algorithm's parts need of the place where they run. `train/backends` has the CPU's and CUDA's."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


class Device(Protocol):
    place: torch.device
    is_host: bool  # its tensors can be read at once, and handed to the native kernels

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]: ...
    def download_later(self, tensor: Tensor) -> Tensor: ...
    def call(self, function: Callable[..., T], *args: Any) -> T: ...
    def has_room(self, nbytes: int) -> bool: ...


def relocate(tensor: Tensor, memory: Tensor) -> Tensor:
    """A view of flat `memory` that is laid out as `tensor` is, be that transposed or channels-last."""
    return memory.as_strided(tensor.shape, torch.empty_like(tensor).stride())
