"""Weights & Biases, offline, with its error reports and its look at the machine turned off."""

import importlib.util
import json
import struct
import sys
from unittest.mock import Mock

import pytest
from support import ROOT, TOYS, succeed

import asyncrl

SCRIPT = f"""
import os, sys
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CONFIG_DIR=".", WANDB_CACHE_DIR=".")
os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_MACHINE_INFO="true", WANDB_X_DISABLE_META="true")
sys.path.append({str(ROOT / "tests")!r})
import asyncrl, support
settings = {{"wandb": "tests", "num_envs": 2, "rollout": 16, "log_steps": 32}}
asyncrl.run("CartPole-v1", steps=64, workers=1, settings=settings, out="run")
assert not support.descendants(os.getpid())
asyncrl.run(resume="run", steps=128, settings={{"lr": 0.125}})
"""


def records(path):
    """After a header of 7 bytes, each record has a checksum, its length and a type. These files have one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = path.read_bytes(), 7
    while at < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, at)
        yield Record.FromString(data[at + 7 : at + 7 + length])
        at += 7 + length


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_a_resumed_run_continues_its_record_with_the_same_rows_as_its_folder(tmp_path):
    if not importlib.util.find_spec("wandb"):
        pytest.skip("this needs the wandb extra, which is too large for the dev extra")
    (tmp_path / "script.py").write_text(SCRIPT)
    succeed(tmp_path / "script.py", module=None, cwd=tmp_path)
    found = [each for path in sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb")) for each in records(path)]
    runs = {(each.run.project, each.run.run_id) for each in found if each.HasField("run")}
    assert runs == {("tests", (tmp_path / "run" / "wandb-id").read_text())}
    configs = [config for each in found if "lr" in (config := values(each.config.update))]
    assert [(each["env"], each["lr"]) for each in configs] == [("CartPole-v1", 0.001), ("CartPole-v1", 0.125)]
    sent = [values(each.history.item) for each in found if each.HasField("history")]
    rows = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [(row["steps"], row["entropy"]) for row in sent] == [(row["steps"], row["entropy"]) for row in rows]
    assert [row["steps"] for row in sent] == [32, 64, 96, 128]


def test_a_stand_in_for_wandb_gets_the_rows_under_one_id_and_learns_of_a_failure(tmp_path, monkeypatch):
    wandb = Mock(run=None, __spec__=Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    settings = {"wandb": True, "num_envs": 2, "rollout": 16, "log_steps": 32}
    asyncrl.run("CartPole-v1", steps=64, workers=0, settings=settings, out=tmp_path)
    with pytest.raises(ZeroDivisionError):
        asyncrl.run(resume=tmp_path, steps=128, callback=lambda row: 1 / 0)
    record = wandb.init.return_value
    assert [call.kwargs["id"] for call in wandb.init.call_args_list] == [(tmp_path / "wandb-id").read_text()] * 2
    assert [call.args[0]["steps"] for call in record.config.update.call_args_list] == [64, 128]
    assert [call.args[0]["steps"] for call in record.log.call_args_list] == [32, 64, 96]
    assert [call.kwargs["exit_code"] for call in record.finish.call_args_list] == [0, 1]
    assert not wandb.teardown.called  # The host has imported wandb, and may have records of its own.


def test_wandb_gets_no_secret_and_no_command_line_that_could_hold_one(tmp_path, monkeypatch):
    wandb = Mock(run=None, __spec__=Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    kwargs, settings = {"api_key": "made-up-0123", "level": 3}, {"wandb": True, "num_envs": 2, "rollout": 4}
    asyncrl.run(f"{TOYS}:Echo", env_kwargs=kwargs, steps=8, workers=0, settings=settings, out=tmp_path)
    assert "made-up" not in str(wandb.mock_calls) and wandb.Settings.call_args.kwargs["x_disable_meta"]
    assert wandb.init.return_value.config.update.call_args.args[0]["env_kwargs"]["level"] == 3


def test_it_needs_a_run_folder():
    with pytest.raises(ValueError, match="wandb needs a run folder"):
        asyncrl.run("CartPole-v1", workers=0, settings={"wandb": True})
