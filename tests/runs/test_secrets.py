"""A key, a token or a password is stored nowhere, and is asked for again."""

import pickle
import traceback
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from toys import Echo

import asyncrl
from asyncrl.algos import PPO
from asyncrl.runs.plain import is_missing
from asyncrl.runs.redaction import redacted

KEY = "made-up-0123456789"
TINY = {"num_envs": 2, "rollout": 4, "hidden": 4}
train = partial(asyncrl.run, steps=8, workers=0, settings=TINY)


def holders(folder):
    return [file.name for file in folder.iterdir() if KEY.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("kwargs", "is_secret"),
    [
        *(({name: KEY}, True) for name in ("api_key", "apiKey", "HF_TOKEN", "client_secret", "passwd", "db_pass")),
        ({"server": {"headers": {"Authorization": KEY}}}, True),
        ({"servers": [{"password": 1234}]}, True),
        ({"tokens": (KEY, KEY.encode())}, True),
        ({"url": f"postgres://me:{KEY}@host/db"}, True),
        ({"num_keys": 3, "max_tokens": 512, "has_key": True, "api_key": None, "key_reward": 0.5}, False),
        ({"passengers": "many", "url": "http://host:80/a"}, False),
    ],
)
def test_what_counts_as_a_secret(kwargs, is_secret):
    kept = redacted({"env_kwargs": kwargs})["env_kwargs"]
    assert (is_missing(kept), kept != kwargs, KEY in repr(kept)) == (is_secret, is_secret, False)


def test_no_file_holds_a_secret_and_a_new_one_changes_no_task(tmp_path):
    def callback(row, run):
        run.set_attr("session_token", KEY) if row["steps"] > 32 else None

    kwargs = {"login": {"user": "me", "api_key": KEY}, "level": 2}
    settings = TINY | {"save_replay": True, "replay_start": 32, "batch_size": 4}
    result = train(Echo, algo="dqn", steps=32, env_kwargs=kwargs, settings=settings, out=tmp_path)
    assert holders(tmp_path) == [] and KEY.encode() not in pickle.dumps(result.policy)
    for opening in (partial(asyncrl.evaluate, tmp_path), partial(asyncrl.run, resume=tmp_path)):
        with pytest.raises(ValueError, match="did not keep its env's login: give that again"):
            opening()
    again = {"login": {"user": "me", "api_key": "another"}}
    assert asyncrl.run(Echo, resume=tmp_path, steps=40, env_kwargs=again, callback=callback).metrics["q_loss"]
    assert Echo.given == again | {"level": 2} and holders(tmp_path) == []


def test_a_saved_policy_has_no_env_arguments_and_is_not_scored_without_them(tmp_path):
    policy = train(Echo, env_kwargs={"customer": KEY}).policy
    assert asyncrl.evaluate(policy, episodes=1)["episodes"] == 1
    asyncrl.save(policy, tmp_path / "shared.pt")
    assert holders(tmp_path) == [] and torch.load(tmp_path / "shared.pt")["settings"]["env_kwargs"] == {}
    with pytest.raises(ValueError, match="did not keep its env's customer"):
        asyncrl.evaluate(tmp_path / "shared.pt")
    assert asyncrl.evaluate(tmp_path / "shared.pt", episodes=1, env_kwargs={"customer": "you"})["episodes"] == 1


def test_an_algorithms_own_secret_is_asked_for_again_unless_it_was_the_default(tmp_path):
    class Reporting(PPO):
        @dataclass(frozen=True)
        class Config(PPO.Config):
            token: str = ""
            obs_key: str = KEY

    train("CartPole-v1", algo=Reporting, settings=TINY | {"token": KEY}, out=tmp_path)
    assert holders(tmp_path) == [] and asyncrl.load(tmp_path, algo=Reporting).head == "actor-critic"
    with pytest.raises(ValueError, match="did not keep its token: give that again with --set"):
        asyncrl.run(resume=tmp_path)
    assert asyncrl.run(resume=tmp_path, settings={"token": KEY}).settings["obs_key"] == KEY


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_that_quotes_the_envs_arguments_hides_a_secret(workers):
    with pytest.raises(asyncrl.WorkerError, match="api_key") as caught:
        train("CartPole-v1", workers=workers, env_kwargs={"api_key": KEY})
    assert KEY not in "".join(traceback.format_exception(caught.value))
