"""From the first command to a paper's table."""

import csv
import json
import logging
import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from parts import weights
from toys import Counter

import asyncrl
from asyncrl.algos import BUILT_IN, PPO
from asyncrl.cli import main, table
from asyncrl.cli.flags import ALGORITHMS
from asyncrl.runs import checkpoint, intervals
from asyncrl.runs.groups import grouped
from asyncrl.runs.metrics import read_metrics
from asyncrl.runs.plot import draw
from asyncrl.runs.toml import read_settings

SMALL = {"num_envs": 4, "rollout": 8, "hidden": 8, "log_steps": 32}
TIME_LIMIT = "gymnasium.wrappers:TimeLimit"
gym.register("Solved-v0", Counter, reward_threshold=-100, disable_env_checker=True)


def train(env="CartPole-v1", steps=128, settings=(), **options):
    return asyncrl.run(env, steps=steps, settings=SMALL | dict(settings), **{"workers": 0, "seed": 1} | options)


def test_with_no_limit_a_run_stops_at_the_envs_threshold_and_says_so(tmp_path, capfd):
    assert main(["run", "Solved-v0", "--workers", "0", "--out", str(tmp_path)]) == 0
    out, err = capfd.readouterr()
    assert "the env's own reward threshold" in out
    assert [line for line in err.splitlines() if line.startswith("asyncrl")] == [
        "asyncrl: ppo with the vector preset, one trainer on cpu with the envs in its process, until the env's reward "
        f"threshold of -100, in {tmp_path}"
    ]
    assert "unlike the published algorithm" in (tmp_path / "notes.txt").read_text()
    assert asyncrl.run(resume=tmp_path).stop_reason == "target_return"
    assert asyncrl.run(resume=tmp_path, steps=4000).steps >= 4000


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 2000},
        {"time_limit": 100},
        {"settings": {"target_return": None}},
        {"settings": {"wrappers": "gymnasium.wrappers:OrderEnforcing"}},
        {"callback": lambda row, run: True},
    ],
)
def test_a_limit_a_wrapper_or_a_curriculum_takes_the_threshold_away(options):
    assert (
        asyncrl.run("Solved-v0", **{"workers": 0, "callback": lambda row: True} | options).settings["target_return"]
        is None
    )


def test_python_prints_nothing_unless_it_is_asked(capfd):
    train()
    assert capfd.readouterr() == ("", "")
    train(verbose=True)
    assert "no image, and discrete actions" in capfd.readouterr().err
    assert not logging.getLogger("asyncrl").handlers


def test_the_help_names_every_algorithm_and_settings_lists_what_a_run_gets(capfd):
    assert ALGORITHMS.replace(" (the default)", "").split(", ") == list(BUILT_IN)
    assert main(["settings", "Pendulum-v1", "--algo", "sac", "--set", "tau=0.5", "--json"]) == 0
    listed, ran = json.loads(capfd.readouterr().out), train("Pendulum-v1", algo="sac").settings
    assert (listed["tau"], listed["lr"]) == (0.5, ran["lr"]) and not {"clip", "frame_size", "obs_limit"} & listed.keys()
    assert main(["settings", "CartPole-v1"]) == 0 and "\nhidden=64,64 " in capfd.readouterr().out


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("CartPole-v1 --lr 1e-3", "--set lr=1e-3"),
        ("--num-envs 4 CartPole-v1", "--set num_envs=4"),
        ("CartPole-v1 --on-policy --seed 1", "--set on_policy=true"),
        ("CartPole-v1 --learning-rate=1e-3", "`lr` here"),
    ],
)
def test_a_setting_given_as_a_flag_is_answered_with_its_form(words, hint, capsys):
    with pytest.raises(SystemExit):
        main(["run", *words.split()])
    assert hint in capsys.readouterr().err


def test_a_value_in_the_form_of_the_command_line_works_from_python():
    found = train(settings={"hidden": "6,5", "lr": "1e-2", "on_policy": "true", "critic_hidden": "7"})
    assert [found.settings[key] for key in ("hidden", "lr", "on_policy")] == [(6, 5), 0.01, True]
    assert [
        [len(x) for x in part.parameters() if x.ndim == 1] for part in (found.policy.actor, found.policy.critic)
    ] == [[6, 5, 2], [7, 1]]


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize(("name", "kind"), [("elu", torch.nn.ELU), ("gelu", torch.nn.GELU), ("silu", torch.nn.SiLU)])
def test_the_usual_activations_train(algo, name, kind):
    result = train(
        "Pendulum-v1", settings={"activation": name, **({"replay_start": 32} if algo == "sac" else {})}, algo=algo
    )
    assert type(result.policy.actor[-2]) is kind and result.metrics["grad_norm"] > 0


