"""PPO's update on the native kernel, against the loss that ppo.py writes in torch."""

from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from parts import BOX, PLAIN_STEP, algorithm, learn, rollout, weights

from asyncrl.algos import Batch
from asyncrl.algos.ppo.fused import Surrogate

pytestmark = pytest.mark.usefixtures("one_thread")
ACTIONS = spaces.Discrete(3), spaces.MultiDiscrete([2, 4]), spaces.Box(np.array([-1, -np.inf]), 1, dtype=float)
OBSERVATIONS = BOX, spaces.Box(-1, 1, (3,), np.float64), spaces.Box(0, 1, (5, 5, 2)), spaces.Discrete(4)


def steps_for(made, observations, count, masked, absent):
    obs = [torch.tensor(np.array([observations.sample() for _ in range(count)]))]
    with torch.no_grad():
        if masked:
            obs.append(torch.rand(count, made.policy.distribution.size) < 0.7)
            obs[1][:, [0, -1]] = True
        actions, log_probs = made.policy.distribution.sample(made.policy.predict(obs)[0])
    noise = torch.randn(3, 1, count)
    extras = {"prox_log_probs": log_probs + 0.3 * noise[0], "advantages": noise[1], "targets": noise[2]}
    present = torch.rand(1, count) < 0.6 if absent else None
    zeros = torch.zeros(1, count)
    return Batch([x[None] for x in obs], actions[None], zeros, zeros, zeros > 0, present, None, extras, None)


@given(
    st.sampled_from(OBSERVATIONS),
    st.sampled_from(ACTIONS),
    st.sampled_from([(), (16,), (7, 32)]),
    st.sampled_from([2, 40, 1500]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 99),
)
def test_the_update_and_its_scalars_are_torchs(observations, actions, hidden, count, masked, absent, seed):
    settings = PLAIN_STEP | {"hidden": hidden, "convs": ((4, 3, 1),), "entropy_weight": 0.3, "value_weight": 0.7}
    settings["action_floor"] = 0.9 * (seed % 2)
    plain, fused = (algorithm("ppo", observations, actions, seed=seed, native=x, **settings) for x in (False, True))
    with torch.no_grad():
        plain.policy.actor[-1].bias[1:] += 1  # A Gaussian's mean may then pass its bound, and an action may be rare.
    fused.load_state_dict(plain.state_dict())
    observations.seed(seed)
    batch = steps_for(plain, observations, count, masked and not isinstance(actions, spaces.Box), absent)
    index, before = torch.randperm(count)[1:], weights(plain)
    with mock.patch.object(Surrogate, "update", autospec=True, side_effect=Surrogate.update) as twin:
        expected, found = plain.update(batch, index), fused.update(batch, index)
    assert twin.call_count == 1
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(weights(fused) - before, weights(plain) - before, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("model", [None, lambda space: torch.nn.Linear(3, 7)])
@pytest.mark.parametrize("absent", [False, True])
def test_the_update_of_a_policy_with_a_memory_is_torchs(absent, model):
    plain, fused = (algorithm("ppo", lstm=5, native=x, model=model, **PLAIN_STEP) for x in (False, True))
    fused.load_state_dict(plain.state_dict())
    noise = torch.randn(3, 5, 4)
    extras = {"prox_log_probs": 0.3 * noise[0] - 0.7, "advantages": noise[1], "targets": noise[2]}
    present = torch.rand(5, 4) < 0.6 if absent else None
    batch = rollout()[0]._replace(state=torch.randn(4, 10), extras=extras, present=present)
    index, before = torch.tensor([3, 0, 2]), weights(plain)
    with mock.patch.object(Surrogate, "update", autospec=True, side_effect=Surrogate.update) as twin:
        torch.testing.assert_close(fused.update(batch, index), plain.update(batch, index), atol=1e-5, rtol=1e-4)
    assert twin.call_count == 1
    torch.testing.assert_close(weights(fused) - before, weights(plain) - before, atol=2e-5, rtol=1e-3)


def test_an_action_outside_its_space_is_named():
    batch = rollout()[0]
    made = algorithm("ppo", native=True)
    made.context.exactly_on_policy = True
    with pytest.raises(ValueError, match=r"a raw action is [23], out of 2 choices"):
        learn(made, batch._replace(actions=batch.actions + 2))
