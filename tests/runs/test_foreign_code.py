"""Stored code runs only if it is built in, if this user's own run named it, or if the user names it now."""

import shutil
import sys
import tomllib
from functools import partial

import gymnasium as gym
import pytest
import torch
from support import ROOT
from toys import Counter

import asyncrl

GAMES = ROOT / "tests" / "toy_games.py"
TINY = {"num_envs": 2, "rollout": 4, "hidden": 4}
REFUSED = "no run of yours is known to have named"
CODE = """
import pathlib, gymnasium, torch
from asyncrl.algos import A3C, PPO, SAC
pathlib.Path(__file__).with_name("it-ran").touch()
def make(max_episode_steps=3): return gymnasium.make("CartPole-v1", max_episode_steps=max_episode_steps)
def wrap(env): return env
def model(space): return torch.nn.Linear(4, 2)
def player(obs): return 0
class MyPPO(PPO): presets = {"all": {"conventions": "cleanrl"}}
class MyA3C(A3C): pass
class MySAC(SAC): pass
class Reshaped(PPO):
    def __init__(self, config, context):
        super().__init__(config, context)
        self.policy.actor[1] = torch.nn.GELU()
"""
train = partial(asyncrl.run, steps=8, workers=0, settings=TINY)
score = partial(asyncrl.evaluate, episodes=1, workers=0)


@pytest.fixture
def code(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "mine.py").write_text(CODE)
    return tmp_path / "project" / "mine.py"


@pytest.fixture
def download(code, tmp_path, monkeypatch):
    """Gives a function that hands the project to another user, and returns its run folder there."""

    def hand_over():
        (code.parent / "it-ran").unlink(missing_ok=True)
        code.parent.rename(tmp_path / "download")
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "reader"))
        monkeypatch.chdir(tmp_path / "download")
        return tmp_path / "download" / "run"

    return hand_over


@pytest.mark.parametrize(
    ("algo", "env", "workers"), [("MyPPO", "Pendulum-v1", 0), ("MyA3C", "CartPole-v1", 1), ("MySAC", "Pendulum-v1", 0)]
)
def test_built_in_parts_load_with_no_import_whatever_algorithm_trained_them(code, download, algo, env, workers):
    trained = train(env, algo=f"{code}:{algo}", workers=workers, out=code.with_name("run")).policy
    run, obs = download(), gym.make(env).reset(seed=0)[0]
    assert asyncrl.load(run).act(obs, deterministic=True)[0] == trained.act(obs, deterministic=True)[0]
    assert score(run)["episodes"] == 1
    with pytest.raises(ValueError, match=f"{REFUSED}.*mine.py:{algo}.*--algo"):
        asyncrl.run(resume=run, steps=16)
    assert not run.with_name("it-ran").exists()


@pytest.mark.parametrize("layout", [{"workers": 0}, {"learners": 2, "minibatches": 1}, {"workers": 1}], ids=str)
def test_a_policy_that_the_algorithm_has_reshaped_needs_that_algorithm(code, download, layout):
    code.write_text(CODE.replace("Reshaped(PPO)", "Reshaped(A3C)") if layout.get("workers") else CODE)
    train("CartPole-v1", algo=f"{code}:Reshaped", workers=None, settings=TINY | layout, out=code.with_name("run"))
    assert isinstance(asyncrl.load(code.with_name("run")).actor[1], torch.nn.GELU)
    run = download()
    with pytest.raises(ValueError, match=REFUSED):
        asyncrl.load(run)
    assert not run.with_name("it-ran").exists()
    assert isinstance(asyncrl.load(run, algo="mine.py:Reshaped").actor[1], torch.nn.GELU)


