"""Several learners on one machine."""

import os
import re
import signal
import time

import gymnasium as gym
import pytest
import torch
from parts import BOX, PLAIN_STEP, algorithm, rollout, weights
from support import ROOT
from toys import Counter

import asyncrl
from asyncrl.algos import PPO
from asyncrl.devices.peers import Peers
from asyncrl.devices.shared_peers import SharedPeers, meeting_place
from asyncrl.runs.metrics import read_metrics

SMALL = {"num_envs": 6, "rollout": 8, "hidden": 8, "epochs": 1, "minibatches": 2, "log_seconds": 0}
pytestmark = pytest.mark.filterwarnings("ignore:the setting")


def on_learners(count, function):
    with meeting_place(count) as place:
        return asyncrl.Workers(lambda rank: function(SharedPeers(place, rank, 0)), count=count).join()


@pytest.mark.parametrize("count", [2, 3])
def test_every_learner_gets_the_same_sum_of_any_length(count):
    def own(rank, length):
        return torch.randn(length, generator=torch.Generator().manual_seed(rank))

    lengths = 1, 1000, 600_001
    first, *others = on_learners(count, lambda peers: [peers.sum(own(peers.rank, length)) for length in lengths])
    torch.testing.assert_close(first, [sum(own(rank, length) for rank in range(count)) for length in lengths])
    torch.testing.assert_close(others, [first] * (count - 1), rtol=0, atol=0)


def test_a_spread_gives_each_learner_what_it_wants_of_a_tensor_of_any_length():
    def spread(peers):
        tensor = torch.full((1_000_000,), peers.rank + 1.0)
        peers.spread(tensor, slice(*bounds[peers.rank : peers.rank + 2]), slice(3, 999_999))
        return tensor.unique_consecutive(return_counts=True)

    bounds = 0, 10, 900_000, 1_000_000
    values, counts = on_learners(3, spread)[1]
    assert (values.tolist(), counts.tolist()) == ([2, 1, 2, 3, 2], [3, 7, 899_990, 99_999, 1])


SOAP = {"optimizer": "soap", "eps": 0.01, "lr": 0.01, "weight_decay": 1.0}


