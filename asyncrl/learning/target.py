"""Target networks."""

from collections.abc import Iterable
from typing import Any, Generic

import torch
from torch import nn

from asyncrl.nets.copies import Module, copy_of


class Target(nn.Module, Generic[Module]):
    """`Context.target` makes one. Calling it calls `module`, the frozen copy, which Hogwild's workers all share."""

    def __init__(self, source: Module, normalizers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.module = copy_of(source, normalizers).requires_grad_(False).eval()
        self._source = (source,)  # The tuple keeps it from being registered as a part of this module.

    @property
    def source(self) -> Module:
        return self._source[0]

    def forward(self, *args: Any) -> Any:
        return self.module(*args)

    @torch.no_grad()
    def update(self, tau: float = 1.0) -> None:
        """Move the copy's parameters towards the source's, and take over its buffers.

        Args:
            tau: Fraction of the way that each parameter moves, so 1 copies it.
        """
        copies, sources = dict(self.module.named_parameters()), dict(self.source.named_parameters())
        if strays := copies.keys() ^ sources.keys():
            raise ValueError(f"a target and its source differ in {min(strays)}: make the target after that change")
        torch._foreach_lerp_(list(copies.values()), [sources[name] for name in copies], tau)
        for ours, theirs in zip(self.module.buffers(), self.source.buffers(), strict=True):
            if ours is not theirs:
                ours.copy_(theirs)
