"""Older folders act as they did, and a new one holds no path of the machine that wrote it."""

import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from support import ROOT, TOYS
from toys import Echo

import asyncrl
from asyncrl.algos import BUILT_IN
from asyncrl.runs import checkpoint
from asyncrl.runs.toml import read_settings
from asyncrl.settings.resolve import fields_for

FIXTURES = ROOT / "tests" / "fixtures"
OLD = sorted(path.parent for path in FIXTURES.rglob("latest.pt"))
TINY = {"num_envs": 2, "rollout": 4, "hidden": 4}
POLE = """
import gymnasium
def make(limit): return gymnasium.make("CartPole-v1", max_episode_steps=int(limit.read_text()))
"""


def copied(name, tmp_path):
    return shutil.copytree(FIXTURES / "format-2-more" / name, tmp_path / name)


def edit(folder, old, new):
    text = (folder / "settings.toml").read_text()
    assert old in text
    (folder / "settings.toml").write_text(text.replace(old, new))


@pytest.mark.parametrize("folder", OLD, ids=lambda path: path.name)
def test_a_migration_gives_every_key_and_the_settings_file_agrees(folder):
    """A new key fails here until `migrations.ABSENT` has the value that older runs had."""
    settings = checkpoint.read(folder / "latest.pt")["settings"]
    assert fields_for(BUILT_IN[settings["algo"]]).keys() - settings.keys() == set()
    assert read_settings(folder / "settings.toml").keys() == settings.keys()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("sac-soap-replay", {"lr_decay": (True, 200_000), "pessimism": 0.5, "soap_outputs": 64, "obs_limit": 3}),
        ("ppo-learners", {"on_policy": True, "action_std": 0.6, "lr_decay": True}),
        ("ppo-teams-pool", {"pool": 2, "action_floor": 0.1}),
        ("a3c-teams", {"on_policy": True, "device": "cpu", "lr_decay": 2_000_000}),
    ],
)
def test_a_format_2_folder_evaluates_and_resumes_with_its_own_values(name, kept, tmp_path, capsys):
    folder = copied(name, tmp_path)
    before = torch.load(folder / "latest.pt")
    assert asyncrl.evaluate(folder, episodes=2, workers=0)["episodes"] == 2
    result = asyncrl.run(resume=folder, steps=before["monitor"]["steps"] + 16, workers=0)
    assert result.settings.items() >= kept.items()
    assert "settings.toml" not in capsys.readouterr().err
    after = torch.load(folder / "latest.pt")
    assert after["format"] == 3 and after["settings"].items() >= kept.items()
    assert after["agent"]["optimizer"]["0/updates"] > before["agent"]["optimizer"]["0/updates"] > 0


@pytest.mark.parametrize(("algo", "env"), [("a3c", "CartPole-v1"), ("ppo", "CartPole-v1"), ("sac", "Pendulum-v1")])
def test_a_checkpoint_and_a_result_hold_every_value_of_their_algorithm_and_no_other(tmp_path, algo, env):
    result = asyncrl.run(env, algo=algo, steps=8, workers=0, settings=TINY, out=tmp_path)
    assert torch.load(tmp_path / "latest.pt")["settings"] == result.settings
    assert result.settings.keys() == fields_for(BUILT_IN[algo]).keys()


def test_a_run_on_learners_keeps_on_policy_when_one_trainer_resumes_it(tmp_path):
    settings = TINY | {"preset": "cleanrl", "learners": 2, "minibatches": 1}
    asyncrl.run("CartPole-v1", steps=8, settings=settings, out=tmp_path)
    assert asyncrl.run(resume=tmp_path, steps=16, workers=0).settings["on_policy"]


def test_an_edit_to_an_old_settings_file_counts_and_a_deleted_line_does_not(tmp_path, told):
    folder = copied("sac-soap-replay", tmp_path)
    edit(folder, "lr_halving_steps = 200000", "lr_halving_steps = 50")
    edit(folder, "lr = 0.002\n", "")
    settings = asyncrl.run(resume=folder).settings
    assert (settings["lr_decay"], settings["lr"]) == ((True, 50), 0.002)
    assert "taking its lr_decay\n" in told.text


