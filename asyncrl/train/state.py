"""Everything that an algorithm has learnt: as a checkpoint holds it, and in Hogwild's shared memory."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.algos.placement import relocate
from asyncrl.algos.target import Target
from asyncrl.core.arrays import SharedArrays
from asyncrl.runs.checkpoint import AgentState
from asyncrl.train.backends.cpu import Device


def _tensors(algorithm: Algorithm) -> AgentState:
    """The live ones."""
    rest = {name: x for name, x in algorithm.state_dict().items() if not name.startswith("policy.")}
    optimizers = enumerate(algorithm.context.optimizers)
    moments = {f"{index}/{name}": x for index, each in optimizers for name, x in each.state.items()}
    return {"policy": algorithm.policy.state_dict(), "optimizer": moments, "tallies": rest}


def snapshot(algorithm: Algorithm, device: Device) -> AgentState:
    state = _tensors(algorithm)
    with device.working():
        copies = iter(device.download([x for part in state.values() for x in part.values()]))
    return {key: {name: next(copies).clone() for name in part} for key, part in state.items()}


def restore(algorithm: Algorithm, saved: AgentState, *, weights_only: bool = False, keep: str = "") -> None:
    """With `weights_only`, takes the policy and whatever else fits, and leaves the optimizers as they are.

    Tensors whose names hold `keep` are left too.
    """
    for key, part in _tensors(algorithm).items():
        if weights_only and key == "optimizer":
            continue
        if key == "policy" and (strays := saved[key].keys() - part.keys()):
            raise ValueError(f"the checkpoint's policy has {min(strays)}, and this one does not: has its code changed?")
        for name, tensor in part.items():
            found = saved[key].get(name)
            if found is not None and found.shape == tensor.shape:
                if not (keep and keep in name):
                    tensor.copy_(found)
            elif key == "policy" or not weights_only:
                had = "lacks it" if found is None else f"has {tuple(found.shape)}"
                raise ValueError(f"{name} is {tuple(tensor.shape)}, and the checkpoint {had}: has its code changed?")
    for module in algorithm.modules() if weights_only else ():
        if isinstance(module, Target):
            module.update()


def not_finite(state: AgentState) -> set[str]:
    return {name for part in state.values() for name, x in part.items() if not x.isfinite().all()}


class SharedState:
    """One copy of all that Hogwild's workers learn, which they all write with no lock.

    Each process keeps a private copy of the weights that an optimizer updates. All else is shared in place: the
    optimizers' moments, the targets, the normalisers and any other buffer.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        """`algorithm` has started, and gives the first values."""
        tensors = dict(self._shared(algorithm))
        self.arrays = SharedArrays({name: np.zeros(x.nbytes // 8 + 1, np.int64) for name, x in tensors.items()})
        for name, tensor in tensors.items():
            self._view(name, tensor).copy_(tensor.detach())

    def _view(self, name: str, tensor: Tensor) -> Tensor:
        return relocate(tensor, torch.from_numpy(self.arrays[name]).view(tensor.dtype))

    def attach(self, algorithm: Algorithm) -> None:
        for optimizer in algorithm.context.optimizers:
            optimizer.master = torch.empty_like(optimizer.weights)
        for name, tensor in self._shared(algorithm):
            tensor.data = self._view(name, tensor)
        self.pull(algorithm)

    def pull(self, algorithm: Algorithm) -> None:
        for optimizer in algorithm.context.optimizers:
            optimizer.pull()

    def push(self, algorithm: Algorithm) -> None:
        """For a buffer that the user's model replaces, instead of changing it in place."""
        for name, buffer in algorithm.named_buffers():
            if name in self.arrays and buffer.data_ptr() != self.arrays[name].ctypes.data:
                self._view(name, buffer).copy_(buffer.detach())

    @staticmethod
    def _shared(algorithm: Algorithm) -> Iterator[tuple[str, Tensor]]:
        optimizers = algorithm.context.optimizers
        private = {id(param) for each in optimizers for param in each.parameters()}
        followers = {id(x) for each in algorithm.modules() if isinstance(each, Target) for x in each.parameters()}
        private |= {id(x) for x in algorithm.parameters() if not x.requires_grad} - followers  # they never change
        for name, tensor in algorithm.state_dict(keep_vars=True).items():
            if id(tensor) not in private:
                private.add(id(tensor))
                yield name, tensor
        for index, optimizer in enumerate(optimizers):
            yield from ((f"{index}/{name}", tensor) for name, tensor in optimizer.state.items())
            yield f"{index}/weights", optimizer.master
