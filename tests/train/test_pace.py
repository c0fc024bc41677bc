"""Training on envs that wait, each at its own pace."""

import os
import signal
import time
import tomllib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from parts import weights
from slow_envs import Clock, Paid, assert_consecutive, assert_transitions
from toy_games import Signal
from toys import Counter, Recall

import asyncrl
from asyncrl.algos import PPO
from asyncrl.sampler.timing import Call, Calls

pytestmark = pytest.mark.filterwarnings("ignore:the setting")
SMALL = {"num_envs": 4, "rollout": 4, "hidden": 8, "epochs": 1, "minibatches": 2, "log_seconds": 0}
OWN = SMALL | {"pace": "own"}
UNEVEN = [partial(Clock, seconds) for seconds in (0.0001, 0.0001, 0.001, 0.002)]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("reset", "steps", "waits", "uneven"),
    [
        ((0, 0), [(1e-5, 0)] * 8, False, False),
        ((0, 0), [(1e-5, 0.5)] + [(1e-5, 0)] * 7, False, False),  # The first step may load things.
        ((0, 0), [(1e-5, 0.01)] * 8, True, False),
        ((0, 0), [(1e-5, 0.001), (1e-5, 0.009)] * 4, True, True),
        ((0, 0), ([(1e-5, 0)] * 19 + [(1e-5, 0.02)]) * 3, True, True),
        ((0, 0), [(1e-5, 0)] * 30 + [(1e-5, 0.02)], False, False),  # It may have read a file.
        ((0, 0.3), [(1e-5, 0.002)] * 8, True, True),
        ((0, 0.3), [(1e-5, 0)] * 8, True, True),
        ((0, 0), [(0.004, 0), (0.008, 0)] * 4, False, False),
        ((0.5, 0), [(0.004, 0)] * 8, False, True),
    ],
)
def test_an_envs_calls_show_whether_it_waits_and_would_hold_others_up(reset, steps, waits, uneven):
    timing = Calls([Call(*reset)], [Call(*step) for step in steps]).judged()
    assert (timing.waits, bool(timing.unevenness)) == (waits, uneven)


@pytest.mark.quick
def test_cold_caches_do_not_change_what_a_step_counts_as():
    def step(microseconds):
        return Calls([Call(0, 0)], [Call(microseconds * 1e-6, 0)] * 8).judged().step

    assert step(0) == step(30) == step(90) < step(150) == step(300) < step(900) == pytest.approx(1e-3)


@pytest.mark.parametrize("algo", ["ppo", "dqn", "a3c"])
def test_an_env_that_waits_unevenly_gets_a_worker_and_its_own_pace_and_a_resume_keeps_them(algo, tmp_path, told):
    env = [Counter, partial(Waiting, 0.06)]
    first = asyncrl.run(env, algo=algo, steps=32, settings=SMALL, out=tmp_path)
    assert (
        "4 env workers, each env at its own pace (the envs wait" in (said := told.text)
        and "own pace (a reset takes" in said
    )
    again = asyncrl.run([Counter, Counter], resume=tmp_path, steps=64)
    assert [(x.settings["pace"], x.settings["workers"]) for x in (first, again)] == [("own", 4)] * 2


class Waiting(Counter):
    def __init__(self, reset_seconds=0.0, step_seconds=0.0, stall_at=None):
        super().__init__(length=50)
        self.reset_seconds, self.step_seconds, self.steps_to_stall = reset_seconds, step_seconds, stall_at or -1

    def reset(self, **kwargs):
        time.sleep(self.reset_seconds)
        return super().reset(**kwargs)

    def step(self, action):
        self.steps_to_stall -= 1
        time.sleep(self.step_seconds + 1.5 * (self.steps_to_stall == 0))
        return super().step(action)


class Napping(Counter):
    """Sleeps briefly in one step of five, or else in its resets alone."""

    def __init__(self, in_resets):
        super().__init__()
        self.in_resets = in_resets

    def reset(self, **kwargs):
        if self.in_resets:
            time.sleep(0.01)
        return super().reset(**kwargs)

    def step(self, action):
        result = super().step(action)
        if (result[2] or result[3]) and not self.in_resets:
            time.sleep(0.005)
        return result


