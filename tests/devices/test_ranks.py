"""Several ranks on gloo, and several seeds."""

import json
import os
import signal
import socket

import gymnasium as gym
import pytest
import torch
from parts import BOX, PLAIN_STEP, algorithm, learn, rollout, weights
from support import ROOT, TOYS, as_json, command, descendants, launched, processes, wait_until
from toys import Slow

import asyncrl
from asyncrl.core.host import alive
from asyncrl.devices.distributed import peers_from_environment
from asyncrl.runs.metrics import read_metrics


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
        distributed = peers_from_environment()
        distributed.join(torch.device("cpu"), 30)
        made, whole = algorithm("impala", BOX, BOX, distributed=distributed, **PLAIN_STEP), rollout(continuous=True)[0]
        batch = whole._replace(state=torch.zeros(4, 0)).select(torch.arange(4)[columns])._replace(state=None)
        before = weights(made)
        learn(
            made, batch._replace(ends=whole.ends._replace(obs=[whole.ends.obs[0][columns]], truncated=torch.zeros(0)))
        )
        return weights(made) - before

    first, second = on_two_ranks(lambda rank: update(slice(2 * rank, 2 * rank + 2)))
    assert torch.equal(first, second) and first.abs().max() > 0.01
    torch.testing.assert_close(first, asyncrl.Workers(lambda rank: update(slice(4))).join()[0], atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:the setting")
@pytest.mark.parametrize("algo", ["ppo", "impala", "dqn", "pqn", "sac", f"{ROOT}/examples/td3.py:TD3"])
def test_uneven_ranks_keep_identical_weights_and_stop_together(algo, tmp_path):
    def train(rank):
        settings = {"num_envs": 4, "rollout": 8, "replay_start": 50, "log_seconds": 0, "normalize_obs": True}
        settings |= {"hidden": 8, "replay_ratio": 8, "target_kl": 1e-4, "epochs": 2, "minibatches": 2}
        settings |= {"optimizer": "soap"} if algo == "pqn" else {}

        def make():
            env = Slow(0.001 * rank)
            box = gym.wrappers.TransformAction(env, lambda action: action[0], BOX)
            return box if algo == "sac" or "td3" in algo else env

        stop = {"callback": lambda row: rank == 1 and row["steps"] >= 640}
        result = asyncrl.run(make, algo=algo, device="cpu", settings=settings, out=tmp_path, **stop)
        return result.steps, result.policy.state_dict()

    first, second = on_two_ranks(train)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [row["steps"] for row in read_metrics(tmp_path / "metrics.jsonl")] == list(range(64, 641, 64))


@pytest.mark.learns
def test_two_launchers_as_two_nodes_learn_cartpole():
    launcher = "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    job = (
        "-m",
        "asyncrl",
        "run",
        "CartPole-v1",
        "--algo=impala",
        "--target-return=100",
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
    job = "-m", "asyncrl", "run", "CartPole-v1", "--steps=20000", "--device=cpu", "--out", tmp_path, "--json"
    with launched(*launcher, *job, module="torch.distributed.run") as process:
        wait_until(lambda: (path := tmp_path / "metrics.jsonl").exists() and path.read_text(), 60)
        before, family = next(read_metrics(tmp_path / "metrics.jsonl")), descendants(process.pid)
        os.kill(max(pid for pid, parent, *_ in processes() if parent == process.pid), signal.SIGKILL)
        out, err = process.communicate(timeout=100)
    assert process.returncode == 0, err
    assert json.loads(out)["steps"] >= 20_000 and next(read_metrics(tmp_path / "metrics.jsonl")) == before
    assert not any(map(alive, family))


@pytest.mark.parametrize("job", ["none", "job-1"])
def test_only_the_same_torchrun_job_resumes_a_folder_unasked(tmp_path, monkeypatch, job):
    def attempt(launcher, restarts, job=job, seed=1, **more):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", job)
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"{tmp_path}/{launcher}/attempt_{restarts}/0/error.json")
        return asyncrl.run(
            "CartPole-v1", workers=0, seed=seed, out=tmp_path / "run", callback=lambda row: True, **more
        ).steps

    first = attempt("a", 0)
    assert [attempt("a", 1), attempt("a", 0)] == [2 * first, 3 * first]  # a change of membership counts no restart
    with pytest.raises(FileExistsError, match="holds another run"):
        attempt("b", 1, job="none" if job == "none" else "job-2")
    for other in ({"seed": 2}, {"env_kwargs": {"max_episode_steps": 9}}, {"settings": {"info_sum": ["a"]}}):
        with pytest.raises(FileExistsError, match="holds another run"):
            attempt("a", 1, **other)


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
    scores = as_json("eval", tmp_path, "--episodes=2")
    returns = [asyncrl.evaluate(tmp_path / name, episodes=2)["mean_return"] for name in ("seed-1", "seed-2")]
    assert [run["mean_return"] for run in scores["runs"]] == returns and scores["mean_return"] == sum(returns) / 2


def test_an_optimizer_that_would_not_average_its_gradients_is_refused():
    class Own(asyncrl.Algorithm):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.policy = context.policy()
            self.sgd = torch.optim.SGD(self.policy.parameters())

    with pytest.raises(asyncrl.WorkerError, match="sgd would not average its gradients"):
        on_two_ranks(lambda rank: asyncrl.run(Slow, algo=Own, workers=0, seed=1))
