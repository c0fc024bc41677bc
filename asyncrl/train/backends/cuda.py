"""All of the CUDA-only code: pinned memory, a stream, and graph capture."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.train.backends.cpu import WIDER, Device
from asyncrl.train.backends.graphs import Graphs

T = TypeVar("T")
PORTABLE = 1  # cudaHostRegisterPortable
ALIGNMENT = 64


def packed(arrays: Sequence[np.ndarray], send: Callable[[Tensor], Tensor], *, pin: bool) -> list[Tensor]:
    """Lays arrays end to end in one block, and returns them as views of what `send` makes of it."""
    sources = [torch.from_numpy(np.ascontiguousarray(x, WIDER.get(x.dtype.char))) for x in arrays]
    starts = np.cumsum([0, *(-(-x.nbytes // ALIGNMENT) * ALIGNMENT for x in sources)]).tolist()

    def views(block: Tensor) -> list[Tensor]:
        return [block[at : at + x.nbytes].view(x.dtype).view(x.shape) for at, x in zip(starts, sources, strict=False)]

    block = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=pin)
    for view, source in zip(views(block), sources, strict=True):
        view.copy_(source)
    return views(send(block))


class CudaDevice(Device):
    """One stream does both acting and learning, in the CPU's order, while the envs step."""

    is_host = False

    def __init__(self, place: torch.device, bf16: bool, graphs: bool, seed: int) -> None:
        self.place = place
        self._bf16 = bf16
        self._graphs = Graphs(place, self._capture) if graphs else None
        self._ring: np.ndarray | None = None  # holds the mapping until it is unregistered
        self._pinned = range(0)
        self._hosts = torch.cuda.current_device(), torch.cuda.get_rng_state(place)
        torch.cuda.set_device(place)
        torch.cuda.manual_seed(seed)
        self._stream = _streams.get(place) or _streams.setdefault(place, torch.cuda.Stream(place))

    def speed_up(self, module: nn.Module, ring: Sequence[np.ndarray]) -> None:
        """The ring's arrays lie in order in one mapping. Registration is by page, so they are one range."""
        start, end = ring[0].ctypes.data, ring[-1].ctypes.data + ring[-1].nbytes
        if code := int(torch.cuda.cudart().cudaHostRegister(start, end - start, PORTABLE)):
            with suppress(RuntimeError):  # the error stays pending until a launch reports it
                torch.zeros(1, device=self.place).add_(1)
            warnings.warn(f"could not pin the sampler's memory (CUDA error {code}); uploads are slower", stacklevel=2)
        else:
            self._ring, self._pinned = ring[0], range(start, end)
        torch.cuda.synchronize(self.place)  # the module was moved on the default stream

    @contextmanager
    def working(self) -> Iterator[None]:
        autocast = torch.autocast("cuda", torch.bfloat16, enabled=self._bf16, cache_enabled=False)
        with torch.cuda.stream(self._stream), autocast:
            yield

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """torch does not reuse a pinned block until the copy from it is over."""
        if len(arrays) == 1 and arrays[0].ctypes.data in self._pinned and arrays[0].dtype.char not in WIDER:
            return [torch.from_numpy(arrays[0]).to(self.place, non_blocking=True)]
        return packed(arrays, lambda block: block.to(self.place, non_blocking=True), pin=True)

    def download_later(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        copies = [self.download_later(tensor) for tensor in tensors]
        self._stream.synchronize()
        return copies

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self._graphs.call(function, *args) if self._graphs else function(*args)

    def _capture(self, work: Callable[[], Any]) -> tuple[Callable[[], object], Any]:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # a collection in mid-capture could destroy some other graph
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                outputs = work()
        finally:
            if collecting:
                gc.enable()
        return graph.replay, outputs

    def has_room(self, nbytes: int) -> bool:
        return nbytes < 0.7 * torch.cuda.mem_get_info(self.place)[0]

    def close(self) -> None:
        self._stream.synchronize()
        if self._graphs:
            self._graphs.clear()
        self._graphs = None  # it refers back to this object
        if self._ring is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.start)
        torch.cuda.set_rng_state(self._hosts[1], self.place)
        torch.cuda.set_device(self._hosts[0])


_streams: dict[torch.device, Any] = {}  # cuBLAS keeps a workspace for every stream that it meets, so runs share one