class Succeeding(Counter):
    """Every fourth episode is a success, and the flag is true at all the steps but an episode's last."""

    episodes = 0

    def step(self, action):
        *result, _ = super().step(action)
        self.episodes += (ended := result[2] or result[3])
        return *result, {"is_success": not ended or self.episodes % 4 == 0}


@pytest.mark.parametrize("settings", [{}, {"info_last": "is_success"}, {"batched": True}])
def test_is_success_is_logged_unasked(settings):
    def batch(num_envs):
        return gym.vector.SyncVectorEnv([Succeeding] * num_envs)

    env = batch if settings.get("batched") else Succeeding
    assert train(env, 1000, settings).metrics["info/is_success"] == pytest.approx(0.25, abs=0.04)
    assert "info/is_success" not in train(Counter).metrics


@pytest.mark.parametrize(
    "wrappers",
    [
        [f"{TIME_LIMIT}(max_episode_steps=3)"],
        f"gymnasium.wrappers:ClipReward(-1, max_reward=1), {TIME_LIMIT}(3)",
        [partial(gym.wrappers.TimeLimit, max_episode_steps=3)],
    ],
)
def test_a_wrappers_arguments_hold_in_training_evaluation_a_resume_and_a_copy_of_the_settings(wrappers, tmp_path):
    assert train(settings={"wrappers": wrappers}, out=tmp_path).metrics["mean_length"] == 3
    assert asyncrl.evaluate(tmp_path)["mean_length"] == 3
    assert asyncrl.evaluate(tmp_path, wrappers=[f"{TIME_LIMIT}(4)"])["mean_length"] == 4
    assert asyncrl.run(resume=tmp_path, steps=256).metrics["mean_length"] == 3
    assert asyncrl.run(settings=read_settings(tmp_path / "settings.toml")).metrics["mean_length"] == 3


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        (TIME_LIMIT, "max_episode_steps"),
        (f"{TIME_LIMIT}(steps=3)", "cannot be called"),
        (f"{TIME_LIMIT}(open('x'))", "plain values"),
        (lambda env: env, "factory"),
    ],
)
def test_a_wrapper_that_cannot_be_called_is_refused(wrapper, cause):
    with pytest.raises(ValueError, match=cause):
        train(settings={"wrappers": [wrapper]})


def test_a_wrappers_secret_is_not_stored(tmp_path):
    (tmp_path / "own.py").write_text("def wrap(env, api_key):\n    return env\n")
    wrapper = f"{tmp_path}/own.py:wrap(api_key='a/b:hunter22')"
    train(settings={"wrappers": [wrapper]}, out=tmp_path / "run")
    assert not any(b"hunter22" in file.read_bytes() for file in (tmp_path / "run").iterdir())
    with pytest.raises(ValueError, match="--wrapper"):
        asyncrl.evaluate(tmp_path / "run")
    assert asyncrl.evaluate(tmp_path / "run", wrappers=[wrapper], episodes=1)["episodes"] == 1


def test_schedules_reach_the_loss_and_outlast_a_resume_until_a_number_replaces_one(tmp_path):
    class Noting(PPO):
        def policy_loss(self, ratios, advantages):
            seen[self.context.steps] = self.config.clip, self.config.entropy_weight, float(self.optimizer.lr)
            return super().policy_loss(ratios, advantages)

    seen = {}
    schedules = {"clip": "0.4,0", "entropy_weight": lambda done: done**2, "lr": (0, 0.02, 0)}
    train(steps=320, settings=schedules, algo=Noting, out=tmp_path, callback=lambda row: row["steps"] >= 96)
    asyncrl.run(resume=tmp_path, algo=Noting, callback=lambda row: row["steps"] >= 224)
    for steps, values in seen.items():
        done = (steps - 32) / 320
        assert values == pytest.approx((0.4 * (1 - done), done**2, 0.04 * min(done, 1 - done)), abs=1e-6)
    assert len(seen) >= 5
    asyncrl.run(resume=tmp_path, algo=Noting, settings={"clip": 0.3})
    assert seen[320] == pytest.approx((0.3, 0.81, 0.004))


