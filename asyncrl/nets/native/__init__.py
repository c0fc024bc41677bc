"""An accelerator for CPUs. It is handed ordinary modules, runs those that it recognises, and leaves the rest to torch.

For networks this small, torch spends more time on each call than on the arithmetic.
"""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.nets.distributions import ILLEGAL, Categorical, EpsilonGreedy
from asyncrl.nets.encoders import Obs
from asyncrl.nets.layers import CNN, MLP, Ensemble
from asyncrl.nets.native import _cnet
from asyncrl.nets.native.stack import NativeStack, Run, joined, native_ensemble
from asyncrl.nets.normalizers import Normalizer, ObsNormalizer, RewardNormalizer
from asyncrl.nets.policy import Policy, State


def accelerate(root: nn.Module) -> None:
    """Replaces methods of the modules in `root`. From then on their tensors must change only in place."""
    for module in root.modules():
        methods = vars(module)
        if type(module) is MLP or type(module) is CNN:
            methods["forward"] = NativeStack(module)
        elif type(module) is Ensemble and not module.layer_norm:
            methods["forward"] = native_ensemble(module)
        elif type(module) is ObsNormalizer or type(module) is RewardNormalizer:
            methods.update(_normalizer_methods(module))
        elif type(module) is Categorical and module.shape[0] == 1:
            methods["sample"] = _sample
        elif type(module) is EpsilonGreedy:
            methods["choose"] = _choose
    for module in root.modules():
        if type(module) is Policy and (predict := _whole_pass(module)):
            vars(module)["predict"] = predict


def _whole_pass(policy: Policy) -> Callable[..., tuple[Tensor, State]] | None:
    """`predict` with no torch call on the way, if the kernel runs every layer of the policy."""
    encoder = policy.encoder
    first, *others = encoder.inputs
    stacks = [*encoder.cnns.values(), policy.actor]
    steps = [step for stack in stacks for step in getattr(stack.forward, "steps", [None])]
    runs = [step for step in steps if isinstance(step, Run)]
    plain = not others and encoder.model is None and policy.lstm is None and policy.head != "dueling"
    if not (
        plain
        and isinstance(first, ObsNormalizer)
        and "forward" in vars(first)
        and len(runs) == len(steps) == len(stacks)
    ):
        return None
    whole = copy.copy(runs[0])
    whole.layers = [layer for run in runs for layer in run.layers]
    whole.arrays = [array for run in runs for array in run.arrays]
    constants = first.shift.numpy(), first.scale.numpy(), first.limit

    def predict(obs: Obs, state: State = None) -> tuple[Tensor, State]:
        if torch.is_grad_enabled() or len(obs) > 1:
            return Policy.predict(policy, obs, state)
        return joined([values[-1] for values in whole.forward(_cnet.standardise(obs[0].numpy(), *constants))]), None

    return predict


def _normalizer_methods(module: ObsNormalizer | RewardNormalizer) -> dict[str, object]:
    running = module.count.numpy(), module.mean.numpy(), module.var.numpy()

    def moments(x: Tensor, present: Tensor | None) -> Tensor:
        if present is not None or x.dtype not in (torch.uint8, torch.float32, torch.float64):
            return Normalizer.moments(module, x, present)
        return torch.from_numpy(_cnet.moments(np.ascontiguousarray(x.numpy()).reshape(-1, module.size)))

    def merge(moments: Tensor) -> None:
        _cnet.merge(moments.numpy(), *running)
        module.refresh()

    if isinstance(module, RewardNormalizer) or module.shift.dtype != torch.float32:
        return {"moments": moments, "merge": merge}
    constants = module.shift.numpy(), module.scale.numpy(), module.limit

    def forward(x: Tensor) -> Tensor:
        return torch.from_numpy(_cnet.standardise(x.numpy(), *constants))

    return {"moments": moments, "merge": merge, "forward": forward}


def _sample(logits: Tensor) -> tuple[Tensor, Tensor]:
    if logits.requires_grad or not logits.is_contiguous():
        return Categorical([logits.shape[1]]).sample(logits)
    values = logits.numpy()
    actions, log_probs = _cnet.sample_categorical(values, torch.rand(values.shape).numpy())
    return torch.from_numpy(actions), torch.from_numpy(log_probs)


def _choose(q: Tensor, epsilon: Tensor | float) -> Tensor:
    values = q.contiguous().numpy(force=q.requires_grad)
    draws = torch.rand(values.shape[0], values.shape[1] + 1).numpy()
    return torch.from_numpy(_cnet.epsilon_greedy(values, draws, float(epsilon), ILLEGAL / 2))