@pytest.mark.parametrize("in_resets", [False, True])
def test_an_env_that_waits_in_a_few_calls_only_is_found_out(in_resets):
    settings = asyncrl.run(partial(Napping, in_resets), steps=1, settings=SMALL).settings
    assert (settings["pace"], settings["workers"]) == ("own", 4)


def test_envs_that_compute_step_together_as_they_always_have():
    settings = asyncrl.run("CartPole-v1", algo="dqn", steps=1).settings
    assert settings["pace"] == "together" and settings["workers"] < settings["num_envs"]


def test_envs_that_wait_evenly_step_together_so_a_seed_repeats_them():
    runs = [asyncrl.run(partial(Waiting, 0, 0.03), steps=32, seed=1, settings=SMALL) for _ in range(2)]
    assert [(run.settings["pace"], run.settings["workers"]) for run in runs] == [("together", 4)] * 2
    assert torch.equal(*(weights(run.policy) for run in runs))


def test_envs_that_looked_even_are_freed_once_one_has_held_the_others_up(tmp_path, told):
    envs = [partial(Waiting, 0, 0.03), partial(Waiting, 0, 0.03, stall_at=3)]
    result = asyncrl.run(envs, steps=32, settings=SMALL | {"num_envs": 2}, out=tmp_path)
    assert "own pace from step 8" in told.text
    assert result.settings["pace"] == tomllib.loads((tmp_path / "settings.toml").read_text())["pace"] == "own"


class Keeping(PPO):
    """Keeps every rollout, and has a replay memory beside."""

    needs_next_obs = True

    def __init__(self, config, context):
        super().__init__(config, context)
        self.replay, self.rollouts = context.replay(), []
        Keeping.made = self

    def learn(self, rollout):
        self.rollouts.append(rollout)
        self.sample = next(self.replay.batches(), None)
        self.memory = self.replay.state()
        return super().learn(rollout)


def columns(x):
    return x.transpose(0, 1).flatten(0, 1).numpy()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_every_transition_is_right_and_comes_once_while_a_worker_is_replaced(fault):
    def callback(row, run):
        if row["steps"] == 64:
            os.kill(run.call("pid")[2], fault)
        lives.update(Keeping.made.rollouts[-1].obs[0][0, :, 0].tolist())
        return len(lives) == 5

    lives = set()
    settings = OWN | {"max_restarts": 1, "stall_limit": 1, "normalize_returns": False, "replay_start": 1, "n_step": 2}
    settings |= {"batch_size": 500, "replay_ratio": 100, "gamma": 0.5}
    result = asyncrl.run(UNEVEN, algo=Keeping, steps=10**9, settings=settings, callback=callback)
    steps, rollouts = [], Keeping.made.rollouts
    for each in rollouts:
        parts = each.obs[0], each.actions[..., 0], each.rewards, each.next_obs[0], each.discounts == 0
        steps += assert_transitions(*map(columns, parts))
    assert_consecutive(steps)
    assert result.metrics["restarts"] == 1 and len(steps) == result.steps - 16  # The last is not learnt.
    assert sum(2 not in each.slot_ids for each in rollouts[5:]) > 1  # The others went on.

    memory, sample = Keeping.made.memory, Keeping.made.sample
    frames = memory["frames/obs[0]"][memory["books/frames"]].numpy()
    stored = frames[:, 0], memory["records/actions"][:, 0].numpy(), memory["books/rewards"].numpy(), frames[:, 1]
    assert sorted(assert_transitions(*stored, memory["books/endings"].numpy() == 1)) == sorted(steps)
    now, ahead = (x[0][sample.discounts == 0.25] for x in (sample.obs, sample.next_obs))
    assert len(now) > 100 and torch.equal(ahead[:, :3], now[:, :3] + torch.tensor([0, 0, 2]))


