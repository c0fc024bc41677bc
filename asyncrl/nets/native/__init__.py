"""An accelerator for CPUs. For networks this small, torch spends more time on each call than on the arithmetic.

A module that can use the kernel says so in its own `forward`. It does so only while `use_kernel` has turned that on,
and only for what `can_take` accepts; torch does everything else.
"""

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

GLOBAL_HOOKS = (
    every_module._global_forward_pre_hooks,
    every_module._global_forward_hooks,
    every_module._global_backward_pre_hooks,
    every_module._global_backward_hooks,
)


class Accelerated(nn.Module):
    """Such a module has a native form. Like `training`, the flag `native` is a mode, and not a part of its state."""

    native = False

    def lay_out(self, for_kernel: bool) -> None:
        """Put the weights' memory in the kernel's order, or back in torch's. Shapes and values stay as they are."""


def lay_out(root: nn.Module, *, for_kernel: bool) -> None:
    for module in root.modules():
        if isinstance(module, Accelerated):
            module.lay_out(for_kernel)


def use_kernel(root: nn.Module, enabled: bool) -> None:
    if enabled:
        lay_out(root, for_kernel=True)
    for module in root.modules():
        if isinstance(module, Accelerated):
            module.native = enabled


def can_take(x: Tensor) -> bool:
    """Tell whether `x` is an ordinary CPU tensor, and no transform, tracer or mode wants to see torch's operations."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or not x.is_cpu
        or x.layout is not torch.strided
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _get_tracing_state()
        or torch.is_autocast_enabled("cpu")
        or forward_ad._current_level >= 0
        or any(GLOBAL_HOOKS)
    )


def can_read(x: Tensor) -> bool:
    """Tell whether `x` suits a kernel that has no backward pass: it is contiguous float32, and needs no gradient."""
    return can_take(x) and x.dtype is torch.float32 and not x.requires_grad and x.is_contiguous()
