"""The native kernel as a step that autograd can go through, on one thread or several."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from operator import iadd
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos import _cnet


def threaded_map(function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    """`map`, with a thread for each call. None outlives it, so none is left beside the envs, or alive at a fork."""
    first, *others = zip(*columns, strict=True)
    if not others:
        return [function(*first)]
    with ThreadPoolExecutor(len(others)) as threads:
        futures = [threads.submit(function, *args) for args in others]
        return [function(*first), *(future.result() for future in futures)]


def joined(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))


class NativePass(torch.autograd.Function):
    """Each thread takes a fixed share of the samples, so a result does not depend on timing."""

    @staticmethod
    def forward(ctx: Any, layers: list[_cnet.Layer], threads: int, x: Tensor, *params: Tensor) -> Tensor:
        ctx.layers, ctx.params = layers, [param.detach().numpy() for param in params]
        ctx.shares = [slice(len(x) * n // threads, len(x) * (n + 1) // threads) for n in range(threads)]
        rows = x.detach().contiguous().numpy()
        ctx.values = threaded_map(partial(_cnet.forward, layers, ctx.params), [rows[share] for share in ctx.shares])
        return joined([values[-1] for values in ctx.values])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, wanted = np.array(grad.numpy(), order="C"), ctx.needs_input_grad[2]
        back = partial(_cnet.backward, ctx.layers, ctx.params, wanted)
        to_input, grads = zip(*threaded_map(back, ctx.values, [rows[share] for share in ctx.shares]), strict=True)
        totals = (torch.from_numpy(reduce(iadd, parts)) for parts in zip(*grads, strict=True))
        return None, None, joined(to_input) if wanted else None, *totals
