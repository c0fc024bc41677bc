"""Forward and backward passes on the native kernel, as steps that autograd can go through."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from operator import iadd
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.nets.blocks import NORM_EPS, Conv, stacked_mlps
from asyncrl.nets.native import _cnet, can_take

T = TypeVar("T")
Activations: TypeAlias = list[list[np.ndarray]]  # Each thread, or each member of an ensemble, has every layer's.
ACTIVATIONS: dict[type, int] = {nn.ReLU: 1, nn.Tanh: 2}  # These are net.h's numbers, where 0 is none.
CHUNK_ROWS = 512  # The activations of this many samples stay in the cache from one layer to the next.
THREAD_WORK = 50_000_000  # A thread must have this many multiplications to repay its start,
THREAD_SAMPLES = 16  # and this many samples.


def threaded_map(function: Callable[..., T], *columns: Sequence[object]) -> list[T]:
    """This is `map` with a thread for each call. No thread outlives it, so none is alive at a fork."""
    first, *others = zip(*columns, strict=True)
    with ThreadPoolExecutor(len(others) or 1) as threads:
        futures = [threads.submit(function, *args) for args in others]
        return [function(*first), *(future.result() for future in futures)]


def rows_of(x: Tensor) -> np.ndarray:
    return np.ascontiguousarray((x.detach() if x.requires_grad else x).numpy())


def in_memory_order(param: Tensor) -> Tensor:
    return param.detach().permute((2, 3, 1, 0) if param.ndim == 4 else tuple(reversed(range(param.ndim))))


def from_memory_order(memory: Tensor) -> Tensor:
    return memory.permute(3, 2, 0, 1) if memory.ndim == 4 else memory.t()


def kernel_layer(weight_shape: Sequence[int], activation: nn.Module | None) -> _cnet.Layer:
    inputs, outputs = weight_shape
    return _cnet.Layer(inputs, np.zeros(1), np.arange(inputs), outputs, ACTIVATIONS.get(type(activation), 0))


def norm_layer(width: int, eps: float, activation: nn.Module | None) -> _cnet.Layer:
    return _cnet.Norm(width, eps, ACTIVATIONS.get(type(activation), 0))


def conv_layer(conv: Conv, input_shape: torch.Size, activation: nn.Module | None) -> _cnet.Layer:
    index = np.arange(input_shape.numel()).reshape(input_shape)
    if conv.channels_first:
        index = index.transpose(1, 2, 0)
    width, _, rows, columns = conv.weight.shape
    places = index[: index.shape[0] - rows + 1 : conv.stride[0], : index.shape[1] - columns + 1 : conv.stride[1], 0]
    patch = index[:rows, :columns]
    return _cnet.Layer(index.size, places.ravel(), patch.ravel(), width, ACTIVATIONS.get(type(activation), 0))


class Chain:
    """The kernel takes these consecutive layers in one call. `shapes` has one sample's, before and after each."""

    def __init__(self, modules: Sequence[nn.Module], shapes: Sequence[torch.Size]) -> None:
        self.modules = modules
        self.shape = shapes[-1]
        self.layers: list[_cnet.Layer] = []
        self.named: dict[str, Tensor] = {}
        self.work = 0  # One sample takes this many multiplications.
        for index, (module, following) in enumerate(zip(modules, [*modules[1:], None], strict=True)):
            if isinstance(module, Conv):
                self.layers.append(conv_layer(module, shapes[index], following))
            elif isinstance(module, nn.Linear):
                self.layers.append(kernel_layer(module.weight.T.shape, following))
            elif isinstance(module, nn.LayerNorm):
                self.layers.append(norm_layer(len(module.weight), module.eps, following))
            else:
                continue
            self.named |= {f"{index}.{name}": module.get_parameter(name) for name in ("weight", "bias")}
            self.work += shapes[index + 1].numel() * module.weight[0].numel()
        self.keeps_output = bool(self.layers[-1].activation)  # Its backward pass reads it.
        self.params = list(self.named.values())
        self.arrays = [in_memory_order(param).numpy() for param in self.params]
        self.padded_shape: tuple[int, ...] = ()
        self.inside: tuple[slice, ...] = ()  # The samples go here, if a border of zeros comes first.
        if isinstance(modules[0], nn.ConstantPad3d):
            self.padded_shape = shapes[1]
            starts = modules[0].padding[-2::-2]
            self.inside = (slice(None), *(slice(at, at + side) for at, side in zip(starts, shapes[0], strict=True)))

    def __call__(self, x: Tensor) -> Tensor:
        learns = torch.is_grad_enabled()
        y = Pass.apply(self, x, *self.params) if learns else torch.from_numpy(self.outputs(rows_of(x)))
        return y if len(self.shape) == 1 else y.view(-1, *self.shape)

    def outputs(self, rows: np.ndarray) -> np.ndarray:
        """This is `forward` for a pass that has no backward one, and so may reuse its activations' memory."""
        if len(rows) <= CHUNK_ROWS or torch.get_num_threads() > 1:
            return self.forward(rows)[0]
        return np.concatenate([self.forward(rows[at : at + CHUNK_ROWS])[0] for at in range(0, len(rows), CHUNK_ROWS)])

    def forward(self, rows: np.ndarray) -> tuple[np.ndarray, Activations]:
        """Each thread takes a fixed share of the samples, so a result does not depend on timing."""
        if self.inside:
            padded = np.zeros((len(rows), *self.padded_shape), np.float32)
            padded[self.inside] = rows.reshape(padded[self.inside].shape)
            rows = padded
        if len(rows) * self.work < 2 * THREAD_WORK or torch.get_num_threads() == 1:
            values = _cnet.forward(self.layers, self.arrays, rows)
            return values[-1], [values]
        threads = min(len(rows) * self.work // THREAD_WORK, len(rows) // THREAD_SAMPLES, torch.get_num_threads())
        shares = threaded_map(partial(_cnet.forward, self.layers, self.arrays), np.array_split(rows, max(threads, 1)))
        return np.concatenate([values[-1] for values in shares]), shares

    def backward(self, shares: Activations, grad: np.ndarray, to_input: bool, to_params: bool) -> list[Tensor | None]:
        def back(values: list[np.ndarray], grad: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
            grads = [np.zeros(x.shape, np.float32) for x in self.arrays]
            return _cnet.backward(self.layers, self.arrays, to_input, grads if to_params else None, values, grad), grads

        if len(shares) == 1:
            dx, grads = back(shares[0], grad)
        else:
            inputs, parts = zip(*threaded_map(back, shares, np.array_split(grad, len(shares))), strict=True)
            dx, grads = np.concatenate(inputs), [reduce(iadd, each) for each in zip(*parts, strict=True)]
        shaped = [torch.from_numpy(x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T) for x in grads]
        if not to_input:
            return [None, *shaped]
        return [torch.from_numpy(dx.reshape(-1, *shares[0][0].shape[1:])[self.inside]), *shaped]

    def in_torch(self, x: Tensor, *params: Tensor) -> Tensor:
        named = dict(zip(self.named, params, strict=True))
        return torch.func.functional_call(nn.Sequential(*self.modules), named, x, tie_weights=False).flatten(1)


class Members:
    """The kernel takes the members of an ensemble one after another. `params` are as `stacked_mlps` has them."""

    keeps_output = False

    def __init__(self, params: Sequence[Tensor], activation: nn.Module, layer_norm: bool) -> None:
        self.params = params
        self.layer_norm = layer_norm
        self.in_torch = partial(stacked_mlps, activation, layer_norm)
        *hidden, last = (weight.shape[1:] for weight in params[::2])
        self.layers: list[_cnet.Layer] = []
        for shape in hidden:
            if layer_norm:
                self.layers += kernel_layer(shape, None), norm_layer(shape[1], NORM_EPS, activation)
            else:
                self.layers.append(kernel_layer(shape, activation))
        self.layers.append(kernel_layer(last, None))
        self.members = self.split([param.detach().numpy() for param in params])

    def split(self, arrays: Sequence[np.ndarray]) -> list[list[np.ndarray | None]]:
        """Return each member's part of arrays that match `params`, with None where a LayerNorm's would be."""
        members: list[list[np.ndarray | None]] = [list(own) for own in zip(*arrays, strict=True)]
        if self.layer_norm:
            for own in members:
                for at in reversed(range(2, len(arrays), 2)):
                    own[at:at] = None, None
        return members

    def __call__(self, x: Tensor) -> Tensor:
        return Pass.apply(self, x, *self.params)

    def activations(self, rows: np.ndarray) -> Activations:
        return [_cnet.forward(self.layers, arrays, rows) for arrays in self.members]

    def forward(self, rows: np.ndarray) -> tuple[np.ndarray, Activations]:
        each = self.activations(rows)
        return np.stack([values[-1] for values in each]), each

    def add_gradients(self, each: Activations, slopes: np.ndarray, to_input: bool, grads: Sequence = ()) -> np.ndarray:
        """Add to the members' `grads`, if given as `split` has them. Return the input's gradient, or an empty array."""
        owns = grads or [None] * len(self.members)
        inputs = (
            _cnet.backward(self.layers, arrays, to_input, own, values, slope)
            for arrays, own, values, slope in zip(self.members, owns, each, slopes, strict=True)
        )
        return reduce(iadd, inputs)

    def backward(self, each: Activations, grad: np.ndarray, to_input: bool, to_params: bool) -> list[Tensor | None]:
        grads = [np.zeros(param.shape, np.float32) for param in self.params] if to_params else []
        dx = self.add_gradients(each, grad, to_input, self.split(grads))
        stacked = map(torch.from_numpy, grads) if to_params else [None] * len(self.params)
        return [torch.from_numpy(dx) if to_input else None, *stacked]


class GradientArrays:
    """Gives the kernel's views of some parameters' gradients, which are made again only if those have been replaced.

    They are in the order of memory, unless an ensemble's `split` is to divide them.
    """

    def __init__(self, params: Sequence[Tensor], split: Callable[[list[np.ndarray]], list] | None = None) -> None:
        self._params = params
        self._split = split
        self._grads: list[Any] = []
        self._arrays: list[Any] = []

    def __call__(self) -> list[Any]:
        if not self._grads or any(x.grad is not grad for x, grad in zip(self._params, self._grads, strict=True)):
            self._grads = [x.grad for x in self._params]
            arrays = [(grad if self._split else in_memory_order(grad)).numpy() for grad in self._grads]
            self._arrays = self._split(arrays) if self._split else arrays
        return self._arrays


class Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Any, x: Tensor, *params: Tensor) -> Tensor:
        ctx.step = step
        outputs, ctx.activations = step.forward(rows_of(x))
        y = torch.from_numpy(outputs)
        # Autograd then notices if one of these is changed in place before the backward pass.
        ctx.save_for_backward(y if step.keeps_output else None, x, *params)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, *inputs = ctx.saved_tensors
        _, to_input, *to_params = ctx.needs_input_grad
        keep_graph = torch.is_grad_enabled()
        if not keep_graph and can_take(grad) and not torch._C._functorch.is_legacy_batchedtensor(grad):
            return None, *ctx.step.backward(
                ctx.activations, np.array(grad.numpy(), order="C"), to_input, any(to_params)
            )
        # The kernel's gradient has no graph of its own, so for second derivatives torch repeats the forward pass.
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            aliases = [x.view_as(x) for x in inputs]  # A tied weight gets one alias, and one gradient, for each use.
            wanted = [x for x in aliases if x.requires_grad]
            grads = iter(torch.autograd.grad(ctx.step.in_torch(*aliases), wanted, grad, create_graph=keep_graph))
        return None, *(next(grads) if x.requires_grad else None for x in aliases)
