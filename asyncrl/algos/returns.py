"""The one backward recursion: V-trace with λ. GAE and n-step returns are special cases."""

from typing import Any

import torch
from torch import Tensor


def fold_truncations(
    rewards: Tensor, discounts: Tensor, truncated: Tensor, final_values: Tensor
) -> tuple[Tensor, Tensor]:
    """Pays each truncated step its last observation's discounted value, after which it is an ending like any other."""
    ends = torch.zeros_like(rewards).masked_scatter(truncated, final_values)
    return rewards + discounts * ends, discounts * ~truncated


@torch.no_grad()
def vtrace(
    rewards: Any,
    discounts: Any,
    values: Any,
    bootstrap: Any,
    *,
    log_ratios: Any = None,
    truncated: Any = None,
    final_values: Any = None,
    lam: float = 1.0,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
) -> tuple[Any, Any]:
    """Value targets and policy-gradient advantages, [T, B] (Espeholt et al. 2018). No gradient flows through them.

    Arguments are tensors or arrays, and the results are of the kind that `values` is.

    Args:
        rewards: [T, B].
        discounts: [T, B], 0 where an episode terminated.
        values: [T, B], of the observations acted on.
        bootstrap: [B], the values of the observations after the last step.
        log_ratios: [T, B], log target minus log behaviour probability. Without them the advantages are GAE(λ).
        truncated: [T, B], true where an episode was cut short.
        final_values: [K], the values of those episodes' last observations, in the order of `rewards[truncated]`.
        lam: λ, which shortens the trace.
        rho_clip: the most that a ratio may weight its own step.
        c_clip: the most that it may weight later steps.
    """
    as_arrays, values = not isinstance(values, Tensor), torch.as_tensor(values)
    values = values if values.is_floating_point() else values.double()

    def tensor(name: str, value: Any, shape: Any, dtype: torch.dtype = values.dtype) -> Tensor:
        value = torch.as_tensor(value, dtype=dtype, device=values.device)
        if value.shape != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
        return value

    rewards, discounts = tensor("rewards", rewards, values.shape), tensor("discounts", discounts, values.shape)
    bootstrap = tensor("bootstrap", bootstrap, values.shape[1:])[None]
    if (truncated is None) != (final_values is None):
        raise ValueError("truncated and final_values go together")
    if truncated is not None:
        truncated = tensor("truncated", truncated, values.shape, torch.bool)
        final_values = tensor("final_values", final_values, (int(truncated.sum()),))
        rewards, discounts = fold_truncations(rewards, discounts, truncated, final_values)
    errors, traces = rewards + discounts * torch.cat([values[1:], bootstrap]) - values, discounts * lam
    rho: Any = 1.0
    c: Any = 1.0
    if log_ratios is not None:
        ratios = tensor("log_ratios", log_ratios, values.shape).exp()
        rho, c = ratios.clamp(max=rho_clip), ratios.clamp(max=c_clip)
    gaps = torch.cat([rho * errors, torch.zeros_like(bootstrap)])  # target minus value
    rows = gaps.unbind()
    for t, trace in reversed(list(enumerate((traces * c).unbind()))):
        rows[t].addcmul_(trace, rows[t + 1])
    targets, advantages = values + gaps[:-1], rho * (errors + traces * gaps[1:])
    return (targets.numpy(), advantages.numpy()) if as_arrays else (targets, advantages)
