"""`asyncrl check` names each fault, and passes sound envs."""

import json

import pytest
from support import ROOT, TOYS

import asyncrl.train.envs  # noqa: F401 (imported once here, and not again for every check)
from asyncrl.cli import main
from asyncrl.sampler import check as playing

BROKEN = ROOT / "tests" / "broken_envs.py"


@pytest.fixture
def check(monkeypatch, capfd):
    """Each env is played for less long than the command would."""
    for name, value in {"EPISODES": 30, "ENDLESS": 400, "REPEATED": 8}.items():
        monkeypatch.setattr(playing, name, value)

    def run(words):
        status = main(["check", *words.split(), "--json"])
        found = json.loads(capfd.readouterr().out)
        assert status == bool(found["faults"])
        return found

    return run


WALKS = f"{BROKEN}:walks --set batched=true --env-arg mode="
FAULTS = {
    f"{BROKEN}:Walk --env-arg fault=bounds": "bounds of obs['place']: element 0 is",
    f"{BROKEN}:Walk --env-arg fault=nan": "not finite",
    f"{BROKEN}:Walk --env-arg fault=seeding": "seeding: the same seed",
    f"{BROKEN}:Walk --env-arg fault=ending": "ending: no episode ended",
    f"{BROKEN}:Walk --env-arg fault=swapped": "its reward is a bool",
    f"{WALKS}SameStep --env-arg fault=reuse": "final_obs: it always equals",
    f"{WALKS}SameStep --env-arg declared=NextStep": "declares the autoreset_mode NextStep, but",
    f"{WALKS}NextStep --env-arg declared=SameStep": "must have an ended episode's 'final_obs'",
    f"{BROKEN}:Hasty --set batched=true": "uses the action that follows",
    f"{BROKEN}:SwappedRelay": "its reward is a bool",
    f"{BROKEN}:ForgetfulNim": "PettingZoo's API test: AssertionError: reward returned by last",
    f"{TOYS}:Faulty --env-arg fault=segfault": "killed by SIGSEGV",
    f"{TOYS}:Faulty --env-arg fault=hang --set stall_limit=1": "in stuck_in_the_simulator",
}


@pytest.mark.parametrize("words", FAULTS, ids=lambda words: words.partition(":")[2])
def test_a_fault_is_named(check, words):
    assert FAULTS[words] in check(words)["faults"][0]


def test_a_file_that_hangs_as_it_is_imported_is_a_fault(check, tmp_path):
    (tmp_path / "env.py").write_text("import time\ntime.sleep(1000)\n")
    assert "has not answered for 1 s" in check(f"{tmp_path}/env.py:make --set stall_limit=1")["faults"][0]


SOUND = {
    "CartPole-v1": (15, 30),
    "classic/tictactoe-v3": (0, 0),
    f"{ROOT}/tests/toy_games.py:Signal --env-arg masked=true": (0.5, 1.5),
    f"{WALKS}SameStep": (1, 1),
    f"{WALKS}NextStep": (1, 1),
}


@pytest.mark.parametrize("words", SOUND, ids=lambda words: words.rpartition("/")[2])
def test_a_sound_env_passes(check, words):
    found = check(words)
    assert found["faults"] == found["notes"] == [] and found["steps_per_second"] > 0
    assert SOUND[words][0] <= found["mean_return"] <= SOUND[words][1]


def test_a_time_limit_that_terminates_gets_a_note(check):
    assert "terminate at step 4" in check(f"{TOYS}:Auction")["notes"][0]


def test_the_env_is_closed(check, tmp_path):
    assert check(f"{BROKEN}:Closing --env-arg log={tmp_path}/log")["faults"] == []
    assert (tmp_path / "log").read_text() == "xx"  # The first was built only to read its spaces.


def test_a_bad_name_is_a_usage_error(capfd):
    assert main(["check", "CartPol-v1"]) == 2 and "Did you mean 'CartPole-v1'" in capfd.readouterr().err
