"""The path of a device with its own memory: on a stand-in whose copies finish late, and on CUDA where there is one."""

import os
from functools import partial

import numpy as np
import pytest
import torch
from support import ROOT, python, succeed
from toys import Counter, Recall

import asyncrl
from asyncrl.algos.qlearning import q_values
from asyncrl.sampler.pool import Pool
from asyncrl.train import trainer
from asyncrl.train.agent import Replica
from asyncrl.train.device import Device


class LateDevice(Device):
    """An upload from pinned memory reads its source only when something needs the result."""

    staged = True

    def __init__(self):
        self.pinned, self.copies, self.uploaded = [], [], 0

    def pin(self, arrays):
        self.pinned = list(arrays)

    def upload(self, array, out=None):
        if not any(np.may_share_memory(array, pinned) for pinned in self.pinned):
            return super().upload(array.copy(), out)
        self.uploaded += len(array)
        self.copies.append((array, out.fill_(77)))
        return out

    def synchronize(self):
        while self.copies:
            super().upload(*self.copies.pop(0))

    def capture(self, function):
        return lambda *args: (self.synchronize(), function(*args))[1]

    def download(self, tensor):
        self.synchronize()
        return tensor.numpy().copy()


@pytest.fixture
def late(monkeypatch):
    def submit(*args, original=Pool.submit):
        assert not device.copies, "a row was released before its copy finished"
        original(*args)

    device = LateDevice()
    monkeypatch.setattr(trainer, "open_device", lambda *args, **kwargs: device)
    monkeypatch.setattr(Pool, "submit", submit)
    return device


def test_each_observation_crosses_once_and_reaches_the_learner_whole(late, monkeypatch):
    def batch(self, rollout, original=trainer.Learner.batch):
        seen.append(rollout.obs[0].clone())
        return original(self, rollout)

    seen = []
    monkeypatch.setattr(trainer.Learner, "batch", batch)
    settings = {"num_envs": 6, "rollout": 4}
    result = asyncrl.run(partial(Counter, 1000), algo="impala", steps=240, workers=2, settings=settings)
    assert late.uploaded == result.steps == 240
    assert (torch.cat(seen)[..., 1] == torch.arange(40)[:, None]).all()


@pytest.mark.parametrize("optimizer", ["rmsprop", "adam"])
def test_the_devices_optimizer_equals_the_native_one(request, optimizer):
    def weights():  # one rollout, so that both act with the same weights
        settings = {"optimizer": optimizer, "normalize_obs": False, "eps": 1e-5}
        return asyncrl.run(
            "CartPole-v1", steps=1, workers=0, seed=1, device="cpu", settings=settings
        ).policy.state_dict()

    native = weights()
    request.getfixturevalue("late")
    torch.testing.assert_close(weights(), native, atol=1e-4, rtol=0)


def test_a_target_network_off_the_cpu_never_uses_the_native_kernel():
    policy = asyncrl.run("asyncrl/Catch-v0", algo="dqn", steps=1, workers=0, device="cpu").policy
    elsewhere = Replica(policy, torch.device("meta"), native=True).policy
    assert q_values(elsewhere, [torch.zeros(5, 1, 20, 20, device="meta")], None).shape == (5, 3)


CASES = [
    ("CartPole-v1", "ppo", 300, {}),
    ("asyncrl/Catch-v0", "impala", 0.8, {}),
    (Recall, "ppo", 0.9, {"lstm": 16}),
    ("CartPole-v1", "dqn", 60, {"priority_alpha": 0.5, "target_device": "cpu"}),
]


@pytest.mark.parametrize(("env", "algo", "target", "settings"), CASES)
def test_learning_on_the_stand_in(late, env, algo, target, settings):
    assert asyncrl.run(env, algo=algo, target_return=target, workers=1, seed=1, settings=settings).reached_target


def test_no_cuda_call_comes_before_the_fork_or_inside_a_worker(tmp_path, monkeypatch):
    def note(event):
        with (tmp_path / "events").open("a") as file:
            print(event, os.getpid(), file=file)
        return False

    for name in ("is_available", "device_count", "cudart", "_lazy_init", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: note("cuda"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: note("cuda"))
    monkeypatch.setattr(os, "fork", lambda original=os.fork: note("fork") or original())
    for algo in ("a3c", "ppo"):
        asyncrl.run("CartPole-v1", algo=algo, steps=3000, workers=2)
    events = (tmp_path / "events").read_text().splitlines()
    ours = [event.split()[0] for event in events if event.endswith(f" {os.getpid()}")]
    assert "fork" not in ours[ours.index("cuda") :]
    assert sum(event.startswith("cuda") for event in events) == ours.count("cuda")


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:could not")  # pinning and capture must really work
@pytest.mark.parametrize(
    ("env", "algo", "target", "settings"), [*CASES, ("asyncrl/Catch-v0", "ppo", 0.8, {"bf16": True})]
)
def test_learning_on_cuda(env, algo, target, settings):
    assert asyncrl.run(env, algo=algo, target_return=target, device="cuda", seed=1, settings=settings).reached_target


@pytest.mark.gpu
def test_both_modes_restarts_and_a_move_to_the_cpu_in_a_host_that_has_used_cuda(tmp_path):
    assert "done" in python(
        f"""
        import asyncrl, torch
        torch.ones(3, device="cuda", requires_grad=True).sum().backward()
        asyncrl.run("CartPole-v1", algo="a3c", steps=5000)
        asyncrl.run("toys.py:Faulty", steps=9000, device="cuda", env_kwargs={{"once": "{tmp_path}/once"}},
                    settings={{"max_restarts": 1}}, out="{tmp_path}/run")
        assert asyncrl.run(resume="{tmp_path}/run", steps=12000, device="cpu").metrics["restarts"] == 1
        print("done")
        """,
        cwd=ROOT / "tests",
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["actors_and_replay", "two_models"])
def test_the_examples_on_cuda(name):
    assert succeed(ROOT / "examples" / f"{name}.py", module=None)
