"""A setting is obeyed, or refused by name."""

from functools import partial
from typing import ClassVar

import gymnasium as gym
import pytest
import torch
from support import TOYS, as_json
from toys import Counter

import asyncrl
from asyncrl.algos import A3C, DQN, PPO
from asyncrl.runs.toml import read_settings

pytestmark = pytest.mark.filterwarnings("ignore:the setting", "ignore::RuntimeWarning")
SMALL = {"num_envs": 4, "rollout": 8, "hidden": 8, "epochs": 1, "minibatches": 1, "replay_start": 40, "batch_size": 16}


def train(env=Counter, steps=64, workers=0, settings=(), **options):
    return asyncrl.run(env, steps=steps, workers=workers, seed=1, settings=SMALL | dict(settings), **options)


@pytest.mark.parametrize(
    ("presets", "message"),
    [
        ({"continous": {"lr": 0.1}}, "Mine has an unknown preset 'continous'. Did you mean 'continuous'"),
        ({"image": {"rolout": 3}}, "unknown setting 'rolout'"),
        ({"all": {"model": "a.py:b"}}, "a preset cannot give model"),
        ({"vector": {"preset": "paper"}}, "a preset cannot give preset"),
    ],
)
def test_a_preset_that_could_never_apply_is_refused(presets, message):
    with pytest.raises(ValueError, match=message):
        train(algo=type("Mine", (PPO,), {"presets": presets}))


def test_a_presets_wrapper_and_mask_reach_the_envs():
    presets = {"vector": {"wrappers": (f"{TOYS}:Bonus",), "mask": "info:legal"}}
    result = train(f"{TOYS}:Auction", algo=type("Mine", (PPO,), {"presets": presets}))  # An illegal action would raise.
    assert result.mean_return >= 400 and result.policy.mask_source == "info:legal"


def test_init_takes_the_critics_and_no_temperature(tmp_path):
    sac = partial(train, "Pendulum-v1", algo="sac")
    sac(settings={"replay_ratio": 4}, out=tmp_path / "sac")
    result = sac(init=tmp_path / "sac", settings={"temperature": 5, "lr": 0, "replay_ratio": 4}, out=tmp_path / "next")
    assert result.metrics["temperature"] == pytest.approx(5)
    critics = (torch.load(tmp_path / name / "latest.pt")["agent"]["tallies"] for name in ("sac", "next"))
    assert torch.equal(*(each["critics.heads.weights.0"] for each in critics))


@pytest.mark.parametrize("how", ["init", "resume"])
def test_rewards_are_not_scaled_once_normalize_returns_is_off(tmp_path, how):
    class Watching(DQN):
        def learn(self, rollout):
            rewards.update(x for batch in self.replay.batches() for x in batch.rewards.tolist())

    rewards = set()
    train(algo=Watching, settings={"n_step": 1}, out=tmp_path)
    assert not rewards <= {0, 1, 2}
    rewards.clear()
    result = train(algo=Watching, steps=192, settings={"normalize_returns": False, "n_step": 1}, **{how: tmp_path})
    assert rewards == {0, 1, 2} and result.policy.reward_normalizer.scale == 1


def test_a_given_action_std_replaces_the_learnt_one_and_is_not_set_again_by_a_requeued_job(tmp_path):
    def std(**options):
        return train("Pendulum-v1", **options).metrics["action_std"]

    first = train("Pendulum-v1", settings={"action_std": 0.5, "lr": 0.05}, out=tmp_path)
    learnt, still = first.policy.distribution.log_std.exp().item(), {"lr": 0}
    assert abs(learnt - 0.5) > 0.01
    assert (
        std(init=tmp_path, settings=still)
        == std(init=tmp_path, settings=first.settings | still)
        == pytest.approx(learnt)
    )
    for given in (0.1, 0.5):
        assert std(init=first.policy, settings=still | {"action_std": given}) == pytest.approx(given)
    assert std(resume=tmp_path, steps=96, settings=still | {"action_std": 0.5}) == pytest.approx(learnt)
    assert std(resume=tmp_path, steps=128, settings={"action_std": 0.2}) == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("decay", "shares"),
    [(True, [1, 3 / 4, 2 / 4, 1 / 4]), (32, [1 / 2, 1 / 3, 1 / 4, 1 / 5]), ((True, 32), [1 / 2, 1 / 4, 1 / 8, 1 / 20])],
)
def test_the_learning_rate_follows_its_schedule_and_is_not_0_for_the_last_rollout(decay, shares):
    rows, settings = [], {"lr": 0.004, "lr_decay": decay, "log_seconds": 0}
    train(algo="a3c", steps=128, settings=settings, callback=rows.append)
    assert [row["lr"] / 0.004 for row in rows] == pytest.approx(shares)


