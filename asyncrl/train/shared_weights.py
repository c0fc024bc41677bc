"""Hogwild mode's shared weights, which every worker writes to with no lock."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.devices.device import relocate
from asyncrl.learning.target import Target
from asyncrl.train.state import tensors_of


class SharedWeights:
    """Holds the one copy of all that the workers learn. `agent` gives the first values.

    Each process keeps a private copy of the weights that an optimizer updates. All else is shared in place: the
    optimizers' moments, the targets, the normalisers and any other buffer.
    """

    def __init__(self, agent: Algorithm, steps: int) -> None:
        tensors = dict(self._shared(agent))
        tensors |= {f"{index}/weights": each.weights for index, each in enumerate(agent.context.optimizers)}
        self.arrays = SharedArrays({name: np.zeros(x.nbytes // 8 + 1, np.int64) for name, x in tensors.items()})
        self.counters = SharedArrays({"steps": steps, "updates": 0})
        for name, tensor in tensors.items():
            self._view(name, tensor).copy_(tensor.detach())

    def _view(self, name: str, tensor: Tensor) -> Tensor:
        return relocate(tensor, torch.from_numpy(self.arrays[name]).view(tensor.dtype))

    def attach(self, agent: Algorithm, own_code: bool) -> None:
        for name, tensor in self._shared(agent):
            tensor.data = self._view(name, tensor)
        for index, optimizer in enumerate(agent.context.optimizers):
            optimizer.share(self._view(f"{index}/weights", optimizer.weights), expect_writes=own_code)

    def push(self, agent: Algorithm) -> None:
        """Copy in each buffer that the user's code has replaced, instead of changing it in place."""
        for name, buffer in agent.named_buffers():
            if name in self.arrays and buffer.data_ptr() != self.arrays[name].ctypes.data:
                self._view(name, buffer).copy_(buffer.detach())

    @staticmethod
    def _shared(agent: Algorithm) -> Iterator[tuple[str, Tensor]]:
        optimizers = agent.context.optimizers
        private = {id(param) for each in optimizers for param in each.parameters()}
        followers = {id(x) for each in agent.modules() if isinstance(each, Target) for x in each.parameters()}
        private |= {id(x) for x in agent.parameters() if not x.requires_grad} - followers  # These never change.
        for name, tensor in tensors_of(agent, keep_vars=True).items():
            if id(tensor) not in private:
                private.add(id(tensor))
                yield name, tensor
        for index, optimizer in enumerate(optimizers):
            yield from ((f"{index}/{name}", tensor) for name, tensor in optimizer.state.items())

    def close(self) -> None:
        self.arrays.close()
        self.counters.close()
