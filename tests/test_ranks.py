"""Several ranks on gloo, and several seeds."""

import json
import os
import signal
import socket

import pytest
import torch
from support import TOYS, as_json, command, descendants, launched, processes, wait_until
from toys import Slow

import asyncrl
from asyncrl.algos.batch import Batch, Steps
from asyncrl.core.host import alive
from asyncrl.train.agent import Agent, build_policy
from asyncrl.train.device import Device
from asyncrl.train.learner import Learner
from asyncrl.train.metrics import read_metrics
from asyncrl.train.settings import Settings
from asyncrl.train.team import Team


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_two_ranks(function):
    def rank_of(rank, port):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE="2")
        return function(rank)

    return asyncrl.Workers(rank_of, count=2, args=(free_port(),)).join()


def test_one_update_equals_a_single_ranks_on_the_joined_batch():
    def update(columns):
        torch.manual_seed(0)
        s = Settings(algo="impala", eps=1.0, lr=1.0, max_norm=1e9)  # so that the step follows the gradient's size
        box = {"kind": "Box", "shape": [3], "dtype": "float32", "low": -1, "high": 1}
        agent, team = Agent(build_policy((box, box), s, None), s), Team()
        obs, choices, rewards = (torch.randn(5, 4, *shape)[:, columns] for shape in ([3], [3], []))
        team.join(torch.device("cpu"), 30)
        steps = Steps([obs], None, rewards > 9, None, choices)
        before = agent.params["weights"].copy()
        Learner(agent, s, Device(), team, 0, 0).update(
            Batch(steps, rewards - 4, rewards, rewards * 0 + 0.9, rewards[0])
        )
        return torch.tensor(agent.params["weights"] - before)

    first, second = on_two_ranks(lambda rank: update(slice(2 * rank, 2 * rank + 2)))
    assert torch.equal(first, second) and first.abs().max() > 0.01
    torch.testing.assert_close(first, asyncrl.Workers(lambda rank: update(slice(4))).join()[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("algo", ["ppo", "impala", "dqn"])
def test_uneven_ranks_keep_identical_weights_and_stop_together(algo, tmp_path):
    def train(rank):
        settings = {"num_envs": 4, "rollout": 8, "replay_start": 50, "log_seconds": 0, "normalize_obs": True}
        stop = {"callback": lambda row: rank == 1 and row["steps"] >= 640}
        result = asyncrl.run(
            lambda: Slow(0.002 * rank), algo=algo, device="cpu", settings=settings, out=tmp_path, **stop
        )
        return result.steps, result.policy.state_dict()

    first, second = on_two_ranks(train)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [row["steps"] for row in read_metrics(tmp_path / "metrics.jsonl")] == list(range(64, 641, 64))


def test_two_launchers_as_two_nodes_solve_cartpole():
    launcher = "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    job = (
        "-m",
        "asyncrl",
        "run",
        "CartPole-v1",
        "--algo=impala",
        "--target-return=475",
        "--seed=1",
        "--device=cpu",
        "--json",
    )
    with (
        launched(*launcher, "--node-rank=0", *job, module="torch.distributed.run") as first,
        launched(*launcher, "--node-rank=1", *job, module="torch.distributed.run") as second,
    ):
        out, err = first.communicate(timeout=100)
        assert first.returncode == 0, err
        assert json.loads(out)["reached_target"] and second.communicate(timeout=20)[0] == ""


def test_torchrun_resumes_from_the_checkpoint_after_a_rank_dies(tmp_path):
    launcher = "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    job = "-m", "asyncrl", "run", "CartPole-v1", "--steps=60000", "--device=cpu", "--out", tmp_path, "--json"
    with launched(*launcher, *job, module="torch.distributed.run") as process:
        wait_until(lambda: (path := tmp_path / "metrics.jsonl").exists() and path.read_text(), 60)
        before, family = read_metrics(tmp_path / "metrics.jsonl")[0], descendants(process.pid)
        os.kill(max(pid for pid, parent, *_ in processes() if parent == process.pid), signal.SIGKILL)
        out, err = process.communicate(timeout=100)
    assert process.returncode == 0, err
    assert json.loads(out)["steps"] >= 60_000 and read_metrics(tmp_path / "metrics.jsonl")[0] == before
    assert not any(map(alive, family))


def test_ranks_with_no_launcher_and_one_that_fails(tmp_path):
    assert as_json("run", "CartPole-v1", "--ranks=2", "--steps=1", "--device=cpu", "--set=pin=true")["steps"] == 2048
    fault = f"--env-arg=once={tmp_path}/once", "--env-arg=after=200", "--out", tmp_path / "run"
    done = command("run", f"{TOYS}:Faulty", "--ranks=2", "--device=cpu", *fault)
    assert done.returncode == 1 and "the simulator broke" in done.stderr
    assert (tmp_path / "run" / "latest.pt").exists()


def test_seeds_side_by_side(tmp_path):
    row = as_json("run", "CartPole-v1", "--seeds=1,2", "--steps=3000", "--workers=0", "--device=cpu", "--out", tmp_path)
    alone = [asyncrl.run("CartPole-v1", seed=seed, steps=3000, workers=0, device="cpu").mean_return for seed in (1, 2)]
    assert [run["mean_return"] for run in row["runs"]] == alone
    assert (row["mean_return"], row["mean_return_std"]) == pytest.approx(
        (sum(alone) / 2, abs(alone[0] - alone[1]) / 2**0.5)
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["seed-1", "seed-2"]
