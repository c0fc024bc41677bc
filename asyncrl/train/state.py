"""Moving what an agent has learnt to and from a checkpoint.

The state is all tensors. What torch keeps as Python objects, such as a `torch.optim` optimizer's state or a module's
extra state, is packed into a tensor of bytes.
"""

import hashlib
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.algos.algorithm import Algorithm
from asyncrl.learning.target import Target
from asyncrl.nets.policy import Policy
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.migrations import with_present_axes

EXTRA = "_extra_state"  # This ends the key under which a state dict has what `get_extra_state` returned.
PACKED = "packed/"
OUTLINE = "policy outline"
# Pickling a tensor takes ten times as long as pickling its bytes.
StateBytes: TypeAlias = dict[str, dict[str, tuple[np.ndarray, torch.dtype, torch.Size]]]


class Stateful(NamedTuple):
    get: Callable[[], object]
    set: Callable[[Any], object]
    is_optimizer: bool = False


def stateful_objects(root: nn.Module, prefix: str = "") -> dict[str, Stateful]:
    """Find extra state, and torch's optimizers and schedulers in attributes, and in lists and dicts there."""
    found = {}
    for path, module in root.named_modules(prefix=prefix):
        attributes: dict[str, object] = {}
        for name, value in vars(module).items():
            items = value.items() if type(value) is dict else enumerate(value) if type(value) in (list, tuple) else ()
            attributes |= {name: value, **{f"{name}.{key}": item for key, item in items}}
        for name, value in attributes.items():
            if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
                is_optimizer = isinstance(value, torch.optim.Optimizer)
                found[f"{path}.{name}".lstrip(".")] = Stateful(value.state_dict, value.load_state_dict, is_optimizer)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            found[f"{path}.{EXTRA}".lstrip(".")] = Stateful(module.get_extra_state, module.set_extra_state)
    return found


def tensors_of(module: nn.Module, keep_vars: bool = False) -> dict[str, Tensor]:
    return {name: x for name, x in module.state_dict(keep_vars=keep_vars).items() if not name.endswith(EXTRA)}


def _pack(name: str, value: object) -> Tensor:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        packed = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        _unpack(packed)
    except Exception as error:
        raise ValueError(
            f"{name} cannot be saved: a checkpoint holds only tensors and Python's plain values"
        ) from error
    return packed


def _unpack(packed: Tensor) -> object:
    return torch.load(io.BytesIO(packed.numpy().tobytes()), map_location="cpu", weights_only=True)


def to_bytes(state: AgentState) -> StateBytes:
    return {
        key: {name: (x.contiguous().view(-1).view(torch.uint8).numpy(), x.dtype, x.shape) for name, x in part.items()}
        for key, part in state.items()
    }


def from_bytes(state: StateBytes) -> AgentState:
    return {
        key: {name: torch.from_numpy(data).view(dtype).view(shape) for name, (data, dtype, shape) in part.items()}
        for key, part in state.items()
    }


def _live_tensors(agent: Algorithm) -> AgentState:
    others = {name: x for name, x in tensors_of(agent).items() if not name.startswith("policy.")}
    optimizers = enumerate(agent.context.optimizers)
    moments = {f"{index}/{name}": x for index, each in optimizers for name, x in each.state.items()}
    return {"policy": tensors_of(agent.policy), "optimizer": moments, "tallies": others}


def packed_objects(root: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    return {PACKED + name: _pack(name, each.get()) for name, each in stateful_objects(root, prefix).items()}


def outline_of(policy: Policy) -> Tensor:
    """Return a digest of what a policy is made of, which tells whether the built-in parts alone can rebuild it."""
    parts = []
    for name, module in policy.named_modules():
        kind = type(module)
        is_ours = kind.__module__.startswith("asyncrl.")
        patched = [key for key in vars(module) if callable(getattr(kind, key, None))]
        hooks = len(module._forward_hooks) + len(module._forward_pre_hooks)
        parts.append((name, is_ours, kind.__qualname__, "" if is_ours else module.extra_repr(), patched, hooks))
    return torch.tensor(list(hashlib.sha256(repr(parts).encode()).digest()), dtype=torch.uint8)


def state_of(agent: Algorithm) -> AgentState:
    live, device = _live_tensors(agent), agent.context.device
    with device.working():
        copies = iter(device.download([x for part in live.values() for x in part.values()]))
        packed = packed_objects(agent)
    state = {key: {name: next(copies).clone() for name in part} for key, part in live.items()}
    return state | {"tallies": state["tallies"] | packed | {OUTLINE: outline_of(agent.policy)}}


def policy_state(policy: Policy) -> AgentState:
    weights = {name: x.to("cpu", copy=True) for name, x in tensors_of(policy).items()}
    packed = packed_objects(policy, "policy")
    return {"policy": weights, "optimizer": {}, "tallies": packed | {OUTLINE: outline_of(policy)}}


def _restore_objects(objects: dict[str, Stateful], saved: AgentState) -> None:
    for name, each in objects.items():
        if (packed := saved["tallies"].get(PACKED + name)) is not None:
            each.set(_unpack(packed))
        else:
            warnings.warn(f"the checkpoint has no state for {name}, which therefore starts afresh", stacklevel=2)


def restore_policy(policy: Policy, saved: AgentState) -> None:
    ours, theirs = tensors_of(policy), saved["policy"]
    if strays := theirs.keys() - ours.keys():
        raise ValueError(f"the checkpoint's policy has {min(strays)}, unlike this one: has its code changed?")
    _copy_all(ours, theirs)
    _restore_objects(stateful_objects(policy, "policy"), saved)


def _copy_all(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> None:
    for name, tensor in ours.items():
        if (found := theirs.get(name)) is None or found.shape != tensor.shape:
            had = "lacks it" if found is None else f"has {tuple(found.shape)}"
            raise ValueError(f"{name} is {tuple(tensor.shape)}, and the checkpoint {had}: has its code changed?")
        tensor.copy_(found)


def restore(agent: Algorithm, saved: AgentState) -> None:
    """Restore everything, for a run that carries on."""
    live, objects = _live_tensors(agent), stateful_objects(agent)
    with agent.context.device.working():
        restore_policy(agent.policy, saved)
        _copy_all(live["optimizer"], with_present_axes(saved["optimizer"], live["optimizer"]))
        _copy_all(live["tallies"], saved["tallies"])
        _restore_objects({name: each for name, each in objects.items() if not name.startswith("policy.")}, saved)
    for name in saved["tallies"].keys() - {PACKED + name for name in objects}:
        if name.startswith(PACKED):
            text = f"{name.removeprefix(PACKED)} cannot be resumed, since the algorithm's constructor does not make it"
            raise ValueError(f"{text}. Make it there, or start a new run from this one with --init.")


def restore_weights(agent: Algorithm, saved: AgentState) -> None:
    """Take the policy and whichever of the other networks fit, for a new run.

    The algorithm's own buffers and single numbers, such as a temperature, are no networks, and start as they are set.
    """
    own_buffers = dict(agent.named_buffers(recurse=False))
    numbers = {name for name, param in agent.named_parameters() if param.ndim == 0}
    with agent.context.device.working():
        restore_policy(agent.policy, saved)
        agent.context.networks.start_from(agent.policy)
        for name, tensor in _live_tensors(agent)["tallies"].items():
            found = saved["tallies"].get(name)
            if found is not None and found.shape == tensor.shape and name not in own_buffers and name not in numbers:
                tensor.copy_(found)
        for module in agent.modules():
            if isinstance(module, Target):
                module.update()
