"""A make-believe GPU under the real `CudaDevice`, with true values and CUDA's refusals.

Its tensors are torch's `meta` ones, and each of their storages carries a CPU storage with the values. A dispatch mode
computes on those, and `torch.cuda`'s streams and graphs are replaced for as long as it lasts. It refuses:

- an operation that mixes the devices, and `numpy()` of a device tensor;
- a wait or a transfer in a capture, whose Python and host work is not replayed;
- work on the default stream while another has some under way, and a change of memory that is still being uploaded;
- the replay of a matrix product once another graph of its stream has been destroyed, along with cuBLAS's workspace.

A download holds garbage until the next wait. It draws from the host's generator, so a run can equal one on the CPU.
It says nothing of speed, memory or NCCL.
"""

import collections
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from asyncrl.devices import cuda

aten = torch.ops.aten
DEVICE = torch.device("meta")
PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_linalg_eigh", "_linalg_check_errors"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
IN_BFLOAT16 = {"linear", "matmul", "mm", "mv", "addmm", "bmm", "baddbmm", "einsum", "conv2d", "lstm_cell"}
IN_FLOAT32 = {"exp", "expm1", "log", "pow", "square", "rsqrt", "sum", "cumsum", "norm", "layer_norm", "softplus"}
IN_FLOAT32 |= {"softmax", "log_softmax", "huber_loss", "mse_loss"}


def mapped(function, tree):
    """Apply a function to the tensors among some arguments. Torch's own tree functions would double a test's time."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is dict:
        return {key: mapped(function, value) for key, value in tree.items()}
    return type(tree)([mapped(function, item) for item in tree]) if type(tree) in (list, tuple) else tree


def tensors_in(tree):
    found = []
    mapped(found.append, tree)
    return found


def laid_out_as(x, storage, device):
    return torch.empty(0, dtype=x.dtype, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())


def values_of(x):
    """Return a CPU tensor in the memory of a device tensor."""
    return laid_out_as(x, x.untyped_storage().values, "cpu") if x.is_meta else x


def on_device(x):
    """Return a device tensor in the memory of a CPU tensor."""
    storage = torch.UntypedStorage(x.untyped_storage().nbytes(), device=DEVICE)
    storage.values = x.untyped_storage()
    return laid_out_as(x, storage, DEVICE)


class Casting(TorchFunctionMode):
    """Casts the arguments of the functions that CUDA's autocast does."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def cast(x):
            return x.to(dtype) if x.is_meta and x.dtype in (torch.float32, torch.bfloat16) else x

        name = function.__name__.strip("_") if function.__name__.startswith("__") else function.__name__
        if self.gpu.casts and (name in IN_BFLOAT16 or name in IN_FLOAT32):
            dtype = torch.bfloat16 if name in IN_BFLOAT16 else torch.float32
            args, kwargs = mapped(cast, (args, kwargs))
        return function(*args, **(kwargs or {}))


class Graph:
    def __init__(self):
        self.kernels = []
        self.stream = None

    def __del__(self):
        if self.stream:
            self.stream.workspace = object()

    def replay(self):
        has_products = any(op.overloadpacket.__name__ in PRODUCTS for op, *_ in self.kernels)
        assert self.workspace is self.stream.workspace or not has_products, "this graph's workspace has been freed"
        self.gpu.launch()
        self.gpu.counts["replays"] += 1
        with _disable_current_modes(), torch.no_grad():
            for op, args, kwargs, outputs in self.kernels:
                for kept, found in zip(outputs, tensors_in(op(*args, **kwargs)), strict=True):
                    if kept.data_ptr() != found.data_ptr():
                        kept.copy_(found)


