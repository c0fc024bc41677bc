"""A score is of the task and the policy that it names, and a run says why it stopped."""

import os
import signal
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from layouts import over_layouts
from parts import weights
from support import TOYS
from toy_games import Counters, Relay
from toys import Counter

import asyncrl
from asyncrl.cli import main
from asyncrl.runs.metrics import read_metrics
from asyncrl.runs.plot import curves_of

pytestmark = pytest.mark.filterwarnings("ignore:the setting", "ignore:no episode ended")
SMALL = {"num_envs": 4, "rollout": 10, "hidden": 8, "epochs": 1, "minibatches": 1, "log_seconds": 0}


def train(env=Counter, steps=200, workers=0, settings=(), **options):
    return asyncrl.run(env, steps=steps, workers=workers, seed=1, settings=SMALL | dict(settings), **options)


@pytest.mark.parametrize(("algo", "workers"), [("ppo", 0), ("ppo", 2), ("a3c", 0), ("a3c", 2)])
def test_one_value_is_set_as_it_is_in_a_batched_env(algo, workers):
    def look(row, run):
        run.set_attr("level", "hard")
        found.extend(run.call("level"))
        return True

    found = []
    train(Counters, 10**6, workers, {"batched": True}, algo=algo, callback=look)
    assert found and all(type(level) is str for level in found)


class Wages(Counter):
    """Pays its `wage`, which it reads when an episode begins, for each of 5 steps."""

    def __init__(self, wage=1.0):
        super().__init__()
        self.wage = wage

    def set_wage(self, wage):
        self.wage = wage

    def reset(self, **options):
        self.paid = self.wage
        return super().reset(**options)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.paid, *rest


@pytest.mark.parametrize(
    ("algo", "workers", "how"), [("ppo", 0, "set_attr"), ("a3c", 2, "set_attr"), ("ppo", 1, "call")]
)
def test_an_earlier_tasks_episodes_decide_neither_the_best_checkpoint_nor_the_target(tmp_path, algo, workers, how):
    def curriculum(row, run):
        if row["episodes"] >= 90:
            run.set_attr("wage", 0.5) if how == "set_attr" else run.call("set_wage", 0.5)

    options = {"target_return": None if algo == "a3c" else 4, "callback": curriculum, "out": tmp_path, "algo": algo}
    assert not train(Wages, 12_000 if algo == "a3c" else 1400, workers, **options).reached_target
    assert {episode["return"] for episode in torch.load(tmp_path / "best.pt")["monitor"]["recent"]} == {2.5}


def test_a_task_that_never_settles_is_said_to_keep_the_target_away():
    with pytest.warns(RuntimeWarning, match="target_return does not count as reached"):
        result = train(Wages, 800, target_return=1, callback=lambda row, run: run.set_attr("clock", row["steps"]))
    assert result.steps == 800


def test_a_resume_with_other_env_arguments_starts_its_scores_again_and_keeps_the_old_best(tmp_path):
    train(Wages, 600, out=tmp_path)
    old = (tmp_path / "best.pt").read_bytes()
    result = train(Wages, 1200, resume=tmp_path, env_kwargs={"wage": -1.0}, target_return=4)
    assert (result.steps, result.mean_return, result.reached_target) == (1200, -5, False)
    assert torch.load(tmp_path / "best.pt")["best"] == (100, -5) and (tmp_path / "best-600.pt").read_bytes() == old


@pytest.mark.parametrize("games", [1, 10])
def test_a_game_is_scored_whole_and_counts_as_one_episode(tmp_path, games):
    train(Relay, 1, out=tmp_path)
    scores = asyncrl.evaluate(tmp_path, env=Relay, episodes=games, workers=0)
    assert scores["episodes"] == len(scores["returns"]) == games and scores["mean_length"] == pytest.approx(11 / 3)
    assert (scores["mean_return"], scores["std_return"]) == pytest.approx(
        (np.mean(scores["returns"]), np.std(scores["returns"]))
    )


@over_layouts()
def test_a_target_needs_100_games_however_many_agents_they_have(layout):
    result = asyncrl.run(Relay, steps=10**9, target_return=-1, settings=layout)
    assert result.episodes >= 100 and abs(result.steps / 11 - result.episodes) <= 10  # A game has 11 steps.


class Pushed(Counter):
    action_space = gym.spaces.Box(-1, 1, ())


