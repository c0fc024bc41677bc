"""Noticing that a module has been changed, cheaply enough to ask before every pass."""

from collections.abc import Iterable
from itertools import chain
from operator import is_

from torch import Tensor, nn


def hooks_of(module: nn.Module) -> list[dict]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


class Watch:
    """Remembers what lies below some modules: the layers, their hooks, and where their parameters' memory is.

    Writing into a parameter is no change. The `roots` themselves are not kept alive, so one of them may own the watch.
    """

    def __init__(self, roots: Iterable[nn.Module], tensors: Iterable[Tensor]) -> None:
        roots = list(roots)
        self._modules = [module for root in roots for child in root.children() for module in child.modules()]
        self._types = list(map(type, self._modules))
        registries = [each for module in (*roots, *self._modules) for each in (module._modules, module._parameters)]
        self._views = [registry.values() for registry in registries if registry]
        self._members = list(chain(*self._views))
        self._dicts = [*registries, *(each for module in self._modules for each in (vars(module), *hooks_of(module)))]
        self._lengths = list(map(len, self._dicts))
        self._tensors = list(tensors)
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._strides = list(map(Tensor.stride, self._tensors))
        self._sizes = list(map(Tensor.size, self._tensors))

    def changed(self) -> bool:
        return not (
            list(map(len, self._dicts)) == self._lengths
            and list(map(type, self._modules)) == self._types
            and all(map(is_, chain(*self._views), self._members))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and list(map(Tensor.stride, self._tensors)) == self._strides
            and list(map(Tensor.size, self._tensors)) == self._sizes
        )
