"""A module of the user's as the policy, a policy on its own, and what a callback can read and add."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import ROOT
from torch import nn
from toys import CUES, Quiz

import asyncrl
from asyncrl.algos import Algorithm
from asyncrl.runs.metrics import read_metrics

QUANTILES = f"{ROOT}/examples/quantile_dqn.py:QuantileDQN"
SHORT = {"steps": 256, "workers": 0, "seed": 1}
SMALL = {"num_envs": 2, "rollout": 32}


@pytest.mark.learns
def test_quantile_dqn_trains_resumes_and_evaluates_to_what_it_trained_to(tmp_path):
    settings = {"epsilon_steps": 1000, "replay_start": 100, "lr": 3e-3}
    asyncrl.run(Quiz, algo=QUANTILES, steps=1500, workers=0, seed=1, settings=settings, out=tmp_path)
    result = asyncrl.run(Quiz, resume=tmp_path, steps=3000)
    assert result.mean_return > 0.9 and asyncrl.evaluate(tmp_path, env=Quiz, deterministic=True)["mean_return"] == 1
    policy = asyncrl.load(tmp_path, checkpoint="latest")
    assert policy.network.shape == (3, 8)
    assert policy.value(CUES["box"][1](0)) == pytest.approx(1, abs=0.2)
    asyncrl.export(policy, tmp_path / "policy.pt2")
    cues = torch.tensor(np.array([CUES["box"][1](cue) for cue in range(3)]))
    assert torch.export.load(tmp_path / "policy.pt2").module()({"obs": cues})["action"].tolist() == [-1, 0, 1]


def with_network(columns):
    class Own(Algorithm):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.policy = context.policy("actor-critic", nn.Linear(context.spaces[0].shape[0], columns))

        def learn(self, rollout):
            return {}

    return Own


def test_the_last_column_of_an_actor_critic_is_its_value():
    policy = asyncrl.run("CartPole-v1", algo=with_network(3), settings={"normalize_returns": False}, **SHORT).policy
    obs = torch.randn(9, 4)
    outputs = policy.network(policy.inputs([obs])).detach().numpy()
    assert policy.act(obs, deterministic=True)[0].tolist() == outputs[:, :2].argmax(1).tolist()
    assert policy.value(obs) == pytest.approx(outputs[:, 2])


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [(2, {}, "gives 2 columns.* 2 outputs and then a value"), (3, {"lstm": 4}, "lstm")],
)
def test_a_network_that_does_not_fit_is_refused(columns, settings, message):
    with pytest.raises(ValueError, match=message):
        asyncrl.run("CartPole-v1", algo=with_network(columns), settings=settings, **SHORT)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_changed_policy_is_saved_evaluated_and_started_from(tmp_path, algo):
    options = {"algo": algo, "env_kwargs": {"max_episode_steps": 7}, "settings": SMALL | {"hidden": 5}}
    policy = pickle.loads(pickle.dumps(asyncrl.run("CartPole-v1", **options, **SHORT, out=tmp_path).policy))
    with torch.no_grad():
        policy.actor[-1].bias[1] += 100
    asyncrl.save(copy.deepcopy(policy), tmp_path / "right.pt")
    torch.testing.assert_close(asyncrl.load(tmp_path / "right.pt").state_dict(), policy.state_dict())
    assert asyncrl.evaluate(policy, episodes=2)["returns"] == [7, 7]
    assert asyncrl.evaluate(policy, env_kwargs={"max_episode_steps": 99})["mean_return"] < 11
    for start in (policy, tmp_path / "right.pt"):
        after = asyncrl.run("CartPole-v1", algo=algo, init=start, settings=SMALL, **SHORT).policy
        assert after.act(np.random.default_rng(0).normal(size=(20, 4)))[0].all()
    with pytest.raises(FileExistsError, match="belongs to a run"):
        asyncrl.save(policy, tmp_path / "latest.pt")


def test_numbered_checkpoints_hold_the_weights_of_their_step(tmp_path):
    seen, settings = {}, SMALL | {"checkpoint_steps": 100, "log_steps": 64}
    asyncrl.run(
        "CartPole-v1",
        settings=settings,
        out=tmp_path,
        callback=lambda row, run: seen.update({row["steps"]: run.policy}),
        **SHORT,
    )
    asyncrl.run(resume=tmp_path, steps=320)
    assert sorted(path.name for path in tmp_path.glob("step-*")) == ["step-128.pt", "step-256.pt", "step-320.pt"]
    torch.testing.assert_close(asyncrl.load(tmp_path / "step-128.pt").state_dict(), seen[128].state_dict())


def test_a_callback_reads_the_settings_and_adds_metrics_to_its_row(tmp_path):
    def callback(row, run):
        with pytest.raises(ValueError, match="named steps already"):
            run.log("steps", 0)
        if row["steps"] != 128:
            run.log("rollouts", torch.tensor(row["steps"] / run.settings["rollout"] / 2))
            run.log("lost", float("nan"))

    result = asyncrl.run("CartPole-v1", settings=SMALL | {"log_steps": 64}, out=tmp_path, callback=callback, **SHORT)
    rows = list(read_metrics(tmp_path / "metrics.jsonl"))
    assert [row.get("rollouts") for row in rows] == [1, None, 3, 4]
    assert result.metrics["rollouts"] == 4 and rows[0]["lost"] is None
