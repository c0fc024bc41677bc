"""Recording a function's tensor work once and replaying it. Nothing here is particular to CUDA."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

WARM_UP_CALLS = 3  # lazy set-up, such as cuDNN's choice of algorithms, must be over before a capture
MOST_SHAPES = 64  # a function whose arguments keep changing is no use to capture

# It takes a function of no arguments, and returns a replay of its work and the outputs that each replay fills.
Capture: TypeAlias = Callable[[Callable[[], object]], tuple[Callable[[], object], object]]


class Inspector(TorchDispatchMode):
    """Notes the first operation that a graph cannot hold. A failed capture would spoil torch's random generator."""

    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self.place = place
        self.obstacle = ""
        self.collective = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        sized_by_data = torch.Tag.dynamic_output_shape in op.tags
        if op is torch.ops.aten.index.Tensor:  # tagged so for its masks; integer indices are fine
            sized_by_data = any(x.dtype == torch.bool for x in tensors[1:-1])
        elsewhere = [x for x in tensors if x.device.type != self.place.type]
        copies = op in (
            torch.ops.aten._to_copy.default,
            torch.ops.aten.copy_.default,
            torch.ops.aten.lift_fresh.default,
        )
        if op.namespace == "c10d":
            self.collective = True
        elif sized_by_data or (torch.Tag.data_dependent_output in op.tags and not elsewhere):
            self.obstacle = self.obstacle or f"{op} waits for the device"
        elif (copies and elsewhere) or op is torch.ops.aten.lift_fresh.default or any(x.ndim for x in elsewhere):
            self.obstacle = self.obstacle or f"{op} works on the host"
        return result


@dataclass
class Graph:
    calls: int = 0
    possible: bool = True
    replay: Callable[[], object] | None = None
    inputs: list[Any] = field(default_factory=list)
    outputs: object = None
    sources: list[tuple[Tensor, int] | None] = field(default_factory=list)  # what `inputs` were last copied from


class Graphs:
    """Keeps one graph for each function and each set of shapes. They live here alone, so `clear` frees them all."""

    def __init__(self, place: torch.device, capture: Capture) -> None:
        self.place = place
        self.capture = capture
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
            with Inspector(self.place) as seen:
                result = function(*args)
            graph.possible = not (seen.obstacle or seen.collective)
            if seen.obstacle:
                warnings.warn(f"could not capture {function.__qualname__} as a graph: {seen.obstacle}", stacklevel=2)
            return _detached(result)
        if graph.calls < WARM_UP_CALLS or not graph.possible:
            return _detached(function(*args))
        if graph.replay is None:
            graph.inputs = tree_map_only(Tensor, Tensor.clone, leaves)
            graph.sources = [None] * len(leaves)
            graph.replay, graph.outputs = self.capture(
                lambda: _detached(function(*tree_unflatten(graph.inputs, structure)))
            )
        for index, (x, source) in enumerate(zip(leaves, graph.sources, strict=True)):
            if isinstance(x, Tensor) and not (source and source[0] is x and source[1] == x._version):
                graph.inputs[index].copy_(x)  # a rollout is copied once, and not for each minibatch
                graph.sources[index] = x, x._version
        graph.replay()
        return tree_map_only(Tensor, Tensor.clone, graph.outputs)

    def clear(self) -> None:
        self.graphs.clear()


def _detached(result: Any) -> Any:
    """Lets go of autograd's nodes, which would tie a later capture to this call."""
    return tree_map_only(Tensor, Tensor.detach, result)
