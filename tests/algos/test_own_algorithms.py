"""The user's own algorithms, models and settings, and what a run hands to an algorithm."""

import json
import warnings
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import ROOT, TOYS, python
from toy_games import Counters, Nim, Relay
from toys import Counter, Quiz

import asyncrl
from asyncrl.algos import A3C, BUILT_IN, PPO, setting
from asyncrl.runs.metrics import read_metrics

TD3 = f"{ROOT}/examples/td3.py:TD3"
OWN = """
import torch
from asyncrl.algos import A3C

class Own(A3C):
    def learn(self, rollout):
        return super().learn(rollout) | {"reward": rollout.rewards.mean()}

def encoder(space):
    return torch.nn.Linear(space.shape[0], 5)
"""


class Watcher(asyncrl.Algorithm):
    """Learns nothing, and keeps what it is given."""

    seen: ClassVar[list] = []

    def __init__(self, config, context):
        super().__init__(config, context)
        self.policy = context.policy()
        self.seen.clear()

    def learn(self, rollout):
        self.seen.append(rollout)


class Sampler(Watcher):
    def __init__(self, config, context):
        super().__init__(config, context)
        self.replay = context.replay()

    def learn(self, rollout):
        self.seen.extend(self.replay.batches())


def watch(env, algo=Watcher, steps=600, workers=0, **settings):
    asyncrl.run(env, algo=algo, steps=steps, workers=workers, seed=0, settings={"normalize_returns": False, **settings})
    return Watcher.seen


@pytest.mark.learns
def test_td3_learns_pendulum_resumes_and_evaluates(tmp_path):
    small = {"hidden": (64, 64), "replay_ratio": 64, "tau": 0.02, "lr": 2e-3, "save_replay": False}
    asyncrl.run("Pendulum-v1", algo=TD3, steps=9000, workers=0, seed=1, settings=small, out=tmp_path)
    saved = torch.load(tmp_path / "latest.pt")["agent"]
    result = asyncrl.run(resume=tmp_path, steps=9100)  # too few steps to learn again
    after = torch.load(tmp_path / "latest.pt")["agent"]
    for part, name in (("optimizer", "1/mean"), ("tallies", "target_critics.module.heads.weights.0")):
        assert saved[part][name].any() and torch.equal(after[part][name], saved[part][name])
    assert result.settings["tau"] == 0.02
    assert asyncrl.evaluate(tmp_path, episodes=8)["mean_return"] > -300


@pytest.mark.learns
def test_a_subclass_changes_the_loss_and_has_settings_of_its_own(tmp_path):
    class Unclipped(PPO):
        @dataclass(frozen=True)
        class Config(PPO.Config):
            sign: float = setting(1.0, "of the advantages", -1, 1)
            num_envs: int = 8

        def policy_loss(self, ratios, advantages):
            return -self.config.sign * ratios * advantages

    train = partial(asyncrl.run, Quiz, algo=Unclipped, steps=4000, workers=0, seed=1)
    assert train(settings={"sign": -1}).mean_return < 0 < 0.9 < (result := train(out=tmp_path)).mean_return
    assert result.settings["num_envs"] == 8
    assert asyncrl.evaluate(tmp_path, env=Quiz, deterministic=True)["mean_return"] == 1
    assert "pass it again as algo=" in python(
        f"import asyncrl\ntry: asyncrl.run(resume='{tmp_path}')\nexcept ValueError as error: print(error)"
    )
    with pytest.raises(ValueError, match="sign must be a number from -1 up to 1"):
        train(settings={"sign": 2})
    with pytest.raises(ValueError, match="unknown setting 'sign'"):
        train(algo="ppo", settings={"sign": 1})


