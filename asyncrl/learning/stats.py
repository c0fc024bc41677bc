"""An algorithm's named scalars, on their way from the device to a report."""

import math
import numbers
from typing import TypeAlias

import torch
from torch import Tensor

from asyncrl.devices.device import Device

Stats: TypeAlias = dict[str, Tensor | float]
RESERVED = ("steps", "total_steps", "seconds", "steps_per_second", "episodes", "mean_return", "mean_length", "seed")


class StatsBuffer:
    """Tensors are summed where they are, and come back behind the next inference, so no update waits for them."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.gauges: dict[str, float] = {}
        self._values: dict[str, list[Tensor]] = {}
        self._sums: dict[str, tuple[float, int]] = {}
        self._averaged: set[str] = set()  # These names have been given as tensors.
        self._coming: list[tuple[list[str], Tensor]] = []

    def add(self, stats: Stats) -> None:
        for name, value in stats.items():
            if name in RESERVED:
                raise ValueError(f"learn returned {name!r}, which is the name of one of the run's own metrics")
            if isinstance(value, Tensor) and value.numel() == 1:
                self._averaged.add(name)
                if self.device.is_host:
                    self._count(name, value.item(), 1)
                else:
                    self._values.setdefault(name, []).append(value.detach().reshape(()))
            elif isinstance(value, numbers.Real) and name in self._averaged and math.isfinite(value):
                self._count(name, float(value), 1)  # As a gauge, it would stay hidden behind the tensors' last mean.
            elif isinstance(value, numbers.Real):
                self.gauges[name] = float(value)
            else:
                raise ValueError(f"learn must return single numbers, and {name!r} is {value!r:.80}")

    def _count(self, name: str, total: float, count: int) -> None:
        before = self._sums.get(name, (0.0, 0))
        self._sums[name] = (before[0] + total, before[1] + count) if math.isfinite(total) else before

    def take(self, wait: bool) -> dict[str, tuple[float, int]]:
        """Return the totals and counts of the finite values that have arrived since the last call."""
        arrived, self._coming = self._coming, []
        if self._values:
            rows = [torch.stack(values).float() for values in self._values.values()]
            sums = torch.stack([torch.stack([x.nan_to_num(0, 0, 0).sum(), x.isfinite().float().sum()]) for x in rows])
            self._coming.append((list(self._values), self.device.download_later(sums)))
            self._values = {}
        if wait:
            self.device.download([])
            arrived, self._coming = arrived + self._coming, []
        for names, sums in arrived:
            for name, (total, count) in zip(names, sums.tolist(), strict=True):
                self._count(name, total, int(count))
        taken, self._sums = self._sums, {}
        return taken
