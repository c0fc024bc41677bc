"""All of the CUDA-only code: choosing a GPU, pinned memory, a stream, and graph capture."""

import gc
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.processes.workers import Workers
from asyncrl.devices.device import WIDER, Device
from asyncrl.devices.graphs import Graphs
from asyncrl.devices.peers import Peers

T = TypeVar("T")
PORTABLE = 1  # cudaHostRegisterPortable
ALIGNMENT = 64
# cuBLAS keeps a workspace for each stream, and frees it along with any graph of that stream. So runs that follow each
# other take the same stream, and runs that overlap do not.
IDLE_STREAMS: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def gpu_in_sight() -> bool:
    """A child process is asked, since the question would keep this process's later children from using CUDA."""
    if not torch.backends.cuda.is_built() or torch.cuda.is_initialized():
        return torch.backends.cuda.is_built()
    return Workers(lambda rank: torch.cuda.is_available(), start="fork").join()[0]


def cuda_place(name: str, index: int = 0) -> torch.device:
    """`index` is the GPU to take if `name` gives none. This starts CUDA, so it comes after the workers have forked."""
    if not torch.cuda.is_available():
        why = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise ValueError(f"device {name} was asked for, and torch {torch.__version__} {why}. Use --device cpu.")
    count = torch.cuda.device_count()
    index = int(name.partition(":")[2] or index % count)
    if index >= count:
        raise ValueError(f"device {name} was asked for, and the GPUs here are cuda:0 to cuda:{count - 1}")
    return torch.device("cuda", index)


def open_device(
    place: torch.device, *, ring: Sequence[np.ndarray], bf16: bool, graphs: bool, seed: int, peers: Peers
) -> Device | None:
    """Return None for the CPU, which needs no opening. Observations will be uploaded from the arrays of `ring`."""
    if place.type == "cuda":
        return CudaDevice(place, ring, bf16, graphs, seed, peers)
    return None


def packed(arrays: Sequence[np.ndarray], send: Callable[[Tensor], Tensor], *, pin: bool) -> list[Tensor]:
    """Lay arrays end to end in one block, and return them as views of what `send` makes of it."""
    sources = [torch.from_numpy(np.ascontiguousarray(x, WIDER.get(x.dtype.char))) for x in arrays]
    starts = np.cumsum([0, *(math.ceil(x.nbytes / ALIGNMENT) * ALIGNMENT for x in sources)]).tolist()

    def views(block: Tensor) -> list[Tensor]:
        return [block[at : at + x.nbytes].view(x.dtype).view(x.shape) for at, x in zip(starts, sources, strict=False)]

    block = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=pin)
    for view, source in zip(views(block), sources, strict=True):
        view.copy_(source)
    return views(send(block))


class CudaDevice(Device):
    """One stream does both acting and learning, in the CPU's order, while the envs step."""

    is_host = False

    def __init__(
        self, place: torch.device, ring: Sequence[np.ndarray], bf16: bool, graphs: bool, seed: int, peers: Peers
    ) -> None:
        self.place = place
        self._bf16 = bf16
        self._downloading = False
        self._graphs = Graphs(place, self._capture, peers) if graphs else None
        self._failed_graphs: list[torch.cuda.CUDAGraph] = []  # They must last as long as the others of this stream.
        self._ring: np.ndarray | None = None  # This keeps the mapping alive until it is unregistered.
        self._pinned = range(0)
        # Unlike `set_device`, leaving this makes no CUDA context on the GPU that was current before.
        self._selected = ExitStack()
        self._selected.enter_context(torch.cuda.device(place))
        self._host_generator = torch.cuda.get_rng_state(place)
        torch.cuda.manual_seed(seed)
        self._stream = IDLE_STREAMS[place].pop() if IDLE_STREAMS[place] else torch.cuda.Stream(place)
        self._pin(ring)

    def _pin(self, ring: Sequence[np.ndarray]) -> None:
        """The ring's arrays lie in order in one mapping. Registration is by page, so they are one range."""
        start, end = ring[0].ctypes.data, ring[-1].ctypes.data + ring[-1].nbytes
        if code := int(torch.cuda.cudart().cudaHostRegister(start, end - start, PORTABLE)):
            with suppress(RuntimeError):  # the error stays pending until a launch reports it
                torch.zeros(1, device=self.place).add_(1)
            warnings.warn(f"could not pin the sampler's memory (CUDA error {code}); uploads are slower", stacklevel=2)
        else:
            self._ring, self._pinned = ring[0], range(start, end)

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
        self._downloading = True
        return tensor.detach().to("cpu", non_blocking=True)

    def finish_downloads(self) -> None:
        if self._downloading:
            self.download([])

    def download(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        copies = [self.download_later(tensor) for tensor in tensors]
        self._stream.synchronize()
        self._downloading = False
        return copies

    def call(self, function: Callable[..., T], *args: object) -> T:
        return self._graphs.call(function, *args) if self._graphs else function(*args)

    def _capture(self, work: Callable[[], object]) -> tuple[Callable[[], object], object]:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # a collection in mid-capture could destroy some other graph
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                outputs = work()
        except RuntimeError:
            # The failure may have left torch's generator in capture mode, which a capture that succeeds ends.
            self._failed_graphs += graph, torch.cuda.CUDAGraph()
            with suppress(RuntimeError), torch.cuda.graph(self._failed_graphs[-1], stream=self._stream):
                torch.zeros(1, device=self.place)
            raise
        finally:
            if collecting:
                gc.enable()
        return graph.replay, outputs

    def has_room(self, nbytes: int) -> bool:
        return nbytes < 0.7 * torch.cuda.mem_get_info(self.place)[0]

    def drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.clear()
        self._failed_graphs.clear()
        self._graphs = None  # It refers back to this object.

    def close(self) -> None:
        self._stream.synchronize()
        self.drop_graphs()
        IDLE_STREAMS[self.place].append(self._stream)
        if self._ring is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.start)
        torch.cuda.set_rng_state(self._host_generator, self.place)
        self._selected.close()