def test_a_folder_remembers_the_users_files_also_in_a_fresh_interpreter(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        result = asyncrl.run("CartPole-v1", algo="own.py:Own", model="own.py:encoder", steps=1, workers=1, out="run")
    assert result.metrics["reward"] > 0
    monkeypatch.chdir(ROOT)
    assert asyncrl.load(tmp_path / "run").value(np.ones(4)) == result.policy.value(np.ones(4))
    assert "reward" in asyncrl.run(resume=tmp_path / "run", steps=3000, workers=0).metrics


POLICY = {"policy_loss", "value_loss", "entropy", "explained_variance", "grad_norm"}
VALUE = {"q_loss", "q_mean"}


@pytest.mark.parametrize("algo", BUILT_IN)
def test_every_row_has_the_diagnostics(tmp_path, algo):
    discrete = algo not in ("ppo", "impala", "a3c", "sac")
    settings = {"log_seconds": 0, "num_envs": 4, "rollout": 8, "hidden": 8}
    settings |= {"replay_start": 100, "replay_ratio": 8} if algo in ("dqn", "sac") else {}
    asyncrl.run(
        "CartPole-v1" if discrete else "Pendulum-v1", algo=algo, steps=320, workers=0, settings=settings, out=tmp_path
    )
    lagging = {"approx_kl", "clip_fraction"} if algo != "a3c" else set()
    wanted = VALUE if discrete or algo == "sac" else POLICY | lagging | {"action_std"}
    rows = list(read_metrics(tmp_path / "metrics.jsonl"))
    assert len(rows) == 10 and all(wanted <= set(row) for row in rows)
    assert all(isinstance(rows[-1][key], float) for key in wanted)
    json.dumps(rows, allow_nan=False)


def test_a_tensor_is_averaged_over_a_row_and_a_number_is_its_last_value():
    class Counting(Watcher):
        def learn(self, rollout):
            steps = self.context.steps
            yield from ({"mean": torch.tensor(steps + n), "last": steps + n} for n in (0.0, 1.0))
            yield {"mixed": torch.tensor(1.0) if steps <= 20 else 2.0}

    rows, settings = [], {"num_envs": 1, "rollout": 10, "log_steps": 20, "on_policy": True}
    asyncrl.run(Counter, algo=Counting, steps=40, workers=0, settings=settings, callback=rows.append)
    assert [(row["steps"], row["mean"], row["last"]) for row in rows] == [(20, 15.5, 21), (40, 35.5, 41)]
    assert [row["mixed"] for row in rows] == [1, 2]


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("act", lambda obs, state: torch.zeros(16, 1), r"must return \(actions, state, extras\)"),
        ("act", lambda obs, state: (torch.zeros(16), None, {}), r"\(16, 1\) actions"),
        ("act", lambda obs, state: (torch.zeros(16, 1), None, {"x": 1.0}), r"extras\['x'\]"),
        ("learn", lambda rollout: {"x": rollout.rewards}, "single numbers, and 'x'"),
        ("learn", lambda rollout: {"steps": 1}, "one of the run's own"),
    ],
)
def test_an_algorithms_mistakes_are_named(method, result, message):
    with pytest.raises(ValueError, match=message):
        watch(Counter, type("Wrong", (Watcher,), {method: staticmethod(result)}))


@pytest.mark.parametrize(
    ("algo", "key", "value", "why"),
    [
        ("a3c", "epochs", 2, "a3c does not use it"),
        ("a3c", "threads", 2, "Hogwild mode"),
        ("ppo", "replay_size", 9, "no replay memory"),
        ("ppo", "frame_size", 42, "no Atari game"),
        ("ppo", "convs", (8, 3, 1), "no image"),
        ("ppo", "action_std", 0.5, "the policy is no Gaussian"),
    ],
)
def test_a_setting_that_does_not_apply_is_named_unless_it_comes_from_a_runs_own_list(algo, key, value, why):
    train = partial(asyncrl.run, "CartPole-v1", algo=algo, steps=1, workers=0)
    with pytest.warns(UserWarning, match=f"the setting {key} has no effect here: .*{why}"):
        result = train(settings={key: value})
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert train(settings=result.settings).mean_return == result.mean_return


@pytest.mark.parametrize("clip", [False, True])
def test_rewards_are_clipped_for_learning_and_not_for_the_score(clip):
    (batch,) = watch(Counter, steps=1, clip_rewards=clip)
    assert torch.equal(batch.rewards, batch.actions[..., 0].clamp(max=1 if clip else 2).float())
    assert asyncrl.run(Counter, algo=Watcher, steps=1, workers=0, settings={"clip_rewards": clip}).mean_return > 4


