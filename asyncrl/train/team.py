"""The ranks that train one agent together. Every rank must make the same calls in the same order."""

import os
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from asyncrl.core.checks import WorkerError
from asyncrl.core.host import cpu_count


class LostRank(WorkerError):
    """Another rank has gone. Its own error says why."""


class Team:
    """Read from torchrun's variables. With one rank, every call hands back what it was given."""

    def __init__(self, alone: bool = False) -> None:
        def variable(name: str, default: int) -> int:
            return default if alone else int(os.environ.get(name, default))

        self.size = variable("WORLD_SIZE", 1) if "MASTER_ADDR" in os.environ else 1
        self.rank = variable("RANK", 0) if self.size > 1 else 0
        self.local_rank, self.local_size = variable("LOCAL_RANK", 0), variable("LOCAL_WORLD_SIZE", 1)
        self.restarts = variable("TORCHELASTIC_RESTART_COUNT", 0)
        self.cores = max(cpu_count() // self.local_size, 1)
        self._own_group = False

    def join(self, device: torch.device, patience: float) -> None:
        """Comes after the fork: a child would hold the sockets open, and so hide this rank's death."""
        if self.size > 1 and not distributed.is_initialized():
            timeout = timedelta(seconds=patience)
            store, _, _ = next(distributed.rendezvous("env://", self.rank, self.size, timeout=timeout))
            if self.size == self.local_size:  # a restart finds the last attempt's addresses in the launcher's store
                store = distributed.PrefixStore(f"attempt{self.restarts}", store)
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
            self._own_group = True

    def _call(self, collective: Any, *args: Any) -> None:
        try:
            collective(*args)
        except RuntimeError as error:
            raise LostRank(f"rank {self.rank} lost touch with another rank: {error}") from None

    def average(self, tensor: Tensor) -> None:
        if self.size > 1:
            self._call(distributed.all_reduce, tensor, distributed.ReduceOp.AVG)

    def total(self, array: np.ndarray) -> np.ndarray:
        if self.size > 1:
            self._call(distributed.all_reduce, torch.from_numpy(array))
        return array

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            self._call(distributed.all_gather_object, values, value)
        return values

    def close(self) -> None:
        if self._own_group:
            distributed.destroy_process_group()
            self._own_group = False
