"""A critic that sees more than the actor."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from parts import BOX, PLAIN_STEP, algorithm, rollout, weights
from torch import nn

import asyncrl
from asyncrl.algos.ppo.fused import Surrogate

pytestmark = pytest.mark.filterwarnings("ignore:the setting")
SMALL = {"num_envs": 2, "rollout": 8, "replay_start": 20, "batch_size": 16, "replay_ratio": 2, "critic_keys": "a_state"}


class Windy(gym.Env):
    """Pays for matching what the sensor shows, plus a wind that only the state shows."""

    observation_space = spaces.Dict(a_state=spaces.Box(-9, 9, (1,)), sensor=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {
            key: np.float32([self.np_random.uniform(-1, 1)]) * x.high for key, x in self.observation_space.items()
        }
        return self.obs, {}

    def step(self, action):
        return self.obs, float(self.obs["a_state"][0] - abs(action - self.obs["sensor"])[0]), True, False, {}


class Sensing(nn.Linear):
    def __init__(self, space):
        super().__init__(1, 4)
        assert list(space) == ["sensor"]

    def forward(self, obs):
        assert list(obs) == ["sensor"]
        return super().forward(obs["sensor"])


@pytest.mark.parametrize(("lstm", "model"), [(0, None), (4, None), (0, Sensing)])
@pytest.mark.parametrize("algo", ["ppo", "impala", "a3c", "sac"])
def test_the_state_reaches_the_critic_and_never_the_actor(tmp_path, algo, lstm, model):
    options = {"algo": algo, "model": model, "workers": 0}
    asyncrl.run(Windy, steps=48, seed=1, settings=SMALL | {"lstm": lstm}, out=tmp_path, **options)
    policy = asyncrl.load(tmp_path, model=model)
    assert policy.act({"sensor": [0.5]})[0] == policy.act({"sensor": [0.5], "a_state": [9]})[0]

    made = algorithm(
        algo, Windy.observation_space, Windy.action_space, model=model, lstm=lstm, critic_keys=("a_state",)
    )
    obs, state = [torch.tensor([[-1.0], [1.0]]), torch.zeros(2, 1)], torch.zeros(2, 2 * lstm) if lstm else None
    features = made.policy.features(obs, state)[0]
    if algo == "sac":
        values = made.critics(features if lstm else made.critics.encoder(obs), torch.zeros(2, 1))[0]
    else:
        values = made.policy.values(features)
    outputs = made.policy.outputs(features, obs)
    assert abs(values[0] - values[1]) > 1e-4 and torch.allclose(outputs[0], outputs[1])
    torch.testing.assert_close(made.policy.predict(obs, state)[0], outputs)


@pytest.mark.learns
def test_the_critic_learns_the_state_and_an_export_takes_the_sensor_alone(tmp_path):
    settings = {"critic_keys": "a_state", "num_envs": 16, "rollout": 16}
    policy = asyncrl.run(Windy, steps=8000, workers=0, seed=1, settings=settings).policy
    assert policy.value({"sensor": [[0], [0]], "a_state": [[-5], [5]]}) == pytest.approx([-5.2, 4.8], abs=0.7)
    with pytest.raises(ValueError, match=r"obs\['a_state'\] is missing"):
        policy.value({"sensor": [0]})
    described = asyncrl.export(policy, tmp_path / "policy.pt2")
    assert described == "input obs.sensor: float32 [batch, 1]\noutput action: float32 [batch, 1]"
    sensor = torch.linspace(-0.8, 0.8, 9)[:, None]
    found = torch.export.load(tmp_path / "policy.pt2").module()({"obs.sensor": sensor})["action"]
    torch.testing.assert_close(found, policy({"sensor": sensor}))
    assert (found - sensor).abs().mean() < 0.2  # An actor that ignored the sensor would be 0.44 off.


@pytest.mark.parametrize("lstm", [0, 3])
def test_ppos_fused_update_is_torchs(lstm, one_thread):
    space = spaces.Dict(map=spaces.Box(0, 1, (8, 8, 1)), sensor=BOX)
    settings = PLAIN_STEP | {"lstm": lstm, "critic_keys": ("map",), "convs": ((2, 3, 1),)}
    plain, fused = (algorithm("ppo", space, native=x, **settings) for x in (False, True))
    fused.load_state_dict(plain.state_dict())
    batch, noise = rollout()[0], torch.randn(3, 5, 4)
    extras = {"prox_log_probs": 0.3 * noise[0] - 0.7, "advantages": noise[1], "targets": noise[2]}
    state = torch.randn(4, 6) if lstm else None
    batch = batch._replace(obs=[torch.rand(5, 4, 8, 8, 1), *batch.obs], state=state, extras=extras)
    before = weights(plain)
    with mock.patch.object(Surrogate, "update", autospec=True, side_effect=Surrogate.update) as twin:
        for each in (plain, fused):
            each.update(batch, torch.arange(3))
    assert twin.call_count == 1
    torch.testing.assert_close(weights(fused) - before, weights(plain) - before, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("algo", "keys", "message"),
    [
        ("ppo", ("a_stat",), "critic_keys must name .*Did you mean 'a_state'"),
        ("ppo", ("a_state", "sensor"), "leaves the actor nothing"),
        ("dqn", ("a_state",), "needs a critic that is apart"),
    ],
)
def test_keys_that_cannot_be_obeyed_are_refused(algo, keys, message):
    with pytest.raises(ValueError, match=message):
        algorithm(algo, Windy.observation_space, critic_keys=keys)
