"""Every algorithm learns. Serial runs repeat bit for bit, so these tests do not depend on timing."""

import random
import signal
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from parts import gradient, weights
from torch import nn
from toys import ANSWERS, CUES, Auction, Counter, Doorway, Endless, Quiz, Recall

import asyncrl
from asyncrl.algos import A3C, PPO

POLICY_GRADIENT = ["a3c", "ppo", "impala"]
ALL = [*POLICY_GRADIENT, "nstep-q", "one-step-q", "sarsa", "dqn", "pqn"]
pytestmark = pytest.mark.filterwarnings("ignore:the setting")  # one list of settings serves every algorithm
QUICK = {"epsilon_steps": 3000, "target_steps": 200, "replay_start": 200, "replay_ratio": 4}


def train(env, algo, steps=200_000, target=None, workers=0, model=None, **settings):
    options = {"workers": workers, "seed": 1, "device": "cpu", "target_return": target, "model": model}
    result = asyncrl.run(env, algo=algo, steps=steps, settings=settings, **options)
    assert target is None or result.reached_target, result
    return result


@pytest.mark.learns
@pytest.mark.parametrize("algo", ALL)
def test_cartpole(algo):
    train("CartPole-v1", algo, 1_000_000, 475 if algo in POLICY_GRADIENT else 100)


@pytest.mark.learns
@pytest.mark.parametrize(("algo", "workers"), [("a3c", 2), ("a3c", 16), ("ppo", 2), ("impala", 3), ("nstep-q", 2)])
def test_cartpole_on_several_processes(algo, workers):
    train("CartPole-v1", algo, 3_000_000, 200 if algo in POLICY_GRADIENT else 100, workers)


@pytest.mark.learns
@pytest.mark.parametrize("algo", ["a3c", "ppo", "dqn"])
def test_catch(algo):
    train("asyncrl/Catch-v0", algo, 300_000, 0.9)


class Patience(gym.Env):
    """Any first action but the last ends the episode with 1. The last one pays `prize` after `wait` steps."""

    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, actions, wait, prize):
        self.action_space, self.wait, self.prize = gym.spaces.Discrete(actions), wait, prize

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        quits = self.t == 1 and action < self.action_space.n - 1
        reward = 1 if quits else self.prize * (self.t == self.wait)
        return np.float32([self.t / self.wait]), reward, bool(reward), False, {}


@pytest.mark.learns
@pytest.mark.parametrize(
    ("algo", "actions", "wait", "prize"), [("ppo", 2, 30, 2), ("ppo", 8, 10, 1.2), ("a3c", 4, 20, 2)]
)
def test_a_later_and_larger_reward_is_worth_the_wait(algo, actions, wait, prize):
    train(partial(Patience, actions, wait, prize), algo, 150_000, 1 + 0.7 * (prize - 1))


def learnt_values(env, algo, obs, **settings):
    small = {"gamma": 0.9, "lr": 3e-3, "lr_decay": True, "num_envs": 8, "rollout": 7, "epochs": 1, "batch_size": 32}
    return train(env, algo, 20_000, **QUICK, **small, **settings).policy.value(np.array(obs, np.float32)[:, None])


# test_losses.py checks each algorithm's bootstrap exactly. These runs check each path from an env to that.
@pytest.mark.learns
@pytest.mark.parametrize(("algo", "reuse"), [("impala", False), ("nstep-q", True)])
def test_an_endless_env_that_is_cut_is_worth_10(algo, reuse):
    assert learnt_values(partial(Endless, reuse), algo, [-0.5, 0.5]) == pytest.approx([10, 10], abs=0.3)


@pytest.mark.learns
@pytest.mark.parametrize(("algo", "lstm"), [("ppo", 0), ("dqn", 0), ("sarsa", 0), ("a3c", 8)])
def test_a_truncation_bootstraps_from_the_true_last_observation(algo, lstm):
    values = learnt_values(Doorway, algo, [-1, 1], lstm=lstm)
    assert values[0] == pytest.approx(9, abs=0.3)  # from the reset observation it would be 7.3
    assert lstm or values[1] == pytest.approx(10, abs=0.2)


