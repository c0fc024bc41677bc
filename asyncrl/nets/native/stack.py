"""Runs of dense layers and convolutions on the native kernel, as steps that autograd can go through."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from operator import iadd
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.nets.layers import CNN, MLP, Conv, Ensemble
from asyncrl.nets.native import _cnet

T = TypeVar("T")
ACTIVATIONS = {nn.ReLU: 1, nn.Tanh: 2}  # as in net.h, where 0 is none
THREAD_WORK, THREAD_SAMPLES = 50_000_000, 16  # the least that repays a thread: multiplications, and samples


def threaded_map(function: Callable[..., T], *columns: Sequence[object]) -> list[T]:
    """`map`, with a thread for each call. None outlives it, so none is left beside the envs, or alive at a fork."""
    first, *others = zip(*columns, strict=True)
    if not others:
        return [function(*first)]
    with ThreadPoolExecutor(len(others)) as threads:
        futures = [threads.submit(function, *args) for args in others]
        return [function(*first), *(future.result() for future in futures)]


def joined(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))


def dense_layer(inputs: int, outputs: int, activation: int) -> _cnet.Layer:
    return _cnet.Layer(inputs, np.zeros(1), np.arange(inputs), outputs, activation)


def conv_layer(conv: Conv, shape: torch.Size, activation: int) -> _cnet.Layer:
    index = np.arange(shape.numel()).reshape(shape)
    if conv.channels_first:
        index = index.transpose(1, 2, 0)
    kernel, stride = conv.kernel_size[0], conv.stride[0]
    places = index[: index.shape[0] - kernel + 1 : stride, : index.shape[1] - kernel + 1 : stride, 0]
    return _cnet.Layer(index.size, places.ravel(), index[:kernel, :kernel].ravel(), conv.out_channels, activation)


class Run:
    """Consecutive layers that the kernel takes in one call."""

    def __init__(self) -> None:
        self.layers: list[_cnet.Layer] = []
        self.params: list[Tensor] = []
        self.arrays: list[np.ndarray] = []  # views of `params`, in the order of their memory
        self.shape: tuple[int, ...] = ()  # of one sample's output
        self.work = 0  # multiplications for one sample
        self.padded: tuple[int, ...] = ()  # if a border of zeros comes first: one sample's shape with it,
        self.inside: tuple[slice, ...] = ()  # and where the samples go

    def pad(self, sides: Sequence[int], padded: torch.Size) -> None:
        self.padded = tuple(padded)
        ends = zip(sides[-2::-2], sides[::-2], padded, strict=True)
        self.inside = (slice(None), *(slice(start, side - end) for start, end, side in ends))

    def __call__(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            y = Pass.apply(self, x, *self.params)
        else:
            y = joined([values[-1] for values in self.forward(rows_of(x))])
        return y if len(self.shape) == 1 else y.view(-1, *self.shape)

    def forward(self, rows: np.ndarray) -> list[list[np.ndarray]]:
        """Each thread takes a fixed share of the samples, so a result does not depend on timing."""
        if self.padded:
            inner, rows = rows, np.zeros((len(rows), *self.padded), np.float32)
            rows[self.inside] = inner.reshape(rows[self.inside].shape)
        if len(rows) * self.work < 2 * THREAD_WORK or torch.get_num_threads() == 1:
            return [_cnet.forward(self.layers, self.arrays, rows)]
        threads = min(len(rows) * self.work // THREAD_WORK, len(rows) // THREAD_SAMPLES, torch.get_num_threads())
        shares = np.array_split(rows, max(threads, 1))
        return threaded_map(partial(_cnet.forward, self.layers, self.arrays), shares)


def rows_of(x: Tensor) -> np.ndarray:
    return np.ascontiguousarray((x.detach() if x.requires_grad else x).numpy(), np.float32)


def in_memory_order(param: Tensor) -> np.ndarray:
    weight = param.detach().permute((2, 3, 1, 0) if param.ndim == 4 else tuple(reversed(range(param.ndim))))
    assert weight.is_contiguous(), "layers.py lays weights out as [inputs, outputs]"
    return weight.numpy()


class Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, x: Tensor, *params: Tensor) -> Tensor:
        ctx.run = run
        ctx.shape = x.shape
        ctx.values = run.forward(rows_of(x))
        return joined([values[-1] for values in ctx.values])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        run, (_, to_input, *to_params) = ctx.run, ctx.needs_input_grad
        rows = np.array(grad.numpy(), order="C")
        shares = np.array_split(rows, len(ctx.values)) if len(ctx.values) > 1 else [rows]
        back = partial(_cnet.backward, run.layers, run.arrays, to_input, any(to_params))
        inputs, grads = zip(*threaded_map(back, ctx.values, shares), strict=True)
        totals = (reduce(iadd, parts) for parts in zip(*grads, strict=True))
        shaped = (torch.from_numpy(x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T) for x in totals)
        if not to_input:
            return None, None, *shaped
        whole = joined(inputs)
        return None, whole.view(-1, *run.padded)[run.inside] if run.padded else whole.view(ctx.shape), *shaped


class NativeStack:
    """The `forward` of an MLP or a CNN. What the kernel does not know, such as LayerNorm, stays between its runs."""

    def __init__(self, stack: MLP | CNN) -> None:
        self.shape = stack.input_shape
        self.steps = plan(list(stack), torch.zeros(1, *self.shape))

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.shape:
            leading = x.shape[: -len(self.shape)]
            if x.shape[len(leading) :] != self.shape:
                raise ValueError(f"this network takes inputs of shape {self.shape}, got {tuple(x.shape)}")
            y = self(x.reshape(-1, *self.shape))
            return y.view(*leading, y.shape[1])
        for step in self.steps:
            x = step(x)
        return x


@torch.no_grad()
def plan(modules: list[nn.Module], x: Tensor) -> list[Callable[[Tensor], Tensor]]:
    steps: list[Callable[[Tensor], Tensor]] = []
    run, fused = None, None
    for module, following in zip(modules, [*modules[1:], None], strict=True):
        y = module(x)
        if isinstance(module, nn.ConstantPad3d):
            steps.append(run := Run())
            run.pad(module.padding, y.shape[1:])
        elif isinstance(module, nn.Linear | Conv):
            if run is None:
                steps.append(run := Run())
            activation = ACTIVATIONS.get(type(following), 0)
            fused = following if activation else None
            if isinstance(module, Conv):
                run.layers.append(conv_layer(module, x.shape[1:], activation))
            else:
                run.layers.append(dense_layer(module.in_features, module.out_features, activation))
            run.params += module.parameters()
            run.arrays += map(in_memory_order, module.parameters())
            run.work += y.numel() * module.weight[0].numel()
        elif not (run and (module is fused or isinstance(module, nn.Flatten))):
            steps.append(module)
            run = None
        if run:
            run.shape = tuple(y.shape[1:])
        x = y
    return steps


class EnsemblePass(torch.autograd.Function):
    """`members` holds each one's weights and biases."""

    @staticmethod
    def forward(ctx: Any, layers: list[_cnet.Layer], members: list[list[np.ndarray]], x: Tensor, *_: Tensor) -> Tensor:
        ctx.layers = layers
        ctx.members = members
        ctx.values = [_cnet.forward(layers, arrays, rows_of(x)) for arrays in members]
        return torch.from_numpy(np.stack([values[-1] for values in ctx.values]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, _, to_input, *to_params = ctx.needs_input_grad
        each = zip(ctx.members, ctx.values, np.array(grad.numpy(), order="C"), strict=True)
        results = [_cnet.backward(ctx.layers, arrays, to_input, any(to_params), *rest) for arrays, *rest in each]
        inputs, grads = zip(*results, strict=True)
        stacked = (torch.from_numpy(np.stack(parts)) if any(to_params) else None for parts in zip(*grads, strict=True))
        return None, None, torch.from_numpy(reduce(iadd, inputs)) if to_input else None, *stacked


def native_ensemble(ensemble: Ensemble) -> Callable[[Tensor], Tensor]:
    params = [param for pair in zip(ensemble.weights, ensemble.biases, strict=True) for param in pair]
    kinds = [ACTIVATIONS[type(ensemble.activation)]] * (len(ensemble.weights) - 1) + [0]
    layers = [dense_layer(w.shape[1], w.shape[2], kind) for w, kind in zip(ensemble.weights, kinds, strict=True)]
    members = [list(arrays) for arrays in zip(*(param.detach().numpy() for param in params), strict=True)]

    def forward(x: Tensor) -> Tensor:
        if x.shape[1:] != params[0].shape[1:2]:
            raise ValueError(f"this network takes [N, {params[0].shape[1]}] inputs, got {tuple(x.shape)}")
        return EnsemblePass.apply(layers, members, x, *params)

    return forward
