"""The one backward recursion: V-trace with λ. GAE, Q(λ) and n-step returns are special cases."""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.checks import Mismatch

Array: TypeAlias = Tensor | np.ndarray


def discounted_sums(x: Tensor, discounts: Tensor) -> Tensor:
    """Return y[t] = x[t] + discounts[t]·y[t + 1]. Each of log T passes doubles the steps that a sum covers."""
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
    """Return the value targets, and the advantages before `rho` weights them. Without `rho` and `c` this is GAE(λ).

        δ[t] = rewards[t] + discounts[t]·values[t + 1] - values[t]
        advantages[t] = δ[t] + discounts[t]·λ·(targets[t + 1] - values[t + 1])
        targets[t] = values[t] + rho[t]·δ[t] + discounts[t]·λ·c[t]·(targets[t + 1] - values[t + 1])

    `rho` and `c` are V-trace's clipped importance ratios, and `discounts` is 0 wherever an episode ended.
    `last_values` is [B], and all the other tensors are [T, B].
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
    rewards: Array,
    discounts: Array,
    values: Array,
    bootstrap: Array,
    *,
    log_ratios: Array | None = None,
    truncated: Array | None = None,
    final_values: Array | None = None,
    lam: float = 1.0,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    present: Array | None = None,
) -> tuple[Any, Any]:
    """Return [T, B] value targets and advantages by V-trace (Espeholt et al. 2018). They carry no gradient.

    The arguments may be tensors or arrays, and the results are of the kind that `values` is.

    Args:
        rewards: The [T, B] rewards.
        discounts: The [T, B] discounts: gamma, or 0 where an episode terminated.
        values: The [T, B] values of the observations that were acted on.
        bootstrap: The [B] values of the observations after the last step.
        log_ratios: The [T, B] log-probabilities of the actions under the target policy, minus those under the behaviour
            policy. Without them the advantages are GAE(λ).
        truncated: The [T, B] flags of the steps at which an episode was cut short.
        final_values: The values of those episodes' last observations, in the order of `rewards[truncated]`.
        lam: The λ of GAE. Below 1 it shortens the trace.
        rho_clip: Limit on an importance ratio where it weights its own step.
        c_clip: Limit on it where it weights later steps.
        present: The [T, B] flags that are false at the steps of an absent agent, which the returns pass over.
    """
    as_arrays = not isinstance(values, Tensor)
    values = _tensor(values)
    values = values if values.is_floating_point() else values.double()

    def tensor(name: str, value: Array, shape: tuple[int, ...], dtype: torch.dtype = values.dtype) -> Tensor:
        found = _tensor(value).to(values.device, dtype)
        if found.shape != shape:
            raise Mismatch(f"{name} must have shape {tuple(shape)}, got {tuple(found.shape)}")
        return found

    rewards = tensor("rewards", rewards, values.shape)
    discounts = tensor("discounts", discounts, values.shape)
    bootstrap = tensor("bootstrap", bootstrap, values.shape[1:])
    if (truncated is None) != (final_values is None):
        raise ValueError("truncated and final_values go together")
    if truncated is not None and final_values is not None:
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


def _tensor(value: Array) -> Tensor:
    """An array is copied, since torch takes none that is reversed, read-only or of the other byte order."""
    if isinstance(value, np.ndarray):
        value = np.array(value, value.dtype.newbyteorder("="), order="C")
    return torch.as_tensor(value)