@pytest.mark.learns
@pytest.mark.parametrize("algo", ["a3c", "dqn"])
def test_a_termination_does_not_bootstrap(algo):
    assert learnt_values(partial(Endless, terminates=True), algo, [0, 0.8]) == pytest.approx([4.095, 1], abs=0.2)


SPACES = [*((cue, "discrete") for cue in CUES), *(("box", answer) for answer in list(ANSWERS)[1:])]


# The three algorithms share one network, so they take the spaces in turn.
@pytest.mark.learns
@pytest.mark.parametrize(("algo", "cue", "answer"), [(POLICY_GRADIENT[n % 3], *pair) for n, pair in enumerate(SPACES)])
def test_every_kind_of_observation_and_action(algo, cue, answer):
    lr = 1e-3 if cue in ("channels-last", "dict") else 5e-3
    short = {"lr": lr, "num_envs": 16, "rollout": 4, "minibatches": 1}
    policy = train(partial(Quiz, cue, answer), algo, 400_000, 0.7 if answer == "box" else 0.97, **short).policy
    env = Quiz(cue, answer)
    for seed in range(6):
        assert env.step(policy.act(env.reset(seed=seed)[0], deterministic=True)[0])[1] > 0.7


@pytest.mark.learns
@pytest.mark.parametrize("cue", ["box", "channels-last", "dict"])
def test_sac_on_each_kind_of_observation(cue):
    small = {"hidden": 32, "convs": (4, 3, 3), "image_features": 16, "batch_size": 32, "replay_ratio": 16}
    train(partial(Quiz, cue, "box"), "sac", 20_000, 0.7, replay_start=100, lr=5e-3, temperature=0.05, **small)


@pytest.mark.learns
def test_sac_bootstraps_a_truncation_from_the_true_last_observation():
    class Dial(Doorway):
        action_space = gym.spaces.Box(-1, 1, (1,))

    small = {"hidden": 16, "batch_size": 32, "replay_ratio": 16, "replay_start": 100, "lr": 5e-3, "tau": 0.2}
    small["normalize_returns"] = False
    metrics = train(Dial, "sac", 2000, gamma=0.9, temperature=1e-4, n_step=2, log_steps=200, **small).metrics
    assert metrics["q_mean"] == pytest.approx((9 + 4 * 10) / 5, abs=0.5)  # from the reset observation it would be 8


@pytest.mark.learns
@pytest.mark.parametrize(("low", "high", "best"), [(0, 1e6, 8e5), (2e6, 5e6, 2.5e6), (20, np.inf, 55), (-9, 9, 4)])
def test_actions_far_from_zero_with_one_bound_or_of_whole_numbers(low, high, best):
    class Dial(Quiz):
        def step(self, action):
            assert self.action_space.contains(action)
            return self.show(0), -abs(action[0] / best - 1), True, False, {}

    def make():
        env = Dial()
        env.action_space = gym.spaces.Box(low, high, (1,), int if low < 0 else np.float32)
        return env

    policy = train(make, "ppo", 3000, rollout=8, lr=3e-3, minibatches=4).policy
    assert policy.act(CUES["box"][1](0))[0][0] == pytest.approx(best, rel=0.1)


@pytest.mark.learns
def test_a_dict_of_discrete_and_continuous_actions():
    class Both(Quiz):
        def __init__(self):
            super().__init__()
            self.action_space = gym.spaces.Dict(say=self.action_space, more=gym.spaces.Tuple([ANSWERS["box"][0]]))

        def step(self, action):
            assert self.action_space.contains(action)
            miss = abs(action["say"] - self.cue + 1) + np.abs(action["more"][0] - ANSWERS["box"][1](self.cue)).mean()
            return self.show(self.cue), 1 - miss, True, False, {}

    policy, env = train(Both, "ppo", target=0.6, rollout=8, lr=5e-3, minibatches=2).policy, Both()
    assert all(env.step(policy.act(env.reset(seed=seed)[0], deterministic=True)[0])[1] > 0.7 for seed in range(6))


