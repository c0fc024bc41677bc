"""Where the trainer computes: the CPU, or a CUDA device."""

import warnings

import torch

from asyncrl.core.workers import Workers
from asyncrl.train.backends.cpu import Device
from asyncrl.train.backends.cuda import CudaDevice

LEAST_GPU_WEIGHTS = 100_000  # below this, a launch and a wait for each inference cost more than the CPU's arithmetic


def gpu_in_sight() -> bool:
    """Asked in a child, since the question would keep this process's later children from using CUDA."""
    if not torch.backends.cuda.is_built() or torch.cuda.is_initialized():
        return torch.backends.cuda.is_built()
    return Workers(lambda rank: torch.cuda.is_available(), start="fork").join()[0]


def choose_device(name: str, weights: int, index: int) -> tuple[torch.device, str]:
    """The device, and why. May start CUDA, so it comes after the workers' template has forked.

    `index` is the GPU if `name` gives none.
    """
    cpu = torch.device("cpu")
    if name != "auto":
        return cpu if name == "cpu" else cuda_place(name, index), "as asked"
    if weights < LEAST_GPU_WEIGHTS:
        return cpu, f"a network of {weights:,} weights is quicker there"
    if not torch.cuda.is_available():
        return cpu, "torch sees no GPU"
    return cuda_place(name, index), f"the network has {weights:,} weights"


def open_device(place: torch.device, *, bf16: bool, graphs: bool, seed: int) -> Device:
    if place.type == "cuda":
        return CudaDevice(place, bf16, graphs, seed)
    if bf16:
        warnings.warn("bf16 applies to CUDA only; training in float32", stacklevel=2)
    return Device()


def cuda_place(name: str, index: int = 0) -> torch.device:
    if not torch.cuda.is_available():
        why = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise ValueError(f"device {name} was asked for, and torch {torch.__version__} {why}. Use --device cpu.")
    count = torch.cuda.device_count()
    index = int(name.partition(":")[2] or index % count)
    if index >= count:
        raise ValueError(f"device {name} was asked for, and the GPUs here are cuda:0 to cuda:{count - 1}")
    return torch.device("cuda", index)
