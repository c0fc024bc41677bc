"""The ranks that train one agent together. Every rank must make the same calls in the same order."""

import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from asyncrl.core.checks import WorkerError
from asyncrl.core.host import cpu_count
from asyncrl.devices.peers import Peers

T = TypeVar("T")


class LostRank(WorkerError):
    """Another rank has gone. Its own error says why."""


def launch_id() -> str:
    """Return what all the restarts of one torchrun job share, and no other job does. Without torchrun it is ""."""
    job = os.environ.get("TORCHELASTIC_RUN_ID", "")
    if job != "none":
        return job
    # A static rendezvous has no id, but its launcher outlives every restart, and has a temporary folder of its own.
    errors = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    folder = next((parent.parent for parent in errors.parents if parent.name.startswith("attempt_")), os.getppid())
    return f"{socket.gethostname()}:{folder}"


class LocalShare(NamedTuple):
    """This process is number `rank` of the `size` that share the machine, as ranks or as separate seeds."""

    rank: int
    size: int


def local_share() -> LocalShare:
    return LocalShare(int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def own_cores() -> int:
    return max(cpu_count() // local_share().size, 1)


def peers_from_environment() -> Peers:
    size = int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1
    return Distributed(int(os.environ.get("RANK", 0)), size) if size > 1 else Peers()


class Distributed(Peers):
    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._token = torch.zeros(1)
        self._store: distributed.Store | None = None
        self._own_group = False
        self._nccl: distributed.ProcessGroup | None = None  # It carries GPU tensors, if each rank has its own GPU.

    def _open_store(self, limit: timedelta) -> distributed.Store:
        if self._store is None:
            self._store, _, _ = next(distributed.rendezvous("env://", self.rank, self.size, timeout=limit))
            if self.size == local_share().size:  # A restart finds the old addresses in the launcher's store.
                attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
                self._store = distributed.PrefixStore(f"attempt{attempt}", self._store)
        return self._store

    def agree(self, seed: int, timeout: float) -> int:
        if distributed.is_initialized():
            return self.gather(seed)[0]
        return int(self._open_store(timedelta(seconds=timeout)).compare_set("seed", "", str(seed)))

    def join(self, device: torch.device, timeout: float) -> None:
        """This comes after the fork, since a child would hold the sockets open, and so hide this rank's death."""
        limit = timedelta(seconds=timeout)
        if not distributed.is_initialized():
            store = self._open_store(limit)
            distributed.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=limit)
            self._own_group = True
        gpus = self.gather(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "")
        if can_use_nccl(gpus):
            self._nccl = distributed.new_group(backend="nccl", timeout=limit)
            self.can_capture = True

    def _call(self, collective: Callable[..., object], *args: object, **kwargs: object) -> None:
        try:
            collective(*args, **kwargs)
        except RuntimeError as error:
            raise LostRank(f"rank {self.rank} lost touch with another rank: {error}") from None

    def meet(self) -> None:
        """NCCL only enqueues, so a wait behind a collective that a rank never joins would not end. gloo notices."""
        self.meetings += 1
        self._call(distributed.all_reduce, self._token)

    def sum(self, tensor: Tensor) -> Tensor:
        on_nccl = self._nccl is not None and tensor.is_cuda
        if on_nccl and not torch.cuda.is_current_stream_capturing():
            self.meet()
        self._call(distributed.all_reduce, tensor, group=self._nccl if on_nccl else None)
        return tensor

    def total(self, number: int) -> int:
        start = time.perf_counter()
        number = super().total(number)
        self.waited += time.perf_counter() - start
        return number

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        self._call(distributed.all_gather_object, values, value)
        return values

    def close(self, *, graceful: bool) -> None:
        if self._nccl is not None:
            if graceful:
                distributed.destroy_process_group(self._nccl)
            else:
                self._nccl.abort()
            self._nccl = None
        if self._own_group:
            distributed.destroy_process_group()
            self._own_group = False
        self._store = None


def can_use_nccl(gpus: list[str]) -> bool:
    """NCCL refuses two ranks on one GPU. gloo takes CUDA tensors too, through the host."""
    return all(gpus) and len(set(gpus)) == len(gpus)