def test_rewards_are_scaled_by_the_root_mean_square_of_the_discounted_returns():
    batches = watch(partial(Counter, 7), steps=768, normalize_returns=True, gamma=0.5)
    rewards, total, squares = torch.cat([batch.actions[..., 0] for batch in batches]).float(), 0, []
    for t, row in enumerate(rewards):
        total = row + 0.5 * total * (t % 7 > 0)
        squares.append(total**2)
    torch.testing.assert_close(batches[-1].rewards, rewards[-16:] / torch.cat(squares).mean().sqrt())


@pytest.mark.parametrize("size", [1024, 1025])
def test_the_normaliser_sees_every_observation_of_a_rollout(size):
    def wide():
        space = gym.spaces.Box(0, 9, (size,))
        return gym.wrappers.TransformObservation(Counter(2), lambda obs: np.full(size, obs[1]), space)

    normalizer = asyncrl.run(wide, steps=1, workers=0).policy.encoder.inputs[0]
    assert (normalizer.mean == 0.5).all() and (normalizer.var == 0.25).all()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_replayed_transitions_are_whole_after_the_memory_wraps_round(ending, workers):
    settings = {"replay_size": 200, "replay_start": 1, "n_step": 3, "gamma": 0.5, "num_envs": 4, "rollout": 7}
    batches = watch(partial(Counter, 5, ending), Sampler, 2000, workers, batch_size=50, replay_ratio=2, **settings)
    assert len(batches) == (2016 - 16) * 2 // 50
    for obs, actions, rewards, discounts, next_obs, _ in batches:
        ahead = (5 - obs[0][:, 1]).clamp(max=3)
        bootstraps = (obs[0][:, 1] + ahead < 5) | (ending == "truncated")
        assert torch.equal(discounts, 0.5**ahead * bootstraps)
        assert torch.equal((next_obs[0] - obs[0])[bootstraps], torch.stack([0 * ahead, ahead], 1)[bootstraps])
        assert torch.equal(rewards[ahead == 1], actions[ahead == 1, 0].float())
    assert batches[-1].obs[0][:, 0].min() > 80


def test_a_replay_memory_stores_each_atari_frame_once_and_gives_the_stacks_back():
    class Both(Sampler):
        def learn(self, rollout):
            pairs = zip(rollout.obs[0][:, 0], [*rollout.obs[0][1:, 0], rollout.ends.obs[0][0]], strict=True)
            known.update((before.numpy().tobytes(), after.numpy().tobytes()) for before, after in pairs)
            assert self.replay.state()["frames/obs[0]"].shape[1:] == (40, 40)
            super().learn(rollout)

    known, settings = set(), {"num_envs": 1, "n_step": 1, "replay_size": 90, "replay_start": 1, "batch_size": 16}
    batches = watch("ALE/Breakout-v5", Both, 200, replay_ratio=4, device="cpu", **settings)
    assert any((batch.discounts == 0).any() for batch in batches)  # a life was lost, so the stack began again
    for batch in batches:
        for before, after, discount in zip(batch.obs[0], batch.next_obs[0], batch.discounts, strict=True):
            assert not discount or (before.numpy().tobytes(), after.numpy().tobytes()) in known


def test_agents_that_die_and_join_count_exactly():
    class Eager(Watcher):
        def act(self, obs, state):
            return torch.ones(len(obs[0]), 1, dtype=torch.long), state, {}

    result = asyncrl.run(Relay, algo=Eager, steps=22 * 9, workers=2, settings={"num_envs": 2, "rollout": 6})
    assert (result.steps, result.episodes, result.mean_return) == (22 * 9, 2 * 9, pytest.approx((2 + 12 + 9) / 3))
    assert result.policy.encoder.inputs[0].count == result.steps
    assert result.policy.encoder.inputs[0].mean[0] == pytest.approx((6 + 2 * 3) / 11)


def test_a_move_in_a_turn_based_game_is_replayed_with_its_outcome():
    batches = watch(Nim, Sampler, 900, 2, n_step=1, replay_start=50, rollout=3, num_envs=4)
    for (_, heap, _), actions, rewards, discounts, (_, next_heap, _), _ in batches:
        left = heap - actions[:, 0] - 1
        assert torch.equal(rewards == 1, left == 0) and torch.equal(discounts == 0, rewards != 0)
        assert set((left - next_heap)[discounts > 0].tolist()) <= {1, 2}
    assert batches