class FakeGPU(TorchDispatchMode):
    """Within `installed`, a run with `device="cuda"` is on this. `counts` has its transfers, waits and graphs."""

    def __init__(self, free_bytes=1 << 40):
        super().__init__()
        self.free_bytes = free_bytes
        self.counts = collections.Counter()
        self.casts = False
        self.stream = None  # None is the default stream.
        self.busy = None  # The stream that has had work since the last wait.
        self.graph = None  # The graph that is being captured.
        self.overwritten = []  # The tensors that it has written to, with their earlier values.
        self.downloads = []  # Each of these tensors gets its values at the next wait.
        self.uploads = []  # Each of these must keep its values until then.

    @contextmanager
    def installed(self):
        runtime = SimpleNamespace(cudaHostRegister=lambda *args: 0, cudaHostUnregister=lambda start: 0)
        of_torch = {
            "device": nullcontext,
            "get_rng_state": mock.Mock(),
            "set_rng_state": mock.Mock(),
            "manual_seed": mock.Mock(),
            "mem_get_info": lambda place: (self.free_bytes, self.free_bytes),
            "cudart": lambda: runtime,
            "Stream": lambda place: mock.Mock(synchronize=self.synchronize),
            "stream": self.on_stream,
            "CUDAGraph": Graph,
            "graph": self.capturing,
        }
        of_ours = {
            "gpu_in_sight": lambda: True,
            "cuda_place": lambda *args: DEVICE,
            "open_device": lambda place, **options: cuda.CudaDevice(place, **options) if place == DEVICE else None,
            "IDLE_STREAMS": collections.defaultdict(list),
        }

        def tensor(data, *, device=None, original=torch.tensor, **options):  # It would drop a meta tensor's data.
            return original(data, **options).to(device)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(torch.cuda, **of_torch))
            stack.enter_context(mock.patch.multiple(cuda, **of_ours))
            stack.enter_context(mock.patch.multiple(torch, tensor=tensor, autocast=self.autocast))
            stack.enter_context(mock.patch.object(torch.backends.cuda, "is_built", lambda: True))
            yield stack.enter_context(self)

    @contextmanager
    def autocast(self, kind, dtype=None, enabled=True, cache_enabled=None):
        with mock.patch.object(self, "casts", enabled), Casting(self) if enabled else nullcontext():
            yield

    def on_stream(self, stream):
        return mock.patch.object(self, "stream", stream)

    @contextmanager
    def capturing(self, graph, stream, capture_error_mode=None):
        self.synchronize(count=None)
        graph.gpu, graph.stream, graph.workspace = self, stream, stream.workspace
        try:
            with mock.patch.object(self, "graph", graph), self.on_stream(stream), torch.random.fork_rng([]):
                yield
        finally:  # A capture runs no kernel.
            while self.overwritten:
                Tensor.copy_(*self.overwritten.pop())
        self.counts["graphs"] += 1
        if not graph.kernels:
            warnings.warn("The CUDA Graph is empty.", stacklevel=1)

    def refuse_in_capture(self):
        if self.graph:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def synchronize(self, count="waits"):
        self.refuse_in_capture()
        self.counts[count] += 1
        while self.downloads:
            Tensor.copy_(*self.downloads.pop())
        while self.uploads:
            assert torch.equal(*self.uploads.pop()), "memory changed while it was being uploaded"
        self.busy = None

    def launch(self):
        assert self.stream or not self.busy, "work on the default stream does not wait for that on another"
        self.busy = self.stream

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        given = tensors_in((args, kwargs))
        # The built-in layers are first made on the true meta device, where their default initialisation draws nothing.
        is_no_work = op.is_view or torch.Tag.inplace_view in op.tags or op is aten.uniform_.default
        if is_no_work or not (kwargs.get("device") == DEVICE or any(x.is_meta for x in given)):
            return op(*args, **kwargs)

        if not op.__name__.startswith("empty"):
            self.launch()
        ends_on_device = (kwargs.get("device") or DEVICE) == DEVICE
        host_args, host_kwargs = mapped(self.as_kernel_sees, (args, kwargs))
        host_kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        if op is aten.copy_.default and args[0].is_meta != args[1].is_meta:
            self.transfer(args[1], op(*host_args), *args[2:])
            return args[0]
        if op is aten._to_copy.default and args[0].is_meta != ends_on_device:
            result = op(*host_args, **host_kwargs)
            self.transfer(args[0], result, kwargs.get("non_blocking"))
            return on_device(result) if ends_on_device else result
        self.check(op, args, given)
        result = self.compute(op, host_args, host_kwargs)
        # An operation in place returns the very tensor that it was given.
        inputs = dict(zip(map(id, tensors_in((host_args, host_kwargs))), given, strict=True))
        adopt = on_device if ends_on_device else Tensor.detach
        return mapped(lambda x: inputs[id(x)] if id(x) in inputs else adopt(x), result)

    def as_kernel_sees(self, x):
        """A capture keeps the value that a scalar on the host has at that time."""
        return x.clone() if self.graph and not x.is_meta else values_of(x)

    def transfer(self, source, copy, non_blocking=False):
        self.refuse_in_capture()
        self.counts["uploads"] += not source.is_meta
        if not non_blocking:
            self.synchronize()
        elif source.is_meta:
            self.downloads.append((copy, copy.clone()))
            copy.fill_(77)
        else:
            memory = source.view(-1).view(torch.uint8)
            self.uploads.append((memory, memory.clone()))

    def check(self, op, args, given):
        name = op.overloadpacket.__name__
        indices = tensors_in(args[1]) if name in INDEXING else []
        if not all(x.is_meta or not x.ndim or any(x is index for index in indices) for x in given):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found cuda:0 and cpu")
        if indices and not args[0].is_meta:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        if name in READS or any(x.dtype is torch.bool or not x.is_meta for x in indices):
            self.synchronize("decompositions" if name.startswith("_linalg") else "waits")

    def compute(self, op, args, kwargs):
        if not self.graph:
            return op(*args, **kwargs)
        for parameter, value in zip(op._schema.arguments, args, strict=False):
            if parameter.alias_info and parameter.alias_info.is_write:
                self.overwritten += [(x, x.clone()) for x in tensors_in(value)]
        result = op(*args, **kwargs)
        self.graph.kernels.append((op, args, kwargs, tensors_in(result)))
        return result