def test_recurrent_states_and_running_returns_follow_the_slot():
    settings = OWN | {"lstm": 4, "lr": 0, "normalize_obs": False, "gamma": 0.5}
    policy = asyncrl.run(UNEVEN, algo=Keeping, steps=480, settings=settings).policy
    states, returns, seen = {}, {}, []
    for each in Keeping.made.rollouts:
        for column, slot in enumerate(each.slot_ids.tolist()):
            first, obs = each.first[:, column, None], [each.obs[0][:, column, None]]
            state = states.get(slot, torch.zeros(1, policy.state_size)) * ~first[0]
            torch.testing.assert_close(each.state[column], state[0])
            states[slot] = policy.features(obs, state, first)[1].detach()
            for t, action in zip(obs[0][:, 0, 2].tolist(), each.actions[:, column, 0].tolist(), strict=True):
                returns[slot] = 10 * (t + 1) + action + (0.5 * returns[slot] if t else 0)
                seen.append(returns[slot])
    assert any(len(set(each.slot_ids.tolist())) < 4 for each in Keeping.made.rollouts)
    normalizer = policy.reward_normalizer
    assert (normalizer.mean.item(), normalizer.var.item()) == pytest.approx((np.mean(seen), np.var(seen)))


@pytest.mark.parametrize("on_policy", [False, True])
def test_each_sample_keeps_its_version_and_on_policy_has_no_lag(on_policy):
    result = asyncrl.run(UNEVEN, algo=Keeping, steps=320, settings=OWN | {"on_policy": on_policy})
    lags = torch.stack([2 * index - each.versions for index, each in enumerate(Keeping.made.rollouts)])
    assert lags.min() >= 0 and (lags.max() == 0) == on_policy
    plain = asyncrl.run(UNEVEN, steps=320, settings=OWN | {"on_policy": on_policy})
    assert (plain.metrics["max_lag"] == 0) == on_policy and result.steps == 320


def test_the_mean_return_does_not_lean_towards_the_fast_envs():
    means = []
    envs = [partial(Paid, 0.0001, 1.0), partial(Paid, 0.004)]
    result = asyncrl.run(envs, steps=480, settings=OWN, callback=lambda row: means.append(row["mean_return"]))
    assert result.policy.encoder.inputs[0].mean > 0.55  # The fast ones are still within their lead.
    assert means[-1] is not None and all(abs(mean - 0.5) < 0.03 for mean in means if mean is not None)


class SlowSignal(Signal):
    def step(self, actions):
        time.sleep(0.002 * np.random.random() ** 4)
        return super().step(actions)


@pytest.mark.parametrize("pool", [0, 2])
def test_teams_go_at_their_own_pace(pool):
    env = partial(SlowSignal, wage=2, masked=True)
    result = asyncrl.run(env, steps=900, settings=OWN | {"pool": pool, "lstm": 4})
    assert result.metrics["caller/mean_return"] == 6 and set(result.policies) == {"caller", "runner"}


def test_an_evaluation_a_checkpoint_and_an_interrupt_do_not_wait_for_a_straggler(tmp_path):
    def callback(row, run):
        if row["steps"] == 16:
            run.set_attr("stall", [1000, 0, 0, 0])
        if row["steps"] == 320:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        asyncrl.run(Clock, settings=OWN, out=tmp_path, callback=callback)
    assert torch.load(tmp_path / "latest.pt")["monitor"]["steps"] == 320

    asyncrl.run(Counter, steps=16, settings=OWN, out=tmp_path / "counter")
    paced = asyncrl.evaluate(tmp_path / "counter", env=[Counter, partial(Waiting, 0, 0.002)], episodes=16)
    assert (paced["episodes"], paced["mean_length"]) == (16, (5 + 50) / 2)


def normalized():
    return gym.wrappers.NormalizeObservation(Clock())


def test_a_normalising_wrappers_statistics_are_shared_with_no_wait(tmp_path):
    def callback(row, run):
        if row["steps"] == 16:
            run.set_attr("stall", [1000, 0, 0, 0])
        return run.policy.state_dict()["env_obs_rms0_4"][0] > 300

    assert asyncrl.run(normalized, settings=OWN, callback=callback).stop_reason == "callback"


@pytest.mark.learns
def test_a_memory_is_learnt_at_the_envs_own_pace():
    class SlowRecall(Recall):
        def step(self, action):
            time.sleep(0.003 * (self.np_random.random() < 0.03))
            return super().step(action)

    settings = {"pace": "own", "lstm": 16, "num_envs": 8, "rollout": 16, "lr": 3e-3, "gamma": 0.9}
    assert asyncrl.run(SlowRecall, steps=40_000, seed=1, target_return=0.8, settings=settings).reached_target