@pytest.mark.learns
@pytest.mark.parametrize("algo", [*POLICY_GRADIENT, "pqn"])
def test_an_lstm_remembers_what_a_feed_forward_policy_cannot(algo):
    remembering = train(Recall, algo, target=0.9, lstm=16, workers=1, epsilon_steps=5_000, rollout=8, minibatches=2)
    assert algo != "ppo" or train(Recall, algo, 2 * remembering.steps).mean_return < 0.4
    env = Recall()
    for seed in range(4):
        obs, state = env.reset(seed=seed)[0], None
        for _ in range(5):
            action, state = remembering.policy.act(obs, state, deterministic=True)
            obs, reward, *_ = env.step(action)
        assert reward == 1


@pytest.mark.learns
@pytest.mark.parametrize(
    ("algo", "mask"),
    [
        ("a3c", "obs:legal"),
        ("ppo", "info:legal"),
        ("impala", "method:action_masks"),
        ("sarsa", "info:legal"),
        ("dqn", "obs:legal"),
        ("pqn", "info:legal"),
    ],
)
def test_masks_hold_in_training_and_in_the_policy(algo, mask):
    policy = train(Auction, algo, target=0.95, mask=mask, **QUICK).policy  # an illegal action would raise
    obs = {"noise": np.zeros((50, 1)), "legal": np.tile([1, 1, 0, 0], (50, 1))}
    given = {} if mask.startswith("obs") else {"mask": obs["legal"]}
    assert policy.act(obs, deterministic=False, **given)[0].max() == 1
    assert policy.act(obs, mask=np.tile([True, False, False, False], (50, 1)))[0].max() == 0
    with pytest.raises(ValueError, match="all false"):
        policy.act(obs, mask=np.zeros((50, 4)))
    if given:
        with pytest.raises(ValueError, match="pass mask="):
            policy.act(obs)
    else:
        assert policy.encoder.inputs[1](torch.tensor([[1, 0, 1, 0]])).tolist() == [[1, 0, 1, 0]]


def test_an_all_false_or_missing_mask_is_an_error():
    with pytest.raises(asyncrl.WorkerError, match=r"env 0.*all false"):
        train(partial(Auction, none_legal=True), "ppo", mask="obs:legal")
    with pytest.raises(asyncrl.WorkerError, match="Did you mean 'legal'"):
        train(Auction, "ppo", mask="obs:legl")


class Encoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.table, self.norm = nn.Embedding(int(space["more"]["cue"].n), 8).requires_grad_(False), nn.BatchNorm1d(8)

    def forward(self, obs):
        return self.norm(self.table(obs["more"]["cue"]))


@pytest.mark.learns
@pytest.mark.parametrize(("algo", "lstm"), [("a3c", 0), ("ppo", 4), ("dqn", 0)])
def test_the_users_own_encoder_with_buffers_and_frozen_weights(algo, lstm):
    policy = train(
        partial(Quiz, "dict"), algo, target=0.95, workers=2, model=Encoder, lstm=lstm, lr=0.01, **QUICK
    ).policy
    assert policy.encoder.model.norm.num_batches_tracked > 0
    assert [policy.act(CUES["dict"][1](cue), deterministic=True)[0] for cue in range(3)] == [-1, 0, 1]


