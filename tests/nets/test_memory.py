"""A memory, built in or the user's, learns from sequences exactly as it acted on their steps."""

import runpy

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from parts import algorithm
from support import ROOT
from torch import nn
from toy_games import Nim, Relay, Signal
from toys import Counter, Quiz

import asyncrl
from asyncrl.algos import DQN, PPO
from asyncrl.nets.inference import plan_inference

pytestmark = pytest.mark.filterwarnings("ignore:the setting")
EXAMPLE = ROOT / "examples" / "memories.py"
GRU, Transformer = map(runpy.run_path(str(EXAMPLE)).get, ("GRU", "Transformer"))
SMALL = {"num_envs": 2, "rollout": 8, "replay_start": 20, "batch_size": 16, "replay_ratio": 2}


class Tally(nn.Module):
    """Gives the steps of its episode, counted from 5, and the largest of its first numbers, from -inf."""

    def __init__(self, space):
        super().__init__()

    def initial_state(self):
        return {"steps": torch.tensor(5), "best": (torch.full((1,), -torch.inf),)}

    def forward(self, obs, state, first):
        steps, (best,), outputs = state["steps"], state["best"], []
        assert steps.dtype is torch.int64
        for x, begins in zip(obs["heap"][..., None] if isinstance(obs, dict) else obs, first, strict=True):
            steps = torch.where(begins, 5, steps) + 1
            best = torch.where(begins[:, None], x[:, :1], best.maximum(x[:, :1]))
            outputs.append(torch.cat([steps[:, None], best], 1).float())
        return torch.stack(outputs), {"best": (best,), "steps": steps}


def test_a_state_starts_from_its_first_value_and_keeps_its_dtypes():
    policy, state, found = algorithm("ppo", model=Tally).policy, None, []
    for x in (-3.0, -1.0, -2.0):
        features, state = policy.features([torch.full((1, 3), x)], torch.zeros(1, 3) if state is None else state)
        found += features.tolist()
    assert found == [[6, -3], [7, -1], [8, -1]]


@pytest.mark.parametrize("absent", [0, 0.4])
@pytest.mark.parametrize("options", [{"lstm": 5}, {"model": GRU}, {"model": Transformer}, {"model": Tally}])
def test_a_whole_sequence_equals_its_steps_in_turn(options, absent):
    policy, length = algorithm("ppo", **options).policy, 40
    obs, first, present = torch.randn(length, 3, 3), torch.rand(length, 3) < 0.05, torch.rand(length, 3) >= absent
    for t in range(1, length):  # An absent slot waits with its move.
        obs[t], first[t] = (
            obs[t].where(present[t - 1, :, None], obs[t - 1]),
            first[t].where(present[t - 1], first[t - 1]),
        )
    start = state = policy.features([torch.randn(3, 3)], torch.zeros(3, policy.state_size))[1]
    steps = []
    for t in range(length):
        state = state * ~first[t, :, None]
        features, after = policy.features([obs[t]], state)
        steps.append(features)
        state = after.where(present[t, :, None], state)
    whole, last = policy.features([obs], start, first, present if absent else None)
    torch.testing.assert_close(whole, torch.cat(steps), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(last, None if absent else state, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("env", "workers"), [(Counter, 1), (Nim, 0), (Relay, 0)])
def test_a_rollout_is_learnt_from_with_the_probabilities_that_acted(env, workers):
    class Checking(PPO):
        def learn(self, rollout):
            gaps = rollout.log_prob_and_entropy(self.policy)[0] - rollout.extras["log_probs"]
            return {"gap": rollout.mean(gaps.abs()), "spread": rollout.extras["log_probs"].std()}

    settings = SMALL | {"normalize_obs": False, "log_steps": 1000}
    metrics = asyncrl.run(
        env, algo=Checking, model=Tally, steps=100, workers=workers, seed=1, settings=settings
    ).metrics
    assert metrics["gap"] < 1e-6 and metrics["spread"] > 1e-3


@pytest.mark.parametrize("algo", ["ppo", "impala", "a3c", "dqn", "pqn", "sarsa", "sac"])
def test_each_algorithm_trains_resumes_and_evaluates_a_memory_of_ones_own(tmp_path, algo):
    env = "Pendulum-v1" if algo == "sac" else "CartPole-v1"
    options = {"model": f"{EXAMPLE}:GRU", "workers": int(algo == "a3c")}
    first = asyncrl.run(env, algo=algo, steps=64, seed=1, settings=SMALL, out=tmp_path, **options)
    second = asyncrl.run(resume=tmp_path, steps=first.steps + 96, **options).policy
    assert not torch.equal(first.policy.network.cell.weight_hh, second.network.cell.weight_hh)
    assert asyncrl.evaluate(second, episodes=1, max_episode_steps=5, **options)["mean_length"] == 5


@pytest.mark.parametrize("settings", [{"learners": 2, "num_envs": 5}, {"workers": 2, "pace": "own"}])
def test_it_plays_against_its_snapshots_and_as_a_fixed_player_in_other_layouts(tmp_path, settings):
    settings = SMALL | {"pool": 2, "pool_share": 0.5, "epochs": 1} | settings
    result = asyncrl.run(Signal, model=GRU, steps=200, seed=1, settings=settings, out=tmp_path)
    assert result.metrics["caller/grad_norm"] > 0 and 0 <= result.metrics["win_rate"] <= 1
    players = {"caller": result.policies["caller"]}
    assert asyncrl.evaluate(tmp_path, env=Signal, model=GRU, players=players, episodes=3, workers=0)["games"] == 3


def test_an_export_carries_the_state_of_a_transformer(tmp_path):
    policy = algorithm("ppo", actions=spaces.Box(-9, 9, (2,)), model=lambda space: Transformer(space, 8, 3, 2)).policy
    asyncrl.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    ours, theirs = None, np.zeros((2, policy.state_size), np.float32)
    for obs in np.random.default_rng(0).normal(size=(6, 2, 3)).astype(np.float32):
        wanted, ours = policy.act(obs, ours)
        found, theirs = session.run(["action", "next_state"], {"obs": obs, "state": theirs})
        assert found == pytest.approx(wanted, abs=1e-3)


def test_a_network_of_ones_own_may_keep_a_state():
    class Own(asyncrl.Algorithm):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.policy = context.policy("q", Tally(None))

    policy = algorithm(Own).policy
    state = policy.act(np.full(3, 9.0))[1]
    assert policy.q_values(np.zeros(3), state).tolist() == [7, 9]


class Unaware(GRU):
    def forward(self, obs, state, first):
        return super().forward(obs, state, torch.zeros_like(first))


class Forgetful(GRU):
    def forward(self, obs, state, first):
        return super().forward(obs, state, first)[0], state[:, :2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Unaware}, r"Where first\[t\] is true"),
        ({"model": Forgetful}, r"returned one with \[\(2, 2\)\]"),
        ({"model": GRU, "settings": {"lstm": 4}}, "leave out lstm"),
        ({"model": GRU, "algo": type("Plain", (PPO,), {"recurrent": False})}, "an algorithm that takes lstm"),
    ],
)
def test_a_memory_that_would_go_wrong_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        asyncrl.run(Quiz, steps=1, workers=0, **options)