@pytest.mark.parametrize(
    ("key", "step"),
    [
        ("target_device", "Leave it out"),
        ("zero_values", "Leave it out"),
        ("noise_limit", "give action_std a number"),
        ("lr_halving_steps", "lr_decay=N"),
        ("steer_kl", "Leave it out"),
        ("actor_lr_share", "learns at lr"),
        ("obs_limit", "presets of a subclass"),
        ("pessimism", "presets of a subclass"),
    ],
)
def test_a_removed_key_is_refused_with_its_upgrade_step(key, step):
    with pytest.raises(ValueError, match=f"{key} .*{step}"):
        train(settings={key: 1})


def test_a_runs_own_settings_give_the_same_run_with_its_constants(tmp_path):
    clipping = type("Clipping", (PPO,), {"presets": {"all": {"obs_limit": 0.1}}})
    first = train("CartPole-v1", algo=clipping, out=tmp_path)
    for settings in (first.settings, read_settings(tmp_path / "settings.toml")):
        again = asyncrl.run(algo="ppo", settings=settings)
        assert again.settings["obs_limit"] == 0.1
        torch.testing.assert_close(again.policy.state_dict(), first.policy.state_dict(), rtol=0, atol=0)


def test_a_period_ends_once_however_many_hogwild_workers_there_are():
    class Counting(A3C):
        def learn(self, rollout):
            counts.add("periods", int(self.context.every(320)))
            return super().learn(rollout)

    with asyncrl.SharedArrays({"periods": 0}) as counts:
        steps = train(algo=Counting, steps=6400, workers=3).steps
        assert counts["periods"] == steps // 320


@pytest.mark.parametrize(
    ("stored", "message"),
    [({"optimizer": "muon"}, "unknown optimizer 'muon'"), ({"newer": 1}, "unknown setting 'newer'")],
)
def test_a_checkpoints_settings_are_checked_wherever_it_is_read(tmp_path, stored, message):
    train("CartPole-v1", out=tmp_path)
    saved = torch.load(tmp_path / "latest.pt")
    torch.save(saved | {"settings": saved["settings"] | stored}, tmp_path / "latest.pt")
    for name in ("settings.toml", "best.pt"):
        (tmp_path / name).unlink()
    for read in (
        asyncrl.load,
        asyncrl.evaluate,
        lambda x: asyncrl.run(resume=x),
        lambda x: train("CartPole-v1", init=x),
    ):
        with pytest.raises(ValueError, match=f"newer release.*{message}"):
            read(tmp_path)


def test_a_line_that_is_deleted_from_the_settings_is_said_to_come_back(tmp_path, told):
    train("CartPole-v1", settings={"clip": 0.1}, out=tmp_path)
    asyncrl.run(resume=tmp_path)
    assert "settings.toml" not in told.text
    path = tmp_path / "settings.toml"
    path.write_text(path.read_text().replace("clip = 0.1\n", ""))
    assert asyncrl.run(resume=tmp_path).settings["clip"] == 0.1
    assert "settings.toml has no line for clip; keeping" in told.text


def test_the_seed_that_several_ranks_report_repeats_their_run():
    flags = "run", "CartPole-v1", "--ranks=2", "--workers=0", "--steps=2000", "--device=cpu", "--set=epochs=1"
    first = as_json(*flags)
    assert as_json(*flags, "--seed", first["seed"])["mean_return"] == first["mean_return"]


class Noisy(PPO):
    presets: ClassVar = {"continuous": {"action_std": 0.9}}


@pytest.mark.parametrize(
    ("size", "algo", "settings", "std"),
    [(1, "ppo", {}, 0.75), (16, "ppo", {}, 0.5), (16, "ppo", {"action_std": 0.7}, 0.7), (16, Noisy, {}, 0.9)],
)
def test_the_first_noise_goes_by_the_actions_unless_it_is_given(size, algo, settings, std):
    class Joints(Counter):
        def __init__(self):
            super().__init__()
            self.action_space = gym.spaces.Box(-1, 1, (size,))

        def step(self, action):
            return super().step(0)

    settings = {"lr": 1e-9, "num_envs": 1, "rollout": 8, **settings}
    result = asyncrl.run(Joints, algo=algo, steps=8, workers=0, settings=settings)
    assert result.metrics["action_std"] == pytest.approx(std, rel=1e-3)