@pytest.mark.parametrize("algo", ALL)
def test_a_serial_run_repeats_bit_for_bit_and_leaves_the_host_alone(algo):
    def host():
        states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return states, torch.get_num_threads(), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    before = host()
    runs = [asyncrl.run("CartPole-v1", algo=algo, steps=3000, workers=0, seed=seed, device="cpu") for seed in (1, 1, 2)]
    assert host() == before
    torch.testing.assert_close(runs[0].policy.state_dict(), runs[1].policy.state_dict(), rtol=0, atol=0)
    assert runs[0].mean_return == runs[1].mean_return != runs[2].mean_return


def test_any_seed_suits_an_env_that_seeds_numpy_with_it():
    class Legacy(Quiz):
        def reset(self, *, seed=None, options=None):
            np.random.RandomState(seed)
            return super().reset(seed=seed)

    assert asyncrl.run(Legacy, steps=1, seed=2**40, workers=0).episodes > 0


def test_ppos_lag_is_bounded_and_reported():
    metrics = train("CartPole-v1", "ppo", 10_000, workers=2, epochs=3, minibatches=2).metrics
    assert 0 < metrics["lag"] < metrics["max_lag"] == 3 * 2


def test_on_policy_acts_with_the_weights_that_learning_starts_from():
    class Checking(PPO):
        def prepare(self, batch, last_values):
            extras, stats = super().prepare(batch, last_values)
            gaps.append((extras["prox_log_probs"] - batch.extras["log_probs"]).abs().max())
            return extras, stats

    for on_policy in (False, True):
        gaps = []
        train("CartPole-v1", Checking, 4000, on_policy=on_policy, normalize_obs=False)
        assert (max(gaps) < 1e-5) == on_policy


def test_more_workers_change_nothing_about_what_a_trainer_learns():
    """Each worker's envs are split between two groups, so these counts give the same columns, and the same bits."""

    def learnt(workers):
        result = train(partial(Counter, 7), "ppo", 4000, workers=workers)
        return result.settings | {"workers": 0}, result.mean_return, result.policy.state_dict()

    (settings, score, few), (same_settings, same_score, many) = learnt(1), learnt(16)
    assert settings == same_settings and score == pytest.approx(same_score, abs=0.5) and score > 10
    torch.testing.assert_close(few, many, rtol=0, atol=0)


@pytest.mark.parametrize("ratio", [0.5, 20])
def test_the_replay_ratio_holds_whichever_side_is_slower(ratio):
    result = train("CartPole-v1", "dqn", 6000, workers=1, replay_ratio=ratio, priority_alpha=0.6)
    assert result.metrics["replay_ratio"] == pytest.approx(ratio, rel=0.06)


def test_the_papers_preset_has_its_network_and_its_first_update():
    class Checking(A3C):
        def step(self, batch, policy_losses, errors, entropies, outputs):
            loss = (policy_losses + 0.5 * errors.square()).sum() - 0.01 * entropies.sum()
            grad, before = gradient(loss, self.policy), weights(self.policy)
            stats = super().step(batch, policy_losses, errors, entropies, outputs)
            steps.append((batch.rewards.shape, grad * min(40 / grad.norm(), 1), before - weights(self.policy)))
            return stats

    steps = []
    policy = train("PongNoFrameskip-v4", Checking, 10, preset="paper").policy
    shapes = [tuple(param.shape) for param in policy.parameters() if param.ndim > 1]
    assert shapes == [(16, 4, 8, 8), (32, 16, 4, 4), (256, 32 * 9 * 9), (6, 256), (1, 256)]
    (shape, grad, change), (_, _, last) = steps
    torch.testing.assert_close(change, 7e-4 * grad / (0.01 * grad**2 + 0.1).sqrt(), atol=1e-7, rtol=1e-3)
    assert shape == (5, 1) and change.abs().max() > 1e-5 and last.any()


@pytest.mark.learns
def test_hogwild_in_a_host_that_has_started_cuda(monkeypatch):
    class Fresh(A3C):
        def learn(self, rollout):
            assert "pytest" not in sys.modules, "forked from the host"
            return super().learn(rollout)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    train(Quiz, Fresh, target=0.95, workers=1)
