"""The rule by which a fused twin stands in for an update that an algorithm writes in torch.

A twin is a quicker way to the same result. It must never hide the user's code, so it runs only while every method that
it might pass over is still the library's own.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol, TypeVar, cast

import torch

from asyncrl.algos.algorithm import Algorithm
from asyncrl.learning.optimizer import Optimizer
from asyncrl.nets.native.stack import Kernel

Method = TypeVar("Method", bound=Callable[..., Any])


class Twin(Protocol):
    """An update on the native kernel. `suits` and `update` take the algorithm and the replaced method's arguments."""

    @classmethod
    def plan(cls, algorithm: Any) -> Sequence["Twin"]:
        """Return one twin, or none if the kernel cannot run these networks. It is asked again when they change."""

    def suits(self, *args: Any, **kwargs: Any) -> bool: ...

    def update(self, *args: Any, **kwargs: Any) -> Any: ...


class Methods:
    """The methods and properties that a class has now, but for those of torch's module and of `Algorithm`."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.names = {
            name
            for base in kind.__mro__
            if not issubclass(Algorithm, base)
            for name, value in vars(base).items()
            if (inspect.isfunction(value) or isinstance(value, property)) and name not in vars(Algorithm)
        }
        self._of = attrgetter(*self.names)
        self._originals = self._of(kind)

    def are_unpatched(self) -> bool:
        return self._of(self.kind) == self._originals

    def are_kept_by(self, instance: object) -> bool:
        """Tell whether none has been replaced: by a subclass, a mixin, a patch of a class, or on the instance."""
        return self._of(type(instance)) == self._originals and self.names.isdisjoint(vars(instance))


class Fused:
    """Puts the choice between a method and its twin in the method's place, once the class is complete."""

    def __init__(self, twin: type[Twin], parts: Sequence[type], method: Callable[..., Any]) -> None:
        self.twin = twin
        self.parts = [Methods(kind) for kind in parts]
        self.optimizer = Methods(Optimizer)
        self.method = method

    def __set_name__(self, owner: type[Algorithm], name: str) -> None:
        @functools.wraps(self.method)
        def update(algorithm: Algorithm, *args: Any) -> Any:
            kernel = vars(algorithm).setdefault("_twins", Kernel(self.twin.plan))
            if not (kernel.chosen and algorithm.context.undisturbed):
                twins = kernel.steps_for(algorithm) if self._is_untouched(algorithm) else ()
                kernel.chosen = next((twin for twin in twins if twin.suits(algorithm, *args)), None)
            return kernel.chosen.update(algorithm, *args) if kernel.chosen else self.method(algorithm, *args)

        setattr(owner, name, update)
        self.algorithm = Methods(owner)

    def _is_untouched(self, algorithm: Algorithm) -> bool:
        return (
            algorithm.policy.native
            and torch.get_num_threads() == 1
            and self.algorithm.are_kept_by(algorithm)
            and all(map(self.optimizer.are_kept_by, algorithm.context.optimizers))
            and all(map(Methods.are_unpatched, self.parts))
        )


def fused(twin: type[Twin], parts: Sequence[type]) -> Callable[[Method], Method]:
    """Let `twin` run in place of an algorithm's method. It also does the work of the methods of the `parts`."""

    def decorate(method: Method) -> Method:
        return cast(Method, Fused(twin, parts, method))

    return decorate
