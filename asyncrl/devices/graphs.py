"""Recording a function's tensor work once and replaying it. Nothing here is particular to CUDA."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from asyncrl.devices.peers import Peers

WARM_UP_CALLS = 3  # lazy set-up, such as cuDNN's choice of algorithms, must be over before a capture
MOST_SHAPES = 64  # a function whose arguments keep changing is no use to capture

aten = torch.ops.aten
COPIES = (aten._to_copy.default, aten.copy_.default)
# These read a value from the device inside their kernel, and no tag says so.
HIDDEN_WAITS = (aten.normal.Tensor_Tensor, aten.normal.float_Tensor, aten._linalg_check_errors.default)
FILLS = (aten.masked_fill.Tensor, aten.masked_fill_.Tensor, aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor)
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)

# It takes a function of no arguments, and returns a replay of its work and the outputs that each replay fills.
Capture: TypeAlias = Callable[[Callable[[], object]], tuple[Callable[[], object], object]]


class Inspector(TorchDispatchMode):
    """Notes the first operation that a graph cannot hold, so that the warning can name it."""

    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self.place = place
        self.obstacle = ""
        self.collective = False
        self.computes = False  # Without any work on the device, there is nothing to replay.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        elsewhere = [x for x in tensors if x.device.type != self.place.type]
        waits = torch.Tag.dynamic_output_shape in op.tags or op in HIDDEN_WAITS
        if op in INDEXING:  # A mask becomes as many indices as it has true entries. Integer indices are fine.
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif op in FILLS or torch.Tag.data_dependent_output in op.tags:
            waits = waits or not elsewhere
        self.computes |= not op.is_view and any(x.device.type == self.place.type and x.numel() for x in tensors)
        if op.namespace == "c10d":
            self.collective = True
        elif waits:
            self.obstacle = self.obstacle or f"{op} waits for the device"
        elif (op in COPIES and elsewhere) or op is aten.lift_fresh.default or any(x.ndim for x in elsewhere):
            self.obstacle = self.obstacle or f"{op} works on the host"
        return result


@dataclass
class Graph:
    calls: int = 0
    possible: bool = True
    meetings: int = 0
    replay: Callable[[], object] | None = None
    inputs: list[Any] = field(default_factory=list)
    outputs: object = None
    sources: list[tuple[Tensor, int] | None] = field(default_factory=list)  # what `inputs` were last copied from


class Graphs:
    """Keeps one graph for each function and each set of shapes. They live here alone, so `clear` frees them all."""

    def __init__(self, place: torch.device, capture: Capture, peers: Peers) -> None:
        self.peers = peers
        self.place = place
        self.capture = capture
        self.has_failed = False
        self.graphs: dict[Callable[..., Any], dict[Hashable, Graph]] = {}

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        leaves, structure = tree_flatten(args)
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        known = self.graphs.setdefault(function, {})
        if key not in known and len(known) == MOST_SHAPES:
            return function(*args)
        graph = known.get(key) or known.setdefault(key, Graph())
        graph.calls += 1
        if graph.calls == WARM_UP_CALLS:
            meetings = self.peers.meetings
            with Inspector(self.place) as seen:
                result = function(*args)
            graph.meetings = self.peers.meetings - meetings
            graph.possible = seen.computes and not seen.obstacle and (self.peers.can_capture or not seen.collective)
            if seen.obstacle:
                warnings.warn(f"could not capture {function.__qualname__} as a graph: {seen.obstacle}", stacklevel=2)
            return _detached(result)
        if graph.calls == WARM_UP_CALLS + 1 and graph.possible and not self.has_failed:
            graph.inputs = tree_map_only(Tensor, Tensor.clone, leaves)
            graph.sources = [None] * len(leaves)
            try:
                graph.replay, graph.outputs = self.capture(
                    lambda: _detached(function(*tree_unflatten(graph.inputs, structure)))
                )
            except RuntimeError as error:  # A capture runs no kernel, so nothing has to be undone.
                self.has_failed = True
                cause = str(error).partition("\n")[0]
                text = f"could not capture {function.__qualname__} as a graph, so no more are captured: {cause}"
                warnings.warn(text, stacklevel=2)
        if graph.replay is None:
            return _detached(function(*args))
        for index, (x, source) in enumerate(zip(leaves, graph.sources, strict=True)):
            if isinstance(x, Tensor) and not (source and source[0] is x and source[1] == x._version):
                graph.inputs[index].copy_(x)  # a rollout is copied once, and not for each minibatch
                graph.sources[index] = x, x._version
        for _ in range(graph.meetings):
            self.peers.meet()
        graph.replay()
        return tree_map_only(Tensor, Tensor.clone, graph.outputs)

    def clear(self) -> None:
        self.graphs.clear()


def _detached(result: Any) -> Any:
    """Let go of autograd's nodes, which would tie a later capture to this call."""
    return tree_map_only(Tensor, Tensor.detach, result)