def test_a_resume_from_any_checkpoint_goes_to_a_new_folder_and_leaves_the_old_one(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    train(steps=192, settings={"checkpoint_steps": 64}, out=old)
    before = {file: file.read_bytes() for file in old.iterdir()}
    result = asyncrl.run(resume=old / "step-64.pt", out=new, steps=128, settings={"lr": 0, "normalize_obs": True})
    assert {file: file.read_bytes() for file in old.iterdir()} == before
    assert torch.equal(weights(result.policy), weights(asyncrl.load(old / "step-64.pt")))
    assert [row["steps"] for row in read_metrics(new / "metrics.jsonl")] == [32, 64, 96, 128]
    assert (new / "best.pt").exists()
    with pytest.raises(FileExistsError):
        asyncrl.run(resume=old / "step-64.pt", out=old)
    assert main(["run", "--resume", str(old / "step-128.pt")]) == 0
    assert len(list((tmp_path.cwd() / "runs").glob("old-*/latest.pt"))) == 1
    asyncrl.save(result.policy, tmp_path / "policy.pt")
    with pytest.raises(ValueError, match="init"):
        asyncrl.run(resume=tmp_path / "policy.pt")


class Sided(gym.Env):
    """Pays for one of its two actions."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, side=0):
        self.side, self.steps = side, 0

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.ones(1, np.float32), float(action == self.side), self.steps % 10 == 0, False, {}


@pytest.mark.parametrize("options", [{"eval_env_kwargs": {"side": 1}}, {"eval_env": lambda: Sided(1)}])
def test_the_best_checkpoint_goes_by_an_evaluation_on_another_env(options, tmp_path):
    def has_learnt(row):
        scores.extend([row] * ("eval_return" in row))
        return len(scores) >= 3 and row["mean_return"] > 9

    scores = []
    train(Sided, 10**6, {"lr": 3e-4}, out=tmp_path, callback=has_learnt, **options)
    rows = [row for row in read_metrics(tmp_path / "metrics.jsonl") if "eval_return" in row]
    best = checkpoint.read(tmp_path / "best.pt")
    assert rows[-1]["eval_return"] < 2 and best["best"][1] == max(row["eval_return"] for row in rows)
    assert best["monitor"]["steps"] in [row["eval_steps"] for row in rows if row["eval_return"] == best["best"][1]]


def test_an_evaluation_env_with_other_spaces_is_refused_before_any_work(tmp_path):
    with pytest.raises(ValueError, match="eval_env must have the spaces"):
        train(eval_env="Acrobot-v1", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_tree_of_runs_gives_a_table_and_a_plot_that_are_labelled_by_their_differences(tmp_path, capfd):
    for folder, lr in (("a/x", 0.01), ("b", 0.001)):
        for seed in (1, 2, 3):
            train(settings={"lr": lr, "log_steps": 32 * seed}, seed=seed, out=tmp_path / folder / str(seed))
    assert main(["eval", str(tmp_path), "--episodes", "2", "--json"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert [(row["group"], row["seeds"], row["steps"]) for row in found["groups"]] == [
        ("lr=0.01", 3, 128),
        ("lr=0.001", 3, 128),
    ]
    scores = [run["mean_return"] for run in found["runs"][:3]]
    assert found["groups"][0]["mean_high"] == pytest.approx(
        np.mean(scores) + 4.3027 * np.std(scores, ddof=1) / 3**0.5, 1e-4
    )
    assert main(["eval", str(tmp_path / "a"), str(tmp_path / "b"), "--episodes", "2", "--csv"]) == 0
    assert [float(row["iqm"]) for row in csv.DictReader(capfd.readouterr().out.splitlines())] == [
        row["iqm"] for row in found["groups"]
    ]
    legend = draw([tmp_path], "steps", None).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["lr=0.01 (3 seeds)", "lr=0.001 (3 seeds)"]
    assert "95%" in legend.get_title().get_text()
    train(algo="impala", out=tmp_path / "c", env_kwargs={"sutton_barto_reward": True})
    assert list(grouped([tmp_path])) == ["algo=ppo lr=0.01", "algo=ppo lr=0.001", "algo=impala"]


@pytest.mark.parametrize("label", ["=1+1", "@SUM(1)", " -2", 'a,"b"\n=c'])
def test_a_label_stays_text(label):
    rows = [table.group_row(label, [{"mean_return": -1.0, "steps": 1, "seconds": 1.0}])]
    (row,) = csv.DictReader(table.as_csv(rows).splitlines(keepends=True))
    assert row["group"].removeprefix("'") == label and row["group"].strip()[0] not in "=+-@" and row["mean"] == "-1.0"
    assert len(table.as_text(rows).splitlines()) == 3


def test_the_intervals_have_the_textbooks_values_and_cover_the_truth():
    factors = [intervals.student_factor(degrees) for degrees in (1, 2, 9, 1000)]
    assert factors == pytest.approx([12.706, 4.303, 2.262, 1.962], abs=2e-3)
    assert intervals.interquartile_mean([0, 1, 2, 3], [4, 5, 6, 1000]).value == 3.5
    assert intervals.mean([3.0]) == intervals.interquartile_mean([3.0]) == (3, None, None)
    found = [intervals.interquartile_mean(x) for x in np.random.default_rng(0).normal(size=(100, 20))]
    assert 85 <= sum(each.low < 0 < each.high for each in found) < 100
    assert np.mean([each.high - each.low for each in found]) == pytest.approx(2 * 1.96 * 1.1 / math.sqrt(20), rel=0.15)