@pytest.mark.parametrize(
    ("count", "settings"), [(3, PLAIN_STEP), (3, SOAP), (15, SOAP), (5, SOAP | {"soap_outputs": 0})]
)
def test_divided_updates_and_their_state_equal_one_learners(count, settings):
    def train(peers):
        made = algorithm("ppo", BOX, BOX, distributed=peers, native=True, hidden=(3, 3), **settings)
        before = weights(made)
        for seed in range(12):
            batch = rollout(6, 5, continuous=True, seed=seed)[0]
            extras = {
                "prox_log_probs": batch.extras["log_probs"],
                "advantages": batch.rewards,
                "targets": batch.rewards,
            }
            made.update(batch._replace(extras=extras), torch.arange(30).chunk(peers.size)[peers.rank])
            if seed in (5, 8, 10):  # The first bases are waited for, and the second come into use at the third call.
                made.optimizer.soap_period = 3
                made.optimizer.refresh(seed + 1)
        made.optimizer.gather_state()
        state = made.optimizer.state
        return weights(made) - before, {name: state[name] for name in state if name.startswith(("square", "cov"))}

    first, *others = on_learners(count, train)
    torch.testing.assert_close(others, [first] * (count - 1), rtol=0, atol=0)
    assert first[0].abs().max() > 0.01
    torch.testing.assert_close(first, asyncrl.Workers(lambda rank: train(Peers())).join()[0], atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("algo", ["ppo", "impala", "dqn", "pqn", "sac", f"{ROOT}/examples/td3.py:TD3"])
def test_an_algorithm_runs_on_uneven_shares_and_resumes_with_another_number(algo, tmp_path):
    def make():
        continuous = algo == "sac" or "td3" in algo
        return gym.wrappers.TransformAction(Counter(), lambda action: action[0], BOX) if continuous else Counter()

    settings = SMALL | {"num_envs": 5, "replay_start": 50, "replay_ratio": 4, "batch_size": 16, "optimizer": "soap"}
    first = asyncrl.run(make, algo=algo, steps=200, settings=settings | {"learners": 3}, out=tmp_path)
    assert (first.steps, first.episodes, first.metrics["mean_length"]) == (200, 40, 5)
    torch.testing.assert_close(asyncrl.load(tmp_path, checkpoint="latest").state_dict(), first.policy.state_dict())
    second = asyncrl.run(make, resume=tmp_path, steps=400, settings={"learners": 2})
    assert not torch.equal(weights(second.policy), weights(first.policy))
    assert asyncrl.run(make, resume=tmp_path, steps=440, workers=0).settings["learners"] == 1
    assert [row["steps"] for row in read_metrics(tmp_path / "metrics.jsonl")] == list(range(40, 441, 40))


@pytest.mark.learns
def test_learners_learn_and_a_seed_repeats_them():
    first, second = (asyncrl.run("CartPole-v1", steps=15_000, seed=1, settings={"learners": 2}) for _ in range(2))
    assert first.mean_return > 50
    assert torch.equal(weights(first.policy), weights(second.policy))


class Troubled(PPO):
    """Its second learner goes wrong in the middle of an update, once."""

    trouble = marker = None

    def policy_loss(self, ratios, advantages):
        if self.context.index == 1 and self.context.steps > 100 and not self.marker.exists():
            self.marker.touch()
            if self.trouble == "raise":
                raise ZeroDivisionError("the loss broke")
            os.kill(os.getpid(), getattr(signal, self.trouble))
        return super().policy_loss(ratios, advantages)


@pytest.mark.parametrize(
    ("trouble", "cause"), [("SIGKILL", "killed by SIGKILL"), ("SIGSTOP", "stopped"), ("raise", "the loss broke")]
)
def test_a_learner_that_fails_in_an_update_is_named_or_replaced(trouble, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(Troubled, "trouble", trouble)
    monkeypatch.setattr(Troubled, "marker", tmp_path / "once")
    settings = SMALL | {"learners": 2, "stall_limit": 1.5 if trouble == "SIGSTOP" else 60}
    with pytest.raises(asyncrl.WorkerError, match=f"(?s)^worker 1 .*{cause}"):
        asyncrl.run(Counter, algo=Troubled, settings=settings, out=tmp_path / "run")
    assert time.time() - Troubled.marker.stat().st_mtime < 8
    assert torch.load(tmp_path / "run" / "latest.pt")["monitor"]["steps"] == 144
    Troubled.marker.unlink()
    resumed = asyncrl.run(Counter, algo=Troubled, resume=tmp_path / "run", steps=240, settings={"max_restarts": 1})
    assert (resumed.steps, resumed.metrics["restarts"]) == (240, 1)


class Drifting(PPO):
    def learn(self, rollout):
        with torch.no_grad():
            self.policy.actor[0].weight += torch.rand(())
        return super().learn(rollout)


class Uneven(PPO):
    def learn(self, rollout):
        return super().learn(rollout) if self.context.index else {}


class Counting(PPO):
    def __init__(self, config, context):
        super().__init__(config, context)
        self.register_buffer("paid", torch.zeros(()))

    def learn(self, rollout):
        self.paid += rollout.rewards.numel() + self.context.index
        return super().learn(rollout)


@pytest.mark.parametrize(
    ("algo", "cause"), [(Drifting, "has come to differ"), (Counting, "paid has come"), (Uneven, "the same updates")]
)
def test_an_algorithm_that_acts_otherwise_in_each_learner_carries_on_in_one(algo, cause, capsys, tmp_path):
    assert asyncrl.run(Counter, algo=algo, steps=96, settings=SMALL | {"learners": 2}, out=tmp_path).steps == 96
    assert re.search(f"{cause}.*one learner carries on alone from step 0", capsys.readouterr().err)
    assert torch.load(tmp_path / "latest.pt")["agent"]["tallies"].get("paid", 96) == 96
