"""Where a learner computes: the CPU, and the interface that another device fills in."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from asyncrl.devices.peers import Peers
from asyncrl.devices.share import Share

T = TypeVar("T")
NOTHING = nullcontext()
WIDER = {"H": np.int32, "I": np.int64, "L": np.float64, "Q": np.float64}  # torch hardly supports unsigned integers.


def host_copy(array: np.ndarray) -> np.ndarray:
    """Return a contiguous copy, in a dtype that torch can compute with."""
    return array.astype(WIDER.get(array.dtype.char, array.dtype), "C")


class Device:
    """Work runs in the order of the calls, but may finish after the call that started it."""

    place = torch.device("cpu")
    is_host = True  # Its tensors can be read at once, and handed to the native kernels.

    def working(self) -> AbstractContextManager[None]:
        """Surround all acting and learning."""
        return NOTHING

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Copy, in one transfer that is not waited for. A part of the ring must not change until the next wait."""
        return [torch.from_numpy(host_copy(array)) for array in arrays]

    def download_later(self, tensor: Tensor) -> Tensor:
        """Return a tensor on the host, which holds the values from the next wait on."""
        return tensor

    def finish_downloads(self) -> None:
        """Wait only if some `download_later` has come since the last wait."""

    def download(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Wait for all the work so far."""
        return tensors

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Call a function that does the same tensor work at every call with the same shapes."""
        return function(*args)

    def has_room(self, nbytes: int) -> bool:
        return True

    def drop_graphs(self) -> None:
        """NCCL cannot close while a graph holds one of its collectives."""

    def close(self) -> None:
        pass


CPU = Device()


@dataclass(frozen=True)
class Placement:
    """This says where one learner stands in a run. An algorithm's parts are built for it."""

    device: Device = CPU
    peers: Peers = field(default_factory=Peers)
    index: int = 0  # This is the learner's number.
    steps: int = 0  # The run had taken this many steps when the learner started.
    seed: int = 0
    rollout: int = 1
    columns: tuple[int, ...] = ()  # Each of the peers has this many columns in a rollout, or by default one.
    frame_stack: int = 1  # Above 1, an observation's first axis is known to be a stack of this many frames.
    agents: tuple[str, ...] = ()  # These are a game's possible agents, if the algorithm sees slots or plays in a team.
    state_shape: tuple[int, ...] = ()  # A game's `state()` has this shape, if the algorithm sees it.

    @cached_property
    def share(self) -> Share:
        return Share(self.peers, self.columns or (1,) * self.peers.size)

    @property
    def slots(self) -> int:
        return self.share.columns[self.peers.rank]


def relocate(tensor: Tensor, memory: Tensor) -> Tensor:
    """Return a view of flat `memory` that is laid out as `tensor` is, be that transposed or channels-last."""
    return memory.as_strided(tensor.shape, torch.empty_like(tensor).stride())
