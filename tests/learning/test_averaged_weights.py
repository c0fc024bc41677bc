"""A policy that a run gives out is a moving average of the one that learns, where a preset asks for that."""

from typing import ClassVar

import numpy as np
import pytest
import torch

import asyncrl

ROLLOUT, HORIZON = 100, 300


class Climber(asyncrl.Algorithm):
    """Adds 1 to every weight of its policy for each rollout."""

    presets: ClassVar[dict] = {"all": {"average_steps": HORIZON, "num_envs": 4, "rollout": ROLLOUT // 4}}

    def __init__(self, config, context):
        super().__init__(config, context)
        self.policy = context.policy()
        context.optimizer(self.policy)
        for param in self.policy.parameters():
            param.data.copy_(torch.arange(param.numel()).view(param.shape) % 7)

    def learn(self, rollout):
        for param in self.policy.parameters():
            param.data += 1


class Racer(Climber):
    hogwild = True


def expected_rise(steps):
    average = 0
    for made in range(1, steps // ROLLOUT + 1):
        average += min(ROLLOUT / min(HORIZON, made * ROLLOUT / 10), 1) * (made - average)
    return average


def rises(policy):
    return np.concatenate([x.detach().flatten() - torch.arange(x.numel()) % 7 for x in policy.parameters()])


@pytest.mark.parametrize(("algo", "workers"), [(Climber, 0), (Climber, 2), (Racer, 1)])
def test_the_result_and_the_checkpoint_have_the_average(algo, workers, tmp_path):
    result = asyncrl.run("CartPole-v1", algo=algo, steps=5000, workers=workers, out=tmp_path)
    assert expected_rise(5000) == pytest.approx(48, abs=0.01)  # It lags 2 rollouts behind the 50.
    for policy in (result.policy, asyncrl.load(tmp_path, algo=algo)):
        np.testing.assert_allclose(rises(policy), expected_rise(5000), atol=1e-4)


def test_a_resume_goes_on_from_the_learnt_weights_and_init_from_the_average(tmp_path):
    asyncrl.run("CartPole-v1", algo=Climber, steps=4000, workers=0, out=tmp_path)
    started = asyncrl.run("CartPole-v1", algo=Climber, steps=ROLLOUT, workers=0, init=tmp_path)
    np.testing.assert_allclose(rises(started.policy), expected_rise(4000) + 1, atol=1e-4)
    resumed = asyncrl.run(resume=tmp_path, algo=Climber, steps=4200)
    np.testing.assert_allclose(rises(resumed.policy), expected_rise(4200), atol=1e-4)


def test_sac_gives_out_an_average_of_its_actor(tmp_path):
    asyncrl.run("Pendulum-v1", algo="sac", steps=3000, workers=0, seed=0, out=tmp_path)
    saved = torch.load(tmp_path / "latest.pt")["agent"]
    average, learnt = saved["policy"]["actor.layer1.weight"], saved["tallies"]["learnt/actor.layer1.weight"]
    assert 0 < (average - learnt).norm() < 0.2 * learnt.norm()
    assert [name for name in saved["optimizer"] if name.endswith("average")] == ["1/average"]  # The critics need none.
