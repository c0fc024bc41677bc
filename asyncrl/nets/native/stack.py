"""Deciding which layers the kernel may run. It takes only those that it has checked to be plain."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from asyncrl.nets.blocks import Conv
from asyncrl.nets.native import can_take
from asyncrl.nets.native._cwatch import Watch, hooks_of
from asyncrl.nets.native.passes import ACTIVATIONS, Chain, Members, in_memory_order

Step = TypeVar("Step")
TensorStep: TypeAlias = Callable[[Tensor], Tensor]
WEIGHT_AXES: dict[type, int] = {nn.LayerNorm: 1, nn.Linear: 2, Conv: 4}


class Kernel(Generic[Step]):
    """Keeps the steps that run one module, and plans them again when the module has changed.

    The steps hold views of the module's weights, so a copy starts with none, and makes its own.
    """

    def __init__(self, plan: Callable[[Any], Sequence[Step]]) -> None:
        self._plan = plan
        self._watch: Watch | None = None
        self._attributes = 0
        self._steps: Sequence[Step] = ()
        self.chosen: Step | None = None  # Its owner may note here the step that it has last used.

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return Kernel, (self._plan,)

    def steps_for(self, module: nn.Module) -> Sequence[Step]:
        """Return no steps if the module is left to torch."""
        if self._watch is None or self._watch.changed() or len(module.__dict__) != self._attributes:
            self._steps = self._plan(module)
            self._watch = Watch([module], (param for step in self._steps for param in getattr(step, "params", ())))
            self._attributes = len(module.__dict__)
        return self._steps


def run_natively(module: nn.Module, kernel: Kernel[TensorStep], x: Tensor) -> Tensor | None:
    """Return None if the pass is left to torch."""
    if not (can_take(x) and x.dtype is torch.float32 and x.shape[1:] == module.input_shape and x.numel()):
        return None
    steps = kernel.steps_for(module)
    for step in steps:
        x = step(x)
    return x if steps else None


def _is_plain_parameter(param: Tensor) -> bool:
    dense = type(param) is nn.Parameter and param.layout is torch.strided
    return dense and param.is_cpu and param.dtype is torch.float32


def is_untouched(module: nn.Module) -> bool:
    """A hook, or a method that was replaced on the instance, could do anything."""
    return not any(hooks_of(module)) and not any(callable(value) for value in vars(module).values())


def _is_plain_layer(module: nn.Module, following: nn.Module | None) -> bool:
    if not is_untouched(module):
        return False
    if type(module) is nn.Linear or type(module) is Conv or type(module) is nn.LayerNorm:
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if weight is None or bias is None or bias.shape != weight.shape[:1] or not bias.is_contiguous():
            return False
        if isinstance(module, Conv) and (module.padding, module.dilation, module.groups) != ((0, 0), (1, 1), 1):
            return False
        return weight.ndim == WEIGHT_AXES[type(module)] and in_memory_order(weight).is_contiguous()
    if type(module) is nn.ConstantPad3d:
        return module.value == 0 and min(module.padding) >= 0 and type(following) is Conv
    if type(module) is nn.Flatten:
        return (module.start_dim, module.end_dim) == (1, -1)
    return type(module) in ACTIVATIONS


@torch.no_grad()
def plan_sequence(stack: Any) -> Sequence[TensorStep]:
    """Join the layers into chains. An activation that follows no layer with weights stays in torch."""
    modules = list(stack)
    plain = all(map(_is_plain_parameter, stack.parameters()))
    if not (plain and all(map(_is_plain_layer, modules, [*modules[1:], None]))):
        return ()
    x = torch.zeros(1, *stack.input_shape)
    shapes = [x.shape[1:]]
    in_kernel: list[bool] = []
    for index, module in enumerate(modules):
        if (isinstance(module, nn.Linear) and x.ndim != 2) or (isinstance(module, nn.ConstantPad3d) and index):
            return ()
        x = module(x)  # Torch raises here if the layers do not fit each other.
        shapes.append(x.shape[1:])
        if type(module) in ACTIVATIONS:
            in_kernel.append(index > 0 and type(modules[index - 1]) in WEIGHT_AXES)
        elif isinstance(module, nn.Flatten):
            in_kernel.append(index > 0 and in_kernel[-1])
        else:
            in_kernel.append(True)
    steps: list[TensorStep] = []
    for is_chain, group in groupby(range(len(modules)), in_kernel.__getitem__):
        indices = list(group)
        layers = [modules[index] for index in indices]
        steps += [Chain(layers, shapes[indices[0] : indices[-1] + 2])] if is_chain else layers
    return steps


def plan_ensemble(ensemble: Any) -> Sequence[TensorStep]:
    weights, biases, activation = ensemble.weights, ensemble.biases, ensemble.activation
    if not (type(weights) is type(biases) is nn.ParameterList and type(activation) in ACTIVATIONS):
        return ()
    params: list[Tensor] = []
    width = ensemble.input_shape[0]
    for weight, bias in zip(weights, biases, strict=True):
        if weight.shape[:-1] != (len(weights[0]), width) or bias.shape != (len(weight), 1, weight.shape[-1]):
            return ()
        params += weight, bias
        width = weight.shape[-1]
    plain = is_untouched(activation) and all(_is_plain_parameter(x) and x.is_contiguous() for x in params)
    return [Members(params, activation, ensemble.layer_norm)] if plain else ()