@pytest.mark.parametrize(("length", "slots", "size"), [(1, 1, 1), (9, 8, 7), (3, 4, 16), (32, 20, 64)])
def test_the_native_lstm_equals_torchs_cell_up_to_second_derivatives(length, slots, size, one_thread):
    lstm, cell = algorithm("ppo", lstm=size, native=True).policy.lstm, nn.LSTMCell(3, size)
    cell.load_state_dict(lstm.state_dict())
    x, start = torch.randn(length, slots, 3, requires_grad=True), torch.randn(slots, 2 * size, requires_grad=True)
    first, weights = torch.rand(length, slots) < 0.2, torch.randn(length, slots, size)

    def by_cell(x, state, first):
        outputs = []
        for t in range(length):
            state = torch.cat(cell(x[t], (state * ~first[t, :, None]).chunk(2, 1)), 1)
            outputs.append(state[:, :size])
        return torch.stack(outputs), state

    results = []
    for function, module in ((lstm, lstm), (by_cell, cell)):
        inputs = [x, start, *module.parameters()]
        outputs, last = function(x, start, first)
        loss = (outputs * weights).sum() + last.square().sum()
        grads = torch.autograd.grad(loss, inputs, retain_graph=True)
        slope = torch.autograd.grad(loss, x, create_graph=True)[0]
        results.append([outputs, last, grads, torch.autograd.grad(slope.square().sum(), inputs)])
    assert results[0][0].grad_fn.next_functions[0][0].name() == "PassBackward"
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (2, 20, 20), np.uint8)])
@torch.no_grad()
def test_acting_on_the_kernel_gives_torchs_outputs_and_state(space):
    fast, plain = (algorithm("dqn", space, lstm=6, native=native).policy for native in (True, False))
    for policy in (fast, plain):
        policy.predict(obs := [torch.tensor(np.array([space.sample()] * 5))], state := torch.randn(5, 12))
        policy.lstm.weight_hh.mul_(2)
    assert plan_inference(fast)
    torch.testing.assert_close(fast.predict(obs, state), plain.predict(obs, state), atol=1e-3, rtol=1e-4)


def test_a_replayed_sequence_starts_from_a_state_that_the_present_weights_have_renewed(tmp_path):
    class Summing(Tally):
        gain = 1

        def initial_state(self):
            return torch.zeros(1)

        def forward(self, obs, state, first):
            sums = [state := state * ~begins[:, None] + Summing.gain for begins in first]
            return torch.stack(sums), state

    class Checking(DQN):
        def learn(self, rollout):
            Summing.gain = 100  # Each step has added 1 to the stored states.
            for batch in self.replay.sequences(6):
                steps, sums = batch.obs[0][0, :, 1], batch.features(self.policy).view(7, -1)[0]
                seen.update(zip(steps.tolist(), (sums - 100).tolist(), strict=True))
            Summing.gain = 1

    options = {"algo": Checking, "model": Summing, "env_kwargs": {"length": 7, "ending": "truncated"}, "workers": 0}
    settings = SMALL | {"replay_ratio": 40, "on_policy": True, "replay_size": 1000}
    for more in ({"steps": 96, "out": tmp_path, "settings": settings, "seed": 1}, {"steps": 112, "resume": tmp_path}):
        seen = set()
        asyncrl.run(Counter, **options, **more)
        # Up to three steps are renewed. A slot's first steps of a run have too few before them, and keep their state.
        assert seen - {(1, 1), (2, 2)} == {(0, 0), (1, 100), (2, 200), (3, 300), (4, 301), (5, 302), (6, 303)}
