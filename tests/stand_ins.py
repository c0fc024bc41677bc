"""Devices with their own memory, which run on a CPU."""

import collections

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from asyncrl.devices.cuda import packed
from asyncrl.devices.device import Device
from asyncrl.devices.graphs import Graphs
from asyncrl.devices.peers import Peers

pytestmark = pytest.mark.filterwarnings("error:could not")  # pinning and capture must really work


class Recording(TorchDispatchMode):
    """Captures as CUDA does: the operations are noted and undone, and a replay runs them again with no Python."""

    def __init__(self, work):
        super().__init__()
        self.ops, self.undo, generator = [], [], torch.get_rng_state()
        with self:
            self.outputs = work()
        for tensor, before in reversed(self.undo):
            tensor.data.copy_(before)
        torch.set_rng_state(generator)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for parameter, value in zip(op._schema.arguments, args, strict=False):
            if parameter.alias_info and parameter.alias_info.is_write:
                self.undo += [(tensor.detach(), tensor.clone()) for tensor in tree_leaves(value)]
        result = op(*args, **(kwargs or {}))
        if not op.is_view and torch.Tag.inplace_view not in op.tags:  # only these would be kernels
            self.ops.append((op, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, kept in self.ops:
            for old, new in zip(tree_leaves(kept), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class StandIn(Device):
    """Replays graphs, counts transfers and waits, and fills a late download only at the next wait."""

    is_host = False

    def __init__(self, room=True):
        self.room, self.late, self.counts, self.captured = room, [], collections.Counter(), 0
        self.graphs = Graphs(self.place, self.capture, Peers())

    def capture(self, work):
        self.captured += 1
        recording = Recording(work)
        return recording.replay, recording.outputs

    def upload(self, arrays):
        self.counts["uploads"] += 1
        return packed(arrays, lambda block: block.to(self.place, copy=True), pin=False)

    def download_later(self, tensor):
        self.late.append((torch.full_like(tensor, 77), tensor.clone()))
        return self.late[-1][0]

    def finish_downloads(self):
        if self.late:
            self.download([])

    def download(self, tensors):
        self.counts["waits"] += 1
        while self.late:
            Tensor.copy_(*self.late.pop())
        return [tensor.clone() for tensor in tensors]

    def call(self, function, *args):
        return self.graphs.call(function, *args) if self.graphs else function(*args)

    def has_room(self, nbytes):
        return self.room

    def close(self):
        self.graphs = None


class Meta(StandIn):
    """Its tensors hold no values, so a host read, a shape that depends on data, or a mix of devices raises."""

    place = torch.device("meta")

    def capture(self, work):
        self.captured += 1
        return lambda: None, work()

    def download_later(self, tensor):
        return torch.zeros_like(tensor, device="cpu")

    def download(self, tensors):
        return [self.download_later(tensor) for tensor in tensors]
