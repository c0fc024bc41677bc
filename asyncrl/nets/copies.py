"""Copies of networks."""

import copy
from collections.abc import Iterable
from typing import TypeVar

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
    """Return a copy for use outside a run: it is in evaluation mode, and torch runs it in torch's own layout."""
    module = copy_of(module).eval()
    use_kernel(module, False)
    lay_out(module, for_kernel=False)
    return module
