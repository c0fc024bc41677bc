"""Deciding which layers the kernel may run. It takes only those that it has checked to be plain."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeAlias

import torch
from torch import Tensor, nn

from asyncrl.nets.blocks import Conv
from asyncrl.nets.native import can_take
from asyncrl.nets.native.passes import ACTIVATIONS, Chain, Members, in_memory_order
from asyncrl.nets.watch import Watch, hooks_of

Steps: TypeAlias = Sequence[Callable[[Tensor], Tensor]]


class Kernel:
    """Keeps the steps that run one module, and plans them again when the module has changed.

    The steps hold views of the module's weights, so a copy starts with none, and makes its own.
    """

    def __init__(self, plan: Callable[..., Steps]) -> None:
        self._plan = plan
        self._watch: Watch | None = None
        self._steps: Steps = ()

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return Kernel, (self._plan,)

    def __call__(self, module: nn.Module, x: Tensor, input_shape: tuple[int, ...]) -> Tensor | None:
        """Returns None if the pass is left to torch."""
        if not (can_take(x) and x.dtype is torch.float32 and x.shape[1:] == input_shape and len(x)):
            return None
        if self._watch is None or self._watch.changed():
            params = list(module.parameters())
            plain = all(map(_is_plain_parameter, params))
            self._steps = self._plan(module, input_shape) if plain else ()
            self._watch = Watch([module], params if plain else ())
        for step in self._steps:
            x = step(x)
        return x if self._steps else None


def _is_plain_parameter(param: Tensor) -> bool:
    dense = type(param) is nn.Parameter and param.layout is torch.strided
    return dense and param.is_cpu and param.dtype is torch.float32


def _is_untouched(module: nn.Module) -> bool:
    """A hook, or a method that was replaced on the instance, could do anything."""
    return not any(hooks_of(module)) and not any(map(callable, vars(module).values()))


def _is_plain_layer(module: nn.Module, following: nn.Module | None) -> bool:
    if not _is_untouched(module):
        return False
    if type(module) is nn.Linear or type(module) is Conv:
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if weight is None or bias is None or bias.shape != weight.shape[:1] or not bias.is_contiguous():
            return False
        if isinstance(module, Conv) and (module.padding, module.dilation, module.groups) != ((0, 0), (1, 1), 1):
            return False
        return weight.ndim == (4 if isinstance(module, Conv) else 2) and in_memory_order(weight).is_contiguous()
    if type(module) is nn.ConstantPad3d:
        return module.value == 0 and min(module.padding) >= 0 and type(following) is Conv
    if type(module) is nn.Flatten:
        return (module.start_dim, module.end_dim) == (1, -1)
    return type(module) in (nn.LayerNorm, *ACTIVATIONS)


@torch.no_grad()
def plan_sequence(stack: nn.Sequential, input_shape: tuple[int, ...]) -> Steps:
    """Joins the layers into chains. A LayerNorm, and the activation after it, stay in torch between two chains."""
    modules = list(stack)
    if not all(map(_is_plain_layer, modules, [*modules[1:], None])):
        return ()
    x = torch.zeros(1, *input_shape)
    shapes = [x.shape[1:]]
    in_kernel: list[bool] = []
    for index, module in enumerate(modules):
        if (isinstance(module, nn.Linear) and x.ndim != 2) or (isinstance(module, nn.ConstantPad3d) and index):
            return ()
        x = module(x)  # Torch raises here if the layers do not fit each other.
        shapes.append(x.shape[1:])
        if type(module) in ACTIVATIONS:
            in_kernel.append(index > 0 and isinstance(modules[index - 1], nn.Linear | Conv))
        elif isinstance(module, nn.Flatten):
            in_kernel.append(index > 0 and in_kernel[-1])
        else:
            in_kernel.append(not isinstance(module, nn.LayerNorm))
    steps: list[Callable[[Tensor], Tensor]] = []
    for is_chain, group in groupby(range(len(modules)), in_kernel.__getitem__):
        indices = list(group)
        layers = [modules[index] for index in indices]
        steps += [Chain(layers, shapes[indices[0] : indices[-1] + 2])] if is_chain else layers
    return steps


def plan_ensemble(ensemble: nn.Module, input_shape: tuple[int, ...]) -> Steps:
    weights, biases, activation = (ensemble.get_submodule(name) for name in ("weights", "biases", "activation"))
    if not (type(weights) is type(biases) is nn.ParameterList and type(activation) in ACTIVATIONS):
        return ()
    params: list[Tensor] = []
    width = input_shape[0]
    for weight, bias in zip(weights, biases, strict=True):
        if weight.shape[:-1] != (len(weights[0]), width) or bias.shape != (len(weight), 1, weight.shape[-1]):
            return ()
        params += weight, bias
        width = weight.shape[-1]
    plain = _is_untouched(activation) and all(_is_plain_parameter(x) and x.is_contiguous() for x in params)
    return [Members(params, activation)] if plain else ()