@pytest.mark.learns
@pytest.mark.parametrize(("algo", "lstm"), [("ppo", 0), ("ppo", 8), ("a3c", 0), ("dqn", 0), ("pqn", 0)])
def test_self_play_finds_the_winning_moves(tmp_path, algo, lstm):
    settings = {"lstm": lstm, "lr": 3e-3, "num_envs": 16, "rollout": 8}
    settings |= {"epsilon_steps": 6000} if "q" in algo else {}
    settings |= {"minibatches": 1 if lstm else 2} if algo in ("ppo", "pqn") else {}
    policy = asyncrl.run(Nim, algo=algo, steps=9000, workers=0, seed=1, settings=settings, out=tmp_path).policy
    winning = policy.act({"heap": [7, 5, 4, 2], "action_mask": np.ones((4, 2))}, deterministic=True)[0].tolist()
    assert winning[0] == 0 and (lstm or winning == [0, 1, 0, 1])  # with memory, only the opening has no past
    assert asyncrl.evaluate(tmp_path, env=Nim, episodes=2, workers=0)["returns"] == [0, 0]


@pytest.mark.learns
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("algo", ["ppo", "a3c"])
def test_a_batched_env_trains_and_evaluates(tmp_path, algo, mode):
    settings = {"batched": True, "mask": "info:legal", "info_last": "stats.step", "rollout": 8}
    options = {"env_kwargs": {"mode": mode, "lengths": (3,)}, "target_return": 4.5, "out": tmp_path}
    result = asyncrl.run(Counters, algo=algo, workers=2, steps=100_000, settings=settings, **options)
    assert result.reached_target and result.metrics["info/stats.step"] == 3
    scores = asyncrl.evaluate(tmp_path, env=Counters, episodes=5)
    assert (scores["episodes"], scores["mean_length"], scores["info/stats.step"]) == (5, 3, 3)


def test_several_tasks_and_a_wrapper_that_is_stored_with_the_run(tmp_path):
    tasks = [partial(Counter, 2), partial(Counter, 4), partial(Counter, 8)]
    assert asyncrl.run(tasks, steps=1, workers=0, settings={"rollout": 8}).episodes == 11 * (4 + 2 + 1)
    asyncrl.run(f"{TOYS}:Counter", steps=1, workers=0, settings={"wrappers": f"{TOYS}:Bonus"}, out=tmp_path)
    assert asyncrl.evaluate(tmp_path, episodes=1)["mean_return"] >= 500
    assert asyncrl.evaluate(tmp_path, episodes=1, wrappers=[])["mean_return"] <= 10


@pytest.mark.parametrize(("algo", "workers"), [("ppo", 0), ("ppo", 2), ("a3c", 0), ("a3c", 2)])
def test_a_callback_reaches_the_envs_and_the_policy(algo, workers):
    def curriculum(row, run):
        run.set_attr("length", 40)
        seen.append((run.call("length"), run.policy.act(np.zeros(2))[0]))
        return row["mean_length"] == 40

    seen, settings = [], {"num_envs": 4, "rollout": 50, "log_steps": 1000}
    result = asyncrl.run(Counter, algo=algo, workers=workers, steps=10**6, settings=settings, callback=curriculum)
    assert result.metrics["mean_length"] == 40
    assert seen[0][0] == (40,) * (8 if (algo, workers) == ("a3c", 2) else 4) and seen[0][1] in range(3)


@pytest.mark.parametrize("length", [1, 8, 10**6])
@pytest.mark.parametrize(("algo", "gamma"), [(PPO, 0.99), (A3C, 0.998)])
def test_the_discount_is_gamma_however_long_the_episodes_are(algo, gamma, length):
    class Watched(algo):
        def learn(self, rollout):
            seen.update(rollout.discounts.unique().tolist())

    seen = {0}
    asyncrl.run([partial(Counter, length), Counter], algo=Watched, steps=2000, workers=0)
    assert sorted(seen) == pytest.approx([0, gamma])
