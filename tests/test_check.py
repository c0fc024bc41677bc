"""`asyncrl check` names each fault, and passes sound envs."""

import json

import pytest
from support import ROOT, TOYS, command

BROKEN = ROOT / "tests" / "broken_envs.py"


def check(words):
    done = command("check", *words.split(), "--json")
    found = json.loads(done.stdout)
    assert done.returncode == bool(found["faults"]), done.stderr
    return found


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
    f"{BROKEN}:ForgetfulNim": "PettingZoo's API test",
    f"{TOYS}:Faulty --env-arg fault=segfault": "killed by SIGSEGV",
    f"{TOYS}:Faulty --env-arg fault=hang --set stall_limit=1": "in stuck_in_the_simulator",
}


@pytest.mark.parametrize("words", FAULTS, ids=lambda words: words.partition(":")[2])
def test_a_fault_is_named(words):
    assert FAULTS[words] in check(words)["faults"][0]


def test_a_file_that_hangs_as_it_is_imported_is_a_fault(tmp_path):
    (tmp_path / "env.py").write_text("import time\ntime.sleep(1000)\n")
    assert "has not answered for 1 s" in check(f"{tmp_path}/env.py:make --set stall_limit=1")["faults"][0]


SOUND = {
    "CartPole-v1": (15, 30),
    "CartPole-v1 --set batched=true": (15, 30),
    "ALE/Pong-v5 --env-arg max_num_frames_per_episode=40": (0, 0),
    "classic/tictactoe-v3": (0, 0),
    f"{WALKS}SameStep": (1, 1),
    f"{WALKS}Disabled": (1, 1),
    f"{ROOT}/examples/inventory.py:make --set mask=obs:fits": (0, 100),
}


@pytest.mark.parametrize("words", SOUND, ids=lambda words: words.rpartition("/")[2])
def test_a_sound_env_passes(words):
    found = check(words)
    assert found["faults"] == found["notes"] == [] and found["steps_per_second"] > 0
    assert SOUND[words][0] <= found["mean_return"] <= SOUND[words][1]


def test_an_unused_mask_and_a_time_limit_that_terminates_get_notes():
    assert "try --set mask=" in check(f"{ROOT}/tests/toy_games.py:Counters --set batched=true")["notes"][0]
    assert "terminate at step 4" in check(f"{TOYS}:Auction --set mask=info:legal")["notes"][0]


def test_a_bad_name_is_a_usage_error():
    done = command("check", "CartPol-v1")
    assert done.returncode == 2 and "Did you mean 'CartPole-v1'" in done.stderr