@pytest.mark.parametrize(
    ("algo", "env", "way"), [("ppo", Counter, "sampled"), ("pqn", Counter, "greedy"), ("ppo", Pushed, "mean")]
)
def test_a_policy_is_scored_as_it_learnt_to_act(algo, env, way):
    """The env has no chance in it, and pays the action."""
    result = train(partial(env, 50), 1, settings={"eval_episodes": 20, "lr": 0}, algo=algo)
    learnt, best, sampled = (
        asyncrl.evaluate(result.policy, env=partial(env, 50), deterministic=x, seed=1) for x in (None, True, False)
    )
    assert learnt == (sampled if way == "sampled" else best) and learnt["actions"] == way
    assert sampled["actions"] == "sampled" != best["actions"] and sampled["returns"] != best["returns"]
    assert result.metrics["eval_return"] == pytest.approx(learnt["mean_return"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "steps"),
        ({"steps": 10**9, "target_return": -1}, "target_return"),
        ({"steps": 10**9, "time_limit": 0.1}, "time_limit"),
        ({"callback": lambda row: True}, "callback"),
    ],
)
@pytest.mark.parametrize("algo", ["ppo", "a3c"])
def test_a_run_says_why_it_stopped(algo, options, reason):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert train(algo=algo, **options).stop_reason == reason


@pytest.mark.parametrize(
    ("answer", "steps"),
    [(17, 200), (1, 200), ("text", 200), (torch.ones(()), 200), (np.ones(3), 200), (True, 40), (np.True_, 40)],
)
def test_only_true_stops_a_run(answer, steps):
    assert train(callback=lambda row: answer).steps == steps


@over_layouts()
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_or_an_interrupt_carries_the_result(layout, kind):
    def fail(row, run):
        if row["steps"] >= 120:
            seen.append(run.policy)
            os.kill(os.getpid(), signal.SIGINT) if kind is KeyboardInterrupt else 1 / 0

    seen = []
    with pytest.raises(kind) as caught:
        asyncrl.run(Counter, steps=10**9, settings=layout, callback=fail)
    result = caught.value.result
    assert result.steps >= 120 and result.stop_reason == ("signal" if kind is KeyboardInterrupt else "error")
    assert layout["algo"] == "a3c" or torch.equal(weights(result.policy), weights(seen[0]))
    assert os.listdir() == []


@over_layouts()
def test_each_evaluation_is_logged_once_with_its_steps_and_the_last_weights_are_scored(layout, tmp_path):
    def stop_at_the_second(row):
        early.extend([row] if "eval_return" in row else [])
        return len(early) == 2

    early = []
    settings = layout | {"eval_episodes": 6}
    result = asyncrl.run(Counter, steps=10**9, seed=3, settings=settings, out=tmp_path, callback=stop_at_the_second)
    rows = [row for row in read_metrics(tmp_path / "metrics.jsonl") if "eval_return" in row]
    steps = [row["eval_steps"] for row in rows]
    assert steps == sorted(set(steps)) and steps[0] < rows[0]["steps"] and steps[-1] == result.steps
    assert curves_of(tmp_path / "metrics.jsonl", "steps")["eval_return"][:, 0].tolist() == steps
    assert rows[-1]["eval_return"] == result.metrics["eval_return"]


@pytest.mark.parametrize("algo", ["ppo", "a3c"])
def test_the_clock_does_not_decide_the_best_checkpoint(tmp_path, algo):
    for seconds in (0, 1000):
        settings = {"log_seconds": seconds, "checkpoint_seconds": seconds + 0.1, "lr": 1e-5}
        train(steps=2400, settings=settings, algo=algo, out=tmp_path / str(seconds))
    often, seldom = (torch.load(tmp_path / name / "best.pt") for name in ("0", "1000"))
    assert 500 <= often["monitor"]["steps"] == seldom["monitor"]["steps"] < 2400
    torch.testing.assert_close(often["agent"]["policy"], seldom["agent"]["policy"], atol=0, rtol=0)


@pytest.mark.filterwarnings("always")
def test_a_run_that_made_no_update_or_saw_no_episode_end_says_so(capsys):
    flags = "--env-arg=length=999", "--algo=dqn", "--steps=300", "--workers=0"
    with warnings.catch_warnings(action="always"):
        assert main(["run", f"{TOYS}:Counter", *flags]) == 0
    out, err = capsys.readouterr()
    assert "stopped because it reached its steps" in out
    assert "made no update, since replay_start is 1,000" in err and "no episode ended" in err