@pytest.mark.parametrize("kind", ["env", "wrappers", "model", "players"])
def test_a_strangers_code_runs_once_it_is_named_and_a_resume_makes_the_run_ones_own(code, download, kind):
    def named(file):
        names = {"env": f"{file}:make", "wrappers": [f"{file}:wrap"], "model": f"{file}:model"}
        return {kind: names[kind]} if kind in names else {"env": f"{GAMES}:Kuhn", kind: {"player_1": f"{file}:player"}}

    train(settings=TINY | {"env": "CartPole-v1"} | named(code), out=code.with_name("run"))
    assert score(code.with_name("run"))["episodes"]
    run = download()
    for opening in (score, lambda run: asyncrl.run(resume=run), lambda run: asyncrl.run(out=run, resume=True)):
        with pytest.raises(ValueError, match=rf"{REFUSED}.*mine.py:\w+ \({kind}\)"):
            opening(run)
    if kind != "model":  # Saving a stranger's policy does not make its names one's own.
        asyncrl.save(asyncrl.load(run), "again.pt")
        for source in ("again.pt", asyncrl.load(run)):
            with pytest.raises(ValueError, match=REFUSED):
                score(source)
    assert not run.with_name("it-ran").exists()
    assert score(run, **named("mine.py"))["episodes"]
    asyncrl.run(resume=run, steps=40, settings=named("mine.py"))
    assert score(run)["episodes"]


@pytest.mark.parametrize(
    "name", ["os:mkdir", "mine:make", "mine:Tool-v0", "Tool-v0", "pettingzoo:make", "ale_py:ALEInterface"]
)
def test_a_checkpoint_that_was_altered_calls_no_function_and_no_id_of_the_users(code, monkeypatch, name):
    train(f"{code}:make", out=code.with_name("run"))
    monkeypatch.chdir(code.parent)
    monkeypatch.setitem(gym.registry, "Tool-v0", gym.envs.registration.EnvSpec("Tool-v0", entry_point=Counter))
    saved = torch.load("run/latest.pt")
    for change in ({"env": name}, {"env_kwargs": {"max_episode_steps": 9}}):
        torch.save(saved | {"settings": saved["settings"] | change}, "run/latest.pt")
        with pytest.raises(ValueError, match=REFUSED):
            score("run")
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    ("env", "wrappers"),
    [
        ("Pendulum-v1", "gymnasium.wrappers:ClipAction"),
        ("asyncrl/Catch-v0", ""),
        ("pettingzoo:classic/tictactoe-v3", ""),
    ],
)
def test_a_strangers_run_on_a_built_in_env_needs_no_naming(code, download, env, wrappers):
    train(env, settings=TINY | {"wrappers": wrappers}, out=code.with_name("run"))
    assert score(download())["episodes"]


def test_an_edit_names_no_code_and_gives_arguments_only_where_the_run_was_written(code):
    def edited(run, old, new):
        (run / "settings.toml").write_text(text.replace(old, new))
        return asyncrl.run(resume=run, steps=80)

    train(f"{code}:make", env_kwargs={"max_episode_steps": 3}, out=(run := code.with_name("run")))
    text, copy = (run / "settings.toml").read_text(), shutil.copytree(run, code.with_name("copy"))
    with pytest.raises(ValueError, match=f"{REFUSED}.*mine.py:wrap"):
        edited(run, "wrappers = []", f'wrappers = ["{code}:wrap"]')
    with pytest.raises(ValueError, match=f"{REFUSED}.*'max_episode_steps': 4"):
        edited(copy, '_steps" = 3', '_steps" = 4')
    assert edited(run, '_steps" = 3', '_steps" = 4').mean_return == 4
    assert edited(copy, "clip = 0.2", "clip = 0.1").settings["clip"] == 0.1
    assert asyncrl.run(settings=tomllib.loads(text)).mean_return == 3


@pytest.mark.parametrize("file", ["mine.py", "neighbour.py"])
def test_a_copy_of_ones_own_project_runs_unless_its_code_differs(code, tmp_path, file):
    train(f"{code}:make", out=code.with_name("run"))
    copy = shutil.copytree(code.parent, tmp_path / "copy")
    assert score(copy / "run")["mean_length"] == 3
    (copy / file).write_text(CODE.replace("=3", "=5"))
    with pytest.raises(ValueError, match=REFUSED):
        score(copy / "run")
    code.write_text(CODE.replace("=3", "=4"))
    assert score(code.with_name("run"))["mean_length"] == 4
