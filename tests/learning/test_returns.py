"""V-trace and its special cases, against the literal formulas."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import vtrace

unit = st.floats(0, 1)


@given(
    length=st.integers(1, 19), lam=unit, rho_clip=st.floats(0.5, 3), c_clip=st.floats(0.5, 3), seed=st.integers(0, 99)
)
def test_vtrace_equals_the_literal_formula(length, lam, rho_clip, c_clip, seed):
    rng = np.random.default_rng(seed)
    rewards, values, log_ratios, finals = rng.normal(size=(4, length, 3))
    bootstrap, ending = rng.normal(size=3), rng.integers(5, size=(length, 3))
    discounts, truncated = np.where(ending == 0, 0, 0.9), ending == 1
    options = {"lam": lam, "rho_clip": rho_clip, "c_clip": c_clip, "final_values": finals[truncated]}
    targets, advantages = vtrace(
        rewards, discounts, values, bootstrap, log_ratios=log_ratios, truncated=truncated, **options
    )
    rho, c = np.minimum(rho_clip, np.exp(log_ratios)), lam * np.minimum(c_clip, np.exp(log_ratios))
    following = np.where(truncated, finals, np.vstack([values[1:], bootstrap]))
    deltas = rho * (rewards + discounts * following - values)
    for b in range(3):
        for s in reversed(range(length)):
            end = next((t for t in range(s, length) if ending[t, b] < 2), length - 1)
            terms = [0.9 ** (t - s) * c[s:t, b].prod() * deltas[t, b] for t in range(s, end + 1)]
            assert targets[s, b] == pytest.approx(values[s, b] + sum(terms))
            ahead = following[s, b] if s == end else lam * targets[s + 1, b] + (1 - lam) * values[s + 1, b]
            assert advantages[s, b] == pytest.approx(
                rho[s, b] * (rewards[s, b] + discounts[s, b] * ahead - values[s, b])
            )


def test_on_policy_vtrace_is_the_n_step_return_and_shapes_are_checked():
    rewards, discounts = torch.tensor([[1.0], [2.0], [4.0]]), torch.full((3, 1), 0.5)
    targets, _ = vtrace(rewards, discounts, torch.randn(3, 1, requires_grad=True), torch.tensor([8.0]))
    torch.testing.assert_close(targets, torch.tensor([[4.0], [6.0], [8.0]]))
    with pytest.raises(ValueError, match=r"bootstrap must have shape \(1,\)"):
        vtrace(rewards, discounts, rewards, rewards)


def test_any_array_will_do():
    arrays = np.random.default_rng(0).random((3, 4, 2))
    expected = vtrace(*arrays[:, ::-1].copy(), np.ones(2))
    frozen = np.broadcast_to(1.0, 2)
    np.testing.assert_array_equal(vtrace(*arrays[:, ::-1], frozen), expected)
    np.testing.assert_array_equal(vtrace(*arrays[:, ::-1].astype(">f8"), frozen), expected)


@given(seed=st.integers(0, 99), lam=unit)
def test_the_steps_that_an_agent_waits_through_change_nothing(seed, lam):
    rng = np.random.default_rng(seed)
    rewards, values, log_ratios = rng.normal(size=(3, 6, 1))
    discounts, waits = rng.choice([0, 0.9, 0.9], (6, 1)), rng.integers(1, 4, 6)
    expected = vtrace(rewards, discounts, values, [2.0], log_ratios=log_ratios, lam=lam)
    present = np.isin(np.arange(waits.sum()), waits.cumsum() - 1)[:, None]
    rewards, discounts, values, log_ratios = (x.repeat(waits, 0) for x in (rewards, discounts, values, log_ratios))
    found = vtrace(rewards * present, discounts, values, [2.0], log_ratios=log_ratios, lam=lam, present=present)
    np.testing.assert_allclose([x[present[:, 0]] for x in found], expected)
