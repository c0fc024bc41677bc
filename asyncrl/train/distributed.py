"""The ranks that train one agent together. Every rank must make the same calls in the same order."""

import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from asyncrl.core.checks import WorkerError
from asyncrl.core.host import cpu_count

T = TypeVar("T")


class LostRank(WorkerError):
    """Another rank has gone. Its own error says why."""


def launch_id() -> str:
    """What every attempt of one torchrun job shares, and no other job does; "" without torchrun."""
    job = os.environ.get("TORCHELASTIC_RUN_ID", "")
    if job != "none":
        return job
    # A static rendezvous has no id, but its launcher outlives every restart, and has a temporary folder of its own.
    errors = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    folder = next((parent.parent for parent in errors.parents if parent.name.startswith("attempt_")), os.getppid())
    return f"{socket.gethostname()}:{folder}"


class Distributed:
    """Read from torchrun's variables. With one rank, every call hands back what it was given."""

    def __init__(self, alone: bool = False) -> None:
        def variable(name: str, default: int) -> int:
            return default if alone else int(os.environ.get(name, default))

        self.size = variable("WORLD_SIZE", 1) if "MASTER_ADDR" in os.environ else 1
        self.rank = variable("RANK", 0) if self.size > 1 else 0
        self.local_rank = variable("LOCAL_RANK", 0)
        self.local_size = variable("LOCAL_WORLD_SIZE", 1)
        self.cores = max(cpu_count() // self.local_size, 1)
        self.waited = 0.0  # seconds, for the other ranks to finish a rollout
        self._attempt = variable("TORCHELASTIC_RESTART_COUNT", 0)
        self._own_group = False
        self._nccl: Any = None  # the group for tensors on a GPU, if each rank has a GPU of its own

    def join(self, device: torch.device, timeout: float) -> None:
        """Comes after the fork: a child would hold the sockets open, and so hide this rank's death."""
        if self.size == 1:
            return
        limit = timedelta(seconds=timeout)
        if not distributed.is_initialized():
            store, _, _ = next(distributed.rendezvous("env://", self.rank, self.size, timeout=limit))
            if self.size == self.local_size:  # a restart finds the last attempt's addresses in the launcher's store
                store = distributed.PrefixStore(f"attempt{self._attempt}", store)
            distributed.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=limit)
            self._own_group = True
        gpus = self.gather(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "")
        if can_use_nccl(gpus):
            self._nccl = distributed.new_group(backend="nccl", timeout=limit)

    def _call(self, collective: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        try:
            collective(*args, **kwargs)
        except RuntimeError as error:
            raise LostRank(f"rank {self.rank} lost touch with another rank: {error}") from None

    def _sum(self, tensor: Tensor) -> Tensor:
        on_nccl = self._nccl is not None and tensor.is_cuda
        if on_nccl:
            # NCCL only enqueues, and a wait behind a collective that a rank never joins would not end. gloo notices
            # a rank that has gone, so the ranks meet there first.
            self._call(distributed.all_reduce, torch.zeros(1))
        self._call(distributed.all_reduce, tensor, group=self._nccl if on_nccl else None)
        return tensor

    def average(self, tensor: Tensor) -> Tensor:
        """In place."""
        return tensor if self.size == 1 else self._sum(tensor).div_(self.size)

    def gather_tensor(self, tensor: Tensor) -> list[Tensor]:
        if self.size == 1:
            return [tensor]
        rows = tensor.new_zeros(self.size, *tensor.shape)
        rows[self.rank] = tensor
        return list(self._sum(rows))

    def total(self, number: int) -> int:
        if self.size == 1:
            return number
        start = time.perf_counter()
        number = int(self._sum(torch.tensor(number)))
        self.waited += time.perf_counter() - start
        return number

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            self._call(distributed.all_gather_object, values, value)
        return values

    def close(self, *, graceful: bool) -> None:
        """Comes before any wait for the device: after a failure, a collective may be queued that will never end."""
        if self._nccl is not None:
            (distributed.destroy_process_group if graceful else type(self._nccl).abort)(self._nccl)
            self._nccl = None
        if self._own_group:
            distributed.destroy_process_group()
            self._own_group = False


def can_use_nccl(gpus: list[str]) -> bool:
    """NCCL refuses two ranks on one GPU. gloo takes CUDA tensors too, through the host."""
    return all(gpus) and len(set(gpus)) == len(gpus)
