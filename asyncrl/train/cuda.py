"""All of the CUDA-only code: pinned rings, two streams, and graphs."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from asyncrl.train.device import Device

WARM_UP_CALLS = 3  # lazy set-up, such as cuDNN's choice of algorithms, must be over before a capture
PORTABLE = 1  # cudaHostRegisterPortable


class CudaDevice(Device):
    staged = True

    def __init__(self, place: torch.device, bf16: bool) -> None:
        self.place, self.bf16, self.graphs = place, bf16, True
        self._previous = torch.cuda.current_device()
        torch.cuda.set_device(place)
        # Every env waits for inference, so it goes ahead of learning.
        self._acting, self._learning = torch.cuda.Stream(place, priority=-1), torch.cuda.Stream(place)
        self._pinned: list[np.ndarray] = []

    def pin(self, arrays: Sequence[np.ndarray]) -> None:
        """The arrays lie in order in one mapping. Registration is by page, so they are registered as one range."""
        start, end = arrays[0].ctypes.data, arrays[-1].ctypes.data + arrays[-1].nbytes
        if code := int(torch.cuda.cudart().cudaHostRegister(start, end - start, PORTABLE)):
            with suppress(RuntimeError):  # the error stays pending until a launch reports it
                torch.zeros(1, device=self.place).add_(1)
            warnings.warn(f"could not pin the sampler's memory (CUDA error {code}); uploads are slower", stacklevel=2)
        else:
            self._pinned.append(arrays[0])  # holds the mapping until it is unregistered

    def acting(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._acting)

    def learning(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._learning)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast("cuda", torch.bfloat16, enabled=self.bf16, cache_enabled=False)

    def upload(self, array: np.ndarray, out: Tensor | None = None) -> Tensor:
        source = torch.from_numpy(array)
        return source.to(self.place, non_blocking=True) if out is None else out.copy_(source, non_blocking=True)

    def download(self, tensor: Tensor) -> np.ndarray:
        return tensor.cpu().numpy()  # waits for the current stream alone, without the GIL

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        calls: dict[Any, int] = {}
        graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Any], Any]] = {}

        def replay(*args: Any) -> Any:
            leaves, structure = tree_flatten(args)
            shapes = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
            calls[shapes] = calls.get(shapes, 0) + 1
            if self.graphs and shapes not in graphs and calls[shapes] > WARM_UP_CALLS:
                stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
                inputs = tree_map_only(Tensor, Tensor.clone, leaves)
                try:
                    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                        outputs = function(*tree_unflatten(inputs, structure))
                    graphs[shapes] = graph, inputs, outputs
                except RuntimeError as error:
                    self.graphs = False
                    warnings.warn(f"could not capture a CUDA graph, and will go on without: {error}", stacklevel=2)
            if shapes not in graphs:
                return function(*args)
            graph, inputs, outputs = graphs[shapes]
            for static, leaf in zip(inputs, leaves, strict=True):
                if isinstance(static, Tensor):
                    static.copy_(leaf)
            graph.replay()
            return tree_map_only(Tensor, Tensor.clone, outputs)

        return replay

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place)

    def close(self) -> None:
        self.synchronize()
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop().ctypes.data)
        torch.cuda.set_device(self._previous)
