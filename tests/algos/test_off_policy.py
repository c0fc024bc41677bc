"""`dqn` and `sac` with an LSTM, SAC's native updates, and the example of hindsight replay."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from parts import BOX, PLAIN_STEP, algorithm, weights
from support import ROOT
from toy_games import Nim
from toys import CUES, Auction, Quiz, Recall

import asyncrl
from asyncrl.algos import DQN, Transitions
from asyncrl.algos.sac.fused import SoftUpdate

SMALL = {"hidden": 16, "replay_start": 100, "batch_size": 64, "replay_ratio": 8, "lr": 1e-2}


def train(env, algo, steps, settings, **options):
    return asyncrl.run(env, algo=algo, steps=steps, workers=0, seed=1, settings=SMALL | settings, **options)


@pytest.mark.learns
def test_dqn_with_an_lstm_recalls_a_cue_and_resumes_with_its_memory(tmp_path):
    settings = {"lstm": 8, "sequence": 8, "epsilon_steps": 1000, "target_steps": 100, "save_replay": True, "rollout": 4}
    train(Recall, "dqn", 1500, settings, out=tmp_path)
    assert asyncrl.run(Recall, steps=1600, resume=tmp_path).metrics["q_loss"] > 0
    assert asyncrl.evaluate(tmp_path, env=Recall, checkpoint="latest", episodes=20)["mean_return"] == 1


@pytest.mark.learns
def test_sac_with_an_lstm_recalls_a_cue():
    def make():
        return gym.wrappers.TransformAction(Recall(), lambda x: int(x[0] > 0), gym.spaces.Box(-1, 1, (1,)))

    settings = {"lstm": 8, "sequence": 8, "num_envs": 4, "optimizer": "adam", "temperature": 0.2}
    policy = train(make, "sac", 3000, settings).policy
    state = None
    for obs in [[[-1, 0], [1, 0]], *[[[0, 0]] * 2] * 3, [[0, 1]] * 2]:
        actions, state = policy.act(np.float32(obs), state)
    assert actions[0, 0] < 0 < actions[1, 0]


def test_a_replayed_sequence_has_its_masks_and_the_state_that_acted():
    class Frozen(DQN):
        def act(self, obs, state):
            return *super().act(obs, state)[:2], {"q": self.policy.predict(obs, state)[0]}

        def learn(self, rollout):
            assert set(rollout.extras) == {"q"}
            for batch in self.replay.sequences(6):
                q = self.policy.outputs(batch.features(self.policy), batch.obs).view(batch.extras["q"].shape)
                torch.testing.assert_close(q[batch.present], batch.extras["q"][batch.present])
                yield self.update(batch)[0]

    settings = {"lstm": 4, "mask": "info:legal", "lr": 0, "normalize_obs": False, "replay_ratio": 1}
    assert 0 < train(Auction, Frozen, 500, settings).metrics["q_loss"] < 10


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layer_norm": True, "pessimism": 0.4, "action_scale": 3},
        {"value_bins": 20, "normalize_returns": True},
    ],
)
def test_sacs_native_updates_equal_torchs(options, one_thread):
    def update(native):
        settings = {"hidden": (8, 5), "activation": "relu", "policy_delay": 2, **options}
        made = algorithm("sac", BOX, BOX, native=native, **settings, **PLAIN_STEP | {"lr": 1e5})
        obs, actions, next_obs = torch.randn(3, 20, 3)
        rewards, discounts, importance = torch.rand(3, 20)
        batch = Transitions([obs], actions.tanh(), rewards, discounts, [next_obs], importance)
        return [made.update(batch) for _ in range(3)], weights(made)

    with mock.patch.object(SoftUpdate, "update", autospec=True, side_effect=SoftUpdate.update) as twin:
        found = update(True)
    assert twin.call_count == 3
    assert ["policy_loss" in stats for stats, _ in found[0]] == [True, False, True]
    torch.testing.assert_close(found, update(False), atol=1e-4, rtol=1e-3)


def test_soap_moves_one_critic_without_the_other_and_has_axes_for_each():
    made = algorithm("sac", BOX, BOX, hidden=(8,), optimizer="soap")
    optimizer, weight = made.critic_optimizer, made.critics.heads.weights[0]
    before = weight.detach().clone()
    for updates in range(1, 4):
        optimizer.step((weight[0] * torch.randn(6, 8)).sum())
        optimizer.refresh(updates)
    assert (weight[0] != before[0]).all() and torch.equal(weight[1], before[1])
    assert [len(x) for name, x in optimizer.state.items() if name.startswith("axes")] == [6, 8, 6, 8, 8, 8]


def test_soap_outputs_limits_the_outputs_of_an_ensembles_layers_too():
    state = algorithm("sac", BOX, BOX, hidden=(8,), optimizer="soap", soap_outputs=7).critic_optimizer.state
    assert [len(x) for name, x in state.items() if name.startswith("axes")] == [6, 6, 8, 8]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"value_bins": 3}, "0 or at least 16"), ({"value_bins": 32, "normalize_returns": False}, "needs normalize_ret")],
)
def test_a_histogram_that_cannot_hold_the_values_is_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        algorithm("sac", BOX, BOX, **settings)


@pytest.mark.parametrize("algo", ["sac", "ppo"])
@pytest.mark.parametrize(("length", "terminates", "span"), [(7, True, 7), (7, False, 400), (70, False, 70)])
def test_normalised_values_stay_near_1_however_soon_a_time_limit_comes(algo, length, terminates, span):
    class Brief(Quiz):
        steps = 0

        def step(self, action):
            self.steps += 1
            ends = self.steps % length == 0
            return self.show(0), 1.0, ends and terminates, ends and not terminates, {}

    settings = {"num_envs": 1, "rollout": 20} | ({"replay_start": 1000} if algo == "sac" else {})
    scale = train(lambda: Brief(answer="box"), algo, 400, settings).policy.reward_normalizer.scale.item()
    returns = (1 - 0.99 ** (1 + np.arange(400) % span)) / 0.01
    assert scale == pytest.approx(np.mean(returns**2) ** -0.5, rel=1e-3)
    assert scale * (length if terminates else 100) < 3.5


@pytest.mark.learns
def test_hindsight_learns_to_flip_bits():
    path, settings = (
        ROOT / "examples" / "her.py",
        {"hidden": 64, "epsilon_steps": 1000, "lr": 5e-3, "target_steps": 200},
    )
    result = train(f"{path}:BitFlip", f"{path}:HER", 9000, settings, env_kwargs={"bits": 6}, target_return=0.8)
    assert result.mean_return >= 0.8


def test_teams_replay_sequences_and_keep_them_for_a_resume(tmp_path):
    settings = {"teams": {"a": ["first"], "b": ["second"]}, "lstm": 4, "save_replay": True, "replay_ratio": 2}
    train(Nim, "dqn", 800, settings | {"num_envs": 4, "replay_start": 200}, out=tmp_path)
    metrics = asyncrl.run(Nim, steps=1000, resume=tmp_path).metrics
    assert metrics["a/q_loss"] > 0 and metrics["b/q_loss"] > 0


@pytest.mark.parametrize("algo", ["dqn", "pqn", "nstep-q"])
def test_a_fine_tuned_policy_explores_at_its_final_epsilon_unless_told_otherwise(algo, tmp_path):
    class Watched(Quiz):
        def step(self, action):
            taken.append((self.cue, int(action)))
            return super().step(action)

    def strays(steps=128, **options):
        taken.clear()
        settings = {"epsilon": 0, "lr": 0, "num_envs": 4, "rollout": 8} | options.pop("settings", {})
        result = asyncrl.run(Watched, algo=algo, steps=steps, workers=0, seed=1, settings=settings, **options)
        best = [result.policy.act(CUES["box"][1](cue))[0] for cue in range(3)]
        return sum(action != best[cue] for cue, action in taken[-128:])

    taken, start = [], tmp_path / "start"
    assert strays(out=start) > 60
    assert strays(init=start, out=tmp_path / "tuned") == strays(256, resume=tmp_path / "tuned") == 0
    assert strays(init=start, settings={"epsilon_steps": 10_000}) > 60
    assert strays(settings={"epsilon_steps": 1, "normalize_obs": False}) == 0
