"""Whatever goes wrong, in any layout: one clear message, a checkpoint, and nothing left behind."""

import gc
import os
import signal
import time
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from layouts import SMALL, flags, over_layouts
from support import TOYS, descendants, launched, open_resources, wait_until
from toys import Faulty, Slow

import asyncrl
from asyncrl.core.host import alive
from asyncrl.runs.metrics import read_metrics

pytestmark = pytest.mark.filterwarnings("ignore:the setting")
forked = over_layouts("serial")
in_either_mode = pytest.mark.parametrize("algo", ["a3c", "ppo"])


def assert_finite_checkpoint(folder):
    saved = torch.load(folder / "latest.pt", weights_only=True)
    assert all(tensor.isfinite().all() for part in saved["agent"].values() for tensor in part.values())
    return saved["monitor"]["steps"]


@forked
@pytest.mark.parametrize(
    ("fault", "place", "cause"),
    [
        *(("raise", place, "raised ZeroDivisionError.*Traceback") for place in ("init", "step")),
        *(("segfault", place, "killed by SIGSEGV") for place in ("init", "reset")),
        ("hang", "step", "has not answered.*stuck_in_the_simulator"),
        ("nan", "step", "its observation is not finite"),
        ("inf", "step", "its reward is not finite"),
    ],
)
def test_a_failing_env_ends_the_run_or_is_replaced(tmp_path, layout, fault, place, cause):
    def run(name, **settings):
        env = partial(Faulty, fault, place, 100, tmp_path / f"{name}-once")
        settings |= {**layout, "stall_limit": 1 if fault == "hang" else 60}
        done = {"callback": lambda row: row["restarts"] and row["steps"] > 1200}
        return asyncrl.run(env, steps=10**8, settings=settings, out=tmp_path / name, **done)

    asyncrl.SharedArrays({"x": 0})  # starts the resource tracker
    gc.collect()
    before = open_resources()
    with pytest.raises(asyncrl.WorkerError, match=rf"(?s)^env \d+ \(worker \d\).*{cause}"):
        run("fatal")
    assert time.time() - (tmp_path / "fatal-once").stat().st_mtime < (6 if fault == "hang" else 4)
    assert place == "init" or assert_finite_checkpoint(tmp_path / "fatal") > 0
    assert run("restarted", max_restarts=1).metrics["restarts"] == 1
    gc.collect()
    assert open_resources() == before


@forked
def test_restarts_run_out(layout):
    with pytest.raises(asyncrl.WorkerError, match="SIGKILL"):
        asyncrl.run(partial(Faulty, "kill"), steps=10**8, settings={**layout, "max_restarts": 3})


@forked
def test_a_merely_slow_env_survives(layout):
    settings = {**layout, "stall_limit": 0.3}  # less than a rollout takes
    assert asyncrl.run(partial(Slow, 0.02), steps=40, settings=settings).steps >= 40


@over_layouts()
def test_a_loss_that_is_not_finite_is_named_and_never_applied(tmp_path, layout):
    class Explodes(torch.nn.Linear):
        calls = 0

        def forward(self, obs):
            self.calls += torch.is_grad_enabled()
            return super().forward(obs) / (self.calls < 50)

    with pytest.raises(FloatingPointError, match=f"the {layout['algo']} loss or its gradient is not finite"):
        asyncrl.run("CartPole-v1", model=lambda space: Explodes(4, 4), settings=layout, out=tmp_path)
    assert assert_finite_checkpoint(tmp_path) > 0


def kill_a_worker(pid, number):
    os.kill([each for each in descendants(pid) if alive(each)][-1], number)


def twice(pid, number):
    os.killpg(pid, number)
    time.sleep(0.03)
    os.killpg(pid, number)


@forked
@pytest.mark.parametrize(
    ("send", "number", "status", "message"),
    [
        (os.killpg, signal.SIGINT, 130, "asyncrl: interrupted"),
        (twice, signal.SIGINT, 130, "asyncrl: interrupted"),
        (os.killpg, signal.SIGTERM, 143, "asyncrl: terminated"),
        (os.killpg, signal.SIGHUP, 129, "asyncrl: terminated"),
        (kill_a_worker, signal.SIGKILL, 1, "was killed by SIGKILL"),
        (os.kill, signal.SIGKILL, -9, "steps/s"),
        (os.killpg, signal.SIGKILL, -9, "steps/s"),
    ],
)
def test_signals_in_mid_run(tmp_path, layout, send, number, status, message):
    settings = layout | {"steps": 10**9, "checkpoint_seconds": 0 if status == -9 else 1000}  # A kill may hit a save.
    with launched("run", "CartPole-v1", "--out", tmp_path, *flags(settings)) as process:
        wait_until(lambda: (path := tmp_path / "metrics.jsonl").exists() and path.read_text().count("\n") > 3, 60)
        send(process.pid, number)
        _, errors = process.communicate(timeout=6)
    assert process.returncode == status
    assert message in errors.splitlines()[-1] and "Traceback" not in errors
    logged = list(read_metrics(tmp_path / "metrics.jsonl"))[-1]["steps"]
    assert assert_finite_checkpoint(tmp_path) >= (logged if status > 0 else 1)