def test_an_old_settings_file_starts_a_run_with_its_old_values():
    settings = asyncrl.run(settings=read_settings(FIXTURES / "format-2-more/sac-soap-replay/settings.toml")).settings
    assert (settings["lr_decay"], settings["pessimism"]) == ((True, 200_000), 0.5)


def test_a_resume_never_resets_soap_for_another_soap_outputs(tmp_path):
    folder = copied("sac-soap-replay", tmp_path)
    edit(folder, "soap_outputs = 64", "soap_outputs = 2")
    with pytest.raises(ValueError, match="soap_outputs is 64 in the checkpoint"):
        asyncrl.run(resume=folder, steps=200)


def test_extra_state_that_was_stored_as_a_bare_tensor_is_restored(tmp_path):
    class Counting(torch.nn.Linear):
        def get_extra_state(self):
            return torch.zeros(())

        def set_extra_state(self, state):
            self.count = int(state)

    def model(space):
        return Counting(4, 2)

    asyncrl.run("CartPole-v1", steps=8, workers=0, settings=TINY, model=model, out=tmp_path)
    saved = torch.load(tmp_path / "latest.pt")
    del saved["agent"]["tallies"]["packed/policy.encoder.model._extra_state"]
    saved["agent"]["policy"]["encoder.model._extra_state"] = torch.tensor(7)
    torch.save(saved | {"format": 2}, tmp_path / "old.pt")
    assert asyncrl.load(tmp_path / "old.pt", model=model).network.count == 7


@pytest.fixture
def project(tmp_path):
    """A run in a project's folder, on an env from a file there that reads another."""
    (home := tmp_path / "first").mkdir()
    (home / "pole.py").write_text(POLE)
    (home / "limit.txt").write_text("3")
    settings = TINY | {"wrappers": f"{TOYS}:Bonus", "save_replay": True, "replay_start": 16, "batch_size": 4}
    options = {"env_kwargs": {"limit": home / "limit.txt"}, "settings": settings, "out": home / "runs" / "a"}
    result = asyncrl.run(f"{home}/pole.py:make", algo="dqn", steps=32, workers=0, **options)
    asyncrl.save(result.policy, home / "runs" / "a" / "policy.pt")
    return home


def test_a_run_stores_no_path_of_its_machine(project):
    for file in (project / "runs" / "a").iterdir():
        assert (
            project.name.encode() not in file.read_bytes() and str(Path(TOYS).parent).encode() not in file.read_bytes()
        )
    assert tomllib.loads((project / "runs/a/settings.toml").read_text())["env"] == "./../../pole.py:make"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("moved", "run"), [(".", "second/runs/a"), ("runs/a", "second")])
def test_a_run_finds_its_files_after_a_move_with_them_or_without(project, tmp_path, capsys, moved, run):
    (project / moved).rename(tmp_path / "second")
    assert asyncrl.evaluate(tmp_path / run, episodes=1)["mean_length"] == 3
    assert asyncrl.run(settings=read_settings(tmp_path / run / "settings.toml")).metrics["mean_length"] == 3
    assert asyncrl.run(resume=tmp_path / run, steps=40).metrics["q_loss"] is not None  # The replay memory is back.
    assert "edited" not in capsys.readouterr().err


def test_a_distant_path_is_asked_for_where_its_record_is_not(tmp_path, monkeypatch):
    asyncrl.run(Echo, steps=8, workers=0, env_kwargs={"data": Path("/made/up")}, settings=TINY, out=tmp_path / "run")
    asyncrl.evaluate(tmp_path / "run", env=Echo, episodes=1)
    assert Echo.given == {"data": Path("/made/up")}
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    with pytest.raises(ValueError, match="did not keep its env's data"):
        asyncrl.evaluate(tmp_path / "run", env=Echo)


def test_a_home_that_cannot_be_written_does_not_stop_a_run(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    asyncrl.run(f"{TOYS}:Counter", steps=8, workers=0, settings=TINY, out=tmp_path / "run")
    assert asyncrl.evaluate(tmp_path / "run", env=f"{TOYS}:Counter", episodes=1)["episodes"] == 1
