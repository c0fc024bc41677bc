"""Several learners on one machine."""

import os
import signal
import time
from functools import partial

import gymnasium as gym
import pytest
import torch
from parts import BOX, PLAIN_STEP, algorithm, rollout, weights
from support import ROOT
from toys import Counter, Faulty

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


@pytest.mark.parametrize("settings", [PLAIN_STEP, {"optimizer": "soap", "eps": 0.01, "lr": 0.01}])
def test_divided_updates_and_their_state_equal_one_learners(settings):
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
            made._native_update(batch._replace(extras=extras), torch.arange(30).chunk(peers.size)[peers.rank])
            if seed == 8:
                made.optimizer.refresh(9)
        made.optimizer.gather_state()
        state = made.optimizer.state
        return weights(made) - before, {name: state[name] for name in state if name.startswith(("square", "cov"))}

    first, *others = on_learners(3, train)
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)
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


def test_the_faster_layout_learns_and_a_seed_repeats_it(capsys, monkeypatch):
    monkeypatch.setattr("asyncrl.train.lockstep.own_cores", lambda: 2)
    first, second = (asyncrl.run("CartPole-v1", steps=15_000, seed=1, device="cpu") for _ in range(2))
    assert "2 learners divide" in capsys.readouterr().err
    assert first.mean_return > 50
    assert torch.equal(weights(first.policy), weights(second.policy))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"algo": "dqn"}, "replay memory"),
        ({"settings": {"lstm": 8}}, "too small to divide"),
        ({"model": lambda space: torch.nn.Linear(2, 2)}, "code of your own"),
        ({"workers": 1}, "training on cpu"),
    ],
)
def test_a_run_says_why_it_keeps_one_trainer(options, said, capsys, monkeypatch):
    monkeypatch.setattr("asyncrl.train.lockstep.own_cores", lambda: 2)
    assert asyncrl.run(Counter, steps=1, **options).settings["learners"] == 1
    assert said in capsys.readouterr().err


def test_a_callback_reaches_every_learners_envs_and_stops_the_run():
    def callback(row, run):
        if row["steps"] == 48:
            run.set_attr("length", [20, 21, 22, 23, 24, 25])
            seen.append(run.call("length"))
        return row["steps"] == 96

    seen = []
    result = asyncrl.run(Counter, settings=SMALL | {"learners": 4}, callback=callback)
    assert (seen, result.steps, result.stop_reason) == ([(20, 21, 22, 23, 24, 25)], 96, "callback")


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
    assert torch.load(tmp_path / "run" / "latest.pt")["monitor"]["steps"] == 96
    Troubled.marker.unlink()
    resumed = asyncrl.run(Counter, algo=Troubled, resume=tmp_path / "run", steps=240, settings={"max_restarts": 1})
    assert (resumed.steps, resumed.metrics["restarts"]) == (240, 1)


@pytest.mark.parametrize(("fault", "cause"), [("hang", "stuck_in_the_simulator"), ("nan", "is not finite")])
def test_the_env_at_fault_is_named_and_not_the_learner_that_waits_for_it(fault, cause, tmp_path):
    settings = SMALL | {"learners": 2, "stall_limit": 1.5}
    with pytest.raises(asyncrl.WorkerError, match=rf"(?s)^env \d \(worker \d\).*{cause}"):
        asyncrl.run(partial(Faulty, fault, once=tmp_path / "once"), settings=settings)


class Drifting(PPO):
    def learn(self, rollout):
        with torch.no_grad():
            self.policy.actor[0].weight += torch.rand(())
        return super().learn(rollout)


class Uneven(PPO):
    def learn(self, rollout):
        return super().learn(rollout) if self.context.index else {}


@pytest.mark.parametrize(("algo", "cause"), [(Drifting, "weights have come to differ"), (Uneven, "the same updates")])
def test_an_algorithm_that_acts_otherwise_in_each_learner_is_refused(algo, cause):
    with pytest.raises(asyncrl.WorkerError, match=cause):
        asyncrl.run(Counter, algo=algo, steps=1000, settings=SMALL | {"learners": 2})
