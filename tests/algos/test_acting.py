"""Acting on the native kernel, against acting in torch."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import BOX, TWO, algorithm

import asyncrl
from asyncrl.algos import PPO
from asyncrl.algos.acting import NativeAct, native_act
from asyncrl.nets.distributions import Categorical
from asyncrl.nets.native import use_kernel

pytestmark = pytest.mark.usefixtures("one_thread")
SIZES = st.integers(1, 9)
VECTORS = st.builds(lambda n, dtype: spaces.Box(0, 100, (n,), dtype), SIZES, st.sampled_from("fdBi"))
OBSERVATIONS = VECTORS | st.builds(lambda n: spaces.Box(0, 255, (2, 16 + n, 17), np.uint8), SIZES)
DISCRETE = st.builds(spaces.Discrete, SIZES, start=st.integers(-2, 2))
BOUNDED = st.builds(lambda shape, high: spaces.Box(-0.5, high, shape), st.tuples(SIZES, SIZES), st.integers(1, 3))
CHOICES = st.lists(SIZES, min_size=1, max_size=3).map(spaces.MultiDiscrete) | SIZES.map(spaces.MultiBinary)
ANY = DISCRETE | CHOICES | BOUNDED | SIZES.map(lambda n: spaces.Box(0, np.inf, (n,), float))
CASES = st.tuples(st.just("ppo"), ANY) | st.tuples(st.just("sac"), BOUNDED) | st.tuples(st.just("dqn"), DISCRETE)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(OBSERVATIONS, CASES, SIZES, st.lists(st.integers(1, 40), max_size=2), st.booleans(), st.booleans())
def test_the_twin_gives_torchs_actions_from_the_same_seed(observations, case, rows, hidden, layer_norm, masks):
    name, actions = case
    made = algorithm(name, observations, actions, native=True, hidden=tuple(hidden), layer_norm=layer_norm)
    normalizer, rng = made.policy.encoder.inputs[0], np.random.default_rng(0)
    normalizer.shift.fill_(50)
    normalizer.scale.fill_(0.02)
    if name == "dqn":
        made.epsilon.fill_(0.5)
    obs = [rng.uniform(0, 100, (rows, *observations.shape)).astype(observations.dtype)]
    if masks and not isinstance(actions, spaces.Box):
        obs.append((rng.random((rows, made.policy.distribution.size)) < 0.6).astype(np.int8))
        obs[1][:, np.cumsum(made.context.action_space.leaves[0].counts()) - 1] = 1
    twin = native_act(made)
    torch.manual_seed(1)
    raw, log_probs, decoded = twin(*obs)
    use_kernel(made, False)
    torch.manual_seed(1)
    with torch.no_grad():
        expected, _, extras = made.act([torch.from_numpy(x) for x in obs], None)
    np.testing.assert_allclose(raw, expected, atol=1e-3, rtol=1e-3)
    np.testing.assert_allclose(decoded, made.policy.decoder(expected)[0].reshape(rows, -1), atol=1e-3, rtol=1e-3)
    assert (log_probs is None) == (not extras)
    if extras:
        np.testing.assert_allclose(log_probs, extras["log_probs"], atol=1e-2, rtol=1e-3)


def test_the_twins_samples_have_the_policys_distribution():
    count, obs = 40_000, np.float32([0.3, -1, 2])
    made = algorithm("ppo", BOX, spaces.MultiDiscrete([2, 4]), native=True)
    raw = native_act(made)(np.tile(obs, (count, 1)))[0]
    shares = np.concatenate([np.bincount(raw[:, 0], minlength=2), np.bincount(raw[:, 1], minlength=4)]) / count
    np.testing.assert_allclose(shares, made.policy.probabilities(obs), atol=0.01)
    made = algorithm("ppo", BOX, BOX, native=True)
    raw = native_act(made)(np.tile(obs, (count, 1)))[0]
    with torch.no_grad():
        np.testing.assert_allclose(raw.mean(0), made.policy.predict([torch.tensor(obs)[None]])[0][0], atol=0.03)
        np.testing.assert_allclose(raw.std(0), made.policy.distribution.log_std.exp(), rtol=0.02)


CHANGES = {
    "act on the instance": lambda made, patch: patch.setitem(vars(made), "act", lambda obs, state: None),
    "act of the class": lambda made, patch: patch.setattr(PPO, "act", lambda self, obs, state: None),
    "sample": lambda made, patch: patch.setattr(Categorical, "sample", lambda self, outputs: None),
    "hook": lambda made, patch: made.policy.actor[0].register_forward_hook(lambda *args: None),
    "decoder": lambda made, patch: made.policy.decoder[0].register_forward_hook(lambda *args: None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_code_of_the_users_leaves_acting_to_torch(change, monkeypatch):
    made = algorithm("ppo", BOX, TWO, native=True)
    assert native_act(made)
    CHANGES[change](made, monkeypatch)
    assert not native_act(made)


def test_a_run_acts_on_the_kernel_until_a_hook_comes_in_the_middle_of_a_rollout(monkeypatch):
    class Hooking(PPO):
        def learn(self, rollout):
            for index, stats in enumerate(super().learn(rollout)):
                if index == 1 and self.context.steps == 64:
                    self.policy.actor.register_forward_hook(lambda module, args, y: calls.append(len(y)))
                yield stats

    calls, call = [], NativeAct.__call__
    monkeypatch.setattr(NativeAct, "__call__", lambda *args, **noise: calls.append("twin") or call(*args, **noise))
    options = {"num_envs": 4, "rollout": 8, "epochs": 1, "minibatches": 4}
    asyncrl.run("CartPole-v1", algo=Hooking, steps=96, workers=0, seed=1, settings=options)
    assert calls[:19] == ["twin"] * 19 and calls[19:].count(4) >= 5 and "twin" not in calls[19:]
