"""What holds in every layout. test_faults.py has the signals and the restarts, over the same layouts."""

import os
import signal
from functools import partial

import pytest
import torch
from layouts import over_layouts
from parts import weights
from toy_games import Signal
from toys import Counter

import asyncrl
from asyncrl.algos import A3C, DQN, PPO
from asyncrl.runs.metrics import read_metrics

pytestmark = [over_layouts(), pytest.mark.filterwarnings("ignore:the setting")]
REPLAY = {"replay_start": 30, "replay_ratio": 2, "batch_size": 16, "n_step": 1}


def is_hogwild(layout):
    return layout["algo"] == "a3c"


@pytest.mark.parametrize("lstm", [0, 4])
def test_a_resume_goes_on_from_the_last_weights_and_rows(layout, lstm, tmp_path):
    first = asyncrl.run(Counter, steps=200, settings=layout | {"lstm": lstm}, out=tmp_path)
    torch.testing.assert_close(asyncrl.load(tmp_path, checkpoint="latest").state_dict(), first.policy.state_dict())
    assert first.metrics["mean_length"] == 5 and first.policy.state_size == 2 * lstm
    second = asyncrl.run(Counter, resume=tmp_path, steps=first.steps + 80, settings={"lr": 0})
    assert torch.equal(weights(second.policy), weights(first.policy))
    steps = [row["steps"] for row in read_metrics(tmp_path / "metrics.jsonl")]
    assert steps == sorted(set(steps)) and steps[-1] == second.steps >= first.steps + 80


def test_a_callback_reaches_every_env_and_stops_the_run(layout):
    lengths = tuple(range(20, 30 if is_hogwild(layout) else 25))

    def callback(row, run):
        run.set_attr("length", lengths)
        seen.append(run.call("length"))
        return len(seen) == 2

    seen = []
    result = asyncrl.run(Counter, steps=10**9, settings=layout, callback=callback)
    assert (seen[:2], result.stop_reason) == ([lengths] * 2, "callback")


def test_teams_and_a_pool_learn_and_resume(layout, tmp_path, told):
    settings = layout | {"pool": 2, "pool_share": 0.5, "lstm": 4}
    first = asyncrl.run(partial(Signal, wage=2), steps=400, settings=settings, out=tmp_path)
    assert ("2 learners" in told.text) == ("learners" in layout)
    assert first.metrics["caller/mean_return"] == 6 and 0 < first.metrics["win_rate"] <= 1
    later = asyncrl.run(partial(Signal, wage=2), resume=tmp_path, steps=800)
    assert all(not torch.equal(weights(later.policies[team]), weights(x)) for team, x in first.policies.items())


class Dated(Counter):
    """Pays what `wage` was when it was built, so a transition tells which call of `run` made it."""

    wage = 0.0

    def __init__(self):
        super().__init__()
        self.wage = Dated.wage

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.wage, *rest


class Auditor(DQN):
    def update(self, batch):
        stats, errors = super().update(batch)
        return stats | {"reward": batch.rewards.mean()}, errors


class HogwildAuditor(Auditor):
    hogwild = True


def with_replay(layout):
    return layout | REPLAY | {"algo": HogwildAuditor if is_hogwild(layout) else Auditor, "normalize_returns": False}


def test_a_replay_memory_is_kept_for_a_resume_with_any_number_of_processes(layout, tmp_path, monkeypatch):
    settings = with_replay(layout)
    monkeypatch.setattr(Dated, "wage", 1.0)
    steps = asyncrl.run(Dated, steps=400, settings=settings, out=tmp_path).steps
    monkeypatch.setattr(Dated, "wage", 0.0)
    for more in ({}, {"workers": 3} if is_hogwild(layout) else {"workers": 1, "learners": 3}, {"workers": 0}):
        result = asyncrl.run(Dated, algo=settings["algo"], resume=tmp_path, steps=steps + 40, settings=more)
        assert result.metrics["reward"] > 0.25
        steps = result.steps
    assert [path.name for path in tmp_path.glob("replay*")] == ["replay.pt"]
    assert len(torch.load(tmp_path / "replay.pt")[0]["priorities"]) == steps


@pytest.mark.parametrize("ending", [KeyboardInterrupt, ZeroDivisionError])
def test_a_run_that_is_stopped_or_fails_keeps_its_replay_memory(layout, ending, tmp_path):
    def callback(row):
        if row["steps"] >= 120:
            signal.raise_signal(signal.SIGINT) if ending is KeyboardInterrupt else 1 / 0

    with pytest.raises(ending):
        asyncrl.run(Dated, steps=10**9, settings=with_replay(layout), out=tmp_path, callback=callback)
    kept = sum(len(torch.load(path)[0]["priorities"]) for path in tmp_path.glob("replay*.pt"))
    assert kept >= torch.load(tmp_path / "latest.pt")["monitor"]["steps"] >= 120


class Mortal(Dated):
    pid = staticmethod(os.getpid)


def test_a_restart_keeps_the_replay_memory_of_the_processes_that_live(layout, monkeypatch):
    if layout.get("workers") == 0 or is_hogwild(layout):
        pytest.skip("no process is restarted that has not failed")

    def callback(row, run):
        if row["steps"] == 400:
            run.set_attr("wage", 0.0)
            os.kill(run.call("pid")[-1], signal.SIGKILL)

    monkeypatch.setattr(Dated, "wage", 1.0)
    result = asyncrl.run(Mortal, steps=480, settings=with_replay(layout) | {"max_restarts": 1}, callback=callback)
    assert result.metrics["restarts"] == 1 and result.metrics["reward"] > 0.5


class Noting(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(2, 4)
        self.note = "new"

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state

    def forward(self, obs):
        self.note = "used" if torch.is_grad_enabled() else self.note
        return super().forward(obs)


def test_a_models_extra_state_is_saved_and_evaluated(layout, tmp_path):
    settings = layout | {"eval_episodes": 1}
    done = {"callback": lambda row: "eval_return" in row}
    result = asyncrl.run(Counter, model=Noting, steps=10**9, settings=settings, out=tmp_path, **done)
    assert 0 <= result.metrics["eval_return"] <= 10
    assert asyncrl.load(tmp_path, checkpoint="latest", model=Noting).network.note == "used"


def test_an_error_in_the_algorithm_keeps_its_type(layout):
    class Refusing(A3C if is_hogwild(layout) else PPO):
        def learn(self, rollout):
            raise ValueError("this rollout will not do")

    with pytest.raises(ValueError, match=r"^this rollout will not do"):
        asyncrl.run(Counter, algo=Refusing, settings=layout)