@over_layouts()
@pytest.mark.parametrize("number", [signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGHUP])
def test_each_signal_that_ends_a_job_saves_first_unless_it_is_ignored(tmp_path, layout, number):
    def run(name):
        def send(row):
            sent_at.append(row["steps"])
            signal.raise_signal(number)

        sent_at.clear()
        return asyncrl.run(Slow, steps=120, settings=layout, out=tmp_path / name, callback=send)

    sent_at = []
    previous = signal.signal(number, signal.SIG_IGN)
    try:
        assert run("nohup").steps >= 120
        signal.signal(number, signal.SIG_DFL)
        with pytest.raises(SystemExit) as stop:
            run("ended")
    finally:
        signal.signal(number, previous)
    assert (stop.value.code, assert_finite_checkpoint(tmp_path / "ended")) == (128 + number, sent_at[0])


@forked
@pytest.mark.parametrize("limit", ["stall_limit", "time_limit"])
def test_both_limits_hold_when_a_worker_is_stopped(layout, limit):
    def stop_worker(row):
        if not stopped:
            stopped.append(descendants(os.getpid())[-1])
            os.kill(stopped[0], signal.SIGSTOP)

    stopped, began = [], time.monotonic()
    with pytest.raises(asyncrl.WorkerError, match="stopped") if limit == "stall_limit" else nullcontext():
        asyncrl.run(Slow, steps=10**9, settings={**layout, limit: 1}, callback=stop_worker)
    assert stopped and time.monotonic() - began < 8


@in_either_mode
@pytest.mark.parametrize(("fault", "cause"), [("huge", "observation"), ("rich", "reward")])
def test_a_value_too_large_for_the_network_is_named_and_spoils_nothing(tmp_path, algo, fault, cause):
    class Diverging(Faulty):
        observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

        def step(self, action):
            obs, reward, *rest = super().step(action)
            bad = self.left <= 0
            return (
                np.array([1e300]) if bad and fault == "huge" else obs,
                1e39 if bad and fault == "rich" else reward,
                *rest,
            )

    with pytest.raises(asyncrl.WorkerError, match=f"env 0: its {cause}"):
        asyncrl.run(partial(Diverging, "none"), algo=algo, workers=0, settings=SMALL, out=tmp_path)
    assert assert_finite_checkpoint(tmp_path) == 80


@in_either_mode
def test_a_checkpoint_that_is_not_finite_never_replaces_a_good_one(tmp_path, algo):
    class Spoils(torch.nn.Linear):
        def __init__(self, space):
            super().__init__(2, 2)
            self.register_buffer("total", torch.ones(()))
            self.register_buffer("always", torch.tensor(-np.inf))

        def forward(self, obs):
            self.total = self.total * 10
            return super().forward(obs)

    with pytest.raises(FloatingPointError, match=r"model\.total is not finite"):
        asyncrl.run(Slow, algo=algo, workers=0, model=Spoils, settings={**SMALL, "checkpoint_seconds": 0}, out=tmp_path)
    assert 1e9 < asyncrl.load(tmp_path, checkpoint="latest", model=Spoils).encoder.model.total < np.inf


@in_either_mode
@pytest.mark.parametrize("stage", ["importing", "building envs"])
def test_ctrl_c_at_start_up(tmp_path, algo, stage):
    env = f"{TOYS}:Faulty", "--env-arg=fault=hang", "--env-arg=place=init", f"--env-arg=once={tmp_path}/once"
    with launched("run", *env, "--algo", algo, fresh=stage == "importing") as process:
        if stage == "importing":
            wait_until(lambda: "libtorch" in open(f"/proc/{process.pid}/maps").read())  # noqa: SIM115
        else:
            wait_until((tmp_path / "once").exists, 60)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=6)
    assert (process.returncode, errors) == (130, "asyncrl: interrupted\n")
