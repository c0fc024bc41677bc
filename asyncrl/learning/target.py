"""Copies of networks, and target networks."""

import copy
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from asyncrl.nets.native import lay_out, use_kernel

Module = TypeVar("Module", bound=nn.Module)


@torch.no_grad()
def copy_of(module: Module, shared: Iterable[nn.Module] = ()) -> Module:
    """This is `deepcopy`, which by itself fails on a pruned weight, and ties a scripted module's copy to autograd."""
    memo: dict[int, object] = {id(each): each for each in shared}
    attributes = (value for each in module.modules() for value in vars(each).values())
    memo |= {id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(module, memo)


def plain_copy(module: Module) -> Module:
    """Returns a copy for use outside a run: it is in evaluation mode, and torch runs it in torch's own layout."""
    module = copy_of(module).eval()
    use_kernel(module, False)
    lay_out(module, for_kernel=False)
    return module


class Target(nn.Module, Generic[Module]):
    """`Context.target` makes one. Calling it calls `module`, the frozen copy, which Hogwild's workers all share."""

    def __init__(self, source: Module, normalizers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.module = copy_of(source, normalizers).requires_grad_(False).eval()
        self._source = (source,)  # The tuple keeps it from being registered as a part of this module.

    def forward(self, *args: Any) -> Any:
        return self.module(*args)

    @torch.no_grad()
    def update(self, tau: float = 1.0) -> None:
        """Moves the copy's parameters towards the source's, and takes over its buffers.

        Args:
            tau: Each parameter moves this fraction of the way, so 1 copies it.
        """
        copies, sources = dict(self.module.named_parameters()), dict(self._source[0].named_parameters())
        if strays := copies.keys() ^ sources.keys():
            raise ValueError(f"a target and its source differ in {min(strays)}: make the target after that change")
        torch._foreach_lerp_(list(copies.values()), [sources[name] for name in copies], tau)
        for ours, theirs in zip(self.module.buffers(), self._source[0].buffers(), strict=True):
            if ours is not theirs:
                ours.copy_(theirs)
