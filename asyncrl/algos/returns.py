"""The one backward recursion: V-trace with λ. GAE, Q(λ) and n-step returns are special cases."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.checks import Mismatch


def discounted_sums(x: Tensor, discounts: Tensor) -> Tensor:
    """y[t] = x[t] + discounts[t]·y[t + 1]. Each pass doubles the steps that a sum covers, so there are log T."""
    length, span = len(x), 1
    x = x.clone()
    while span < length:
        head = length - span
        x[:head].add_(discounts[:head] * x[span:])
        if 2 * span < length:
            discounts = discounts[: head - span] * discounts[span:head]
        span *= 2
    return x


@torch.no_grad()
def lambda_returns(
    rewards: Tensor,
    discounts: Tensor,
    values: Tensor,
    last_values: Tensor,
    lam: float,
    present: Tensor | None = None,
    rho: Tensor | None = None,
    c: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Value targets, and advantages that `rho` has not yet weighted. All is [T, B], but `last_values` is [B].

    `rho` and `c` are V-trace's clipped ratios, and `discounts` is 0 wherever an episode ended.
    """
    errors = torch.addcmul(rewards - values, discounts, torch.cat([values[1:], last_values[None]]))
    weighted = errors if rho is None else rho * errors
    traces = discounts * lam
    carried = traces if c is None else traces * c
    if present is not None:  # a waiting agent's observation is that of its next move, so its value is the same
        weighted = torch.where(present, weighted, 0)
        carried = torch.where(present, carried, 1)
    gaps = discounted_sums(weighted, carried)  # target minus value
    if rho is None:
        return values + gaps, gaps
    errors[:-1].addcmul_(traces[:-1], gaps[1:])
    return values + gaps, errors if present is None else torch.where(present, errors, 0)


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
    present: Any = None,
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
        present: [T, B], false at the steps of an absent agent, which the returns pass over.
    """
    as_arrays, values = not isinstance(values, Tensor), _tensor(values)
    values = values if values.is_floating_point() else values.double()

    def tensor(name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype = values.dtype) -> Tensor:
        found = _tensor(value).to(values.device, dtype)
        if found.shape != shape:
            raise Mismatch(f"{name} must have shape {tuple(shape)}, got {tuple(found.shape)}")
        return found

    rewards = tensor("rewards", rewards, values.shape)
    discounts = tensor("discounts", discounts, values.shape)
    bootstrap = tensor("bootstrap", bootstrap, values.shape[1:])
    if (truncated is None) != (final_values is None):
        raise ValueError("truncated and final_values go together")
    if truncated is not None:
        truncated = tensor("truncated", truncated, values.shape, torch.bool)
        final_values = tensor("final_values", final_values, (int(truncated.sum()),))
        rewards = rewards + discounts * torch.zeros_like(rewards).masked_scatter(truncated, final_values)
        discounts = discounts * ~truncated
    if present is not None:
        present = tensor("present", present, values.shape, torch.bool)
    rho = c = None
    if log_ratios is not None:
        ratios = tensor("log_ratios", log_ratios, values.shape).exp()
        rho, c = ratios.clamp(max=rho_clip), ratios.clamp(max=c_clip)
    targets, advantages = lambda_returns(rewards, discounts, values, bootstrap, lam, present, rho, c)
    advantages = advantages if rho is None else rho * advantages
    return (targets.numpy(), advantages.numpy()) if as_arrays else (targets, advantages)


def _tensor(value: Any) -> Tensor:
    """An array is copied, since torch takes none that is reversed, read-only or of the other byte order."""
    if isinstance(value, np.ndarray):
        value = np.array(value, value.dtype.newbyteorder("="), order="C")
    return torch.as_tensor(value)
