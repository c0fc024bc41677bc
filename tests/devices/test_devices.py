"""The path of a device with its own memory: on a make-believe GPU, and on CUDA where there is one."""

import collections
import gc
import math
import os
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from fake_gpu import FakeGPU
from support import ROOT, python, succeed
from toy_games import Nim
from toys import Recall

import asyncrl
from asyncrl.algos import DQN
from asyncrl.devices import cuda
from asyncrl.devices.distributed import Distributed, can_use_nccl
from asyncrl.devices.graphs import Graphs, Inspector
from asyncrl.devices.peers import Peers
from asyncrl.train.actor import Table
from asyncrl.train.learner import Learner

pytestmark = pytest.mark.filterwarnings(
    "error:could not", "error:The CUDA Graph"
)  # pinning and capture must really work
TD3 = f"{ROOT}/examples/td3.py:TD3"


# A row averages the updates since the last, so two runs compare only if the clock splits neither into rows.
SMALL = {"num_envs": 4, "rollout": 4, "hidden": 8, "graphs": True, "log_seconds": 3600}
REPLAY = {"replay_start": 40, "replay_ratio": 2, "batch_size": 16, "replay_size": 200}
SHORT = {"env_kwargs": {"max_episode_steps": 7}}
CASES = {
    "ppo": ("CartPole-v1", "ppo", {"epochs": 1, "minibatches": 2}),
    "ppo with an lstm": (Recall, "ppo", {"lstm": 4, "epochs": 1, "minibatches": 2}),
    # SOAP's axes are arbitrary where no gradient has been yet, so the first rollout's must span each layer.
    "ppo on a box": ("Pendulum-v1", "ppo", {"epochs": 1, "minibatches": 4, "hidden": 3, **SHORT}),
    "ppo in turns": (Nim, "ppo", {"epochs": 1, "minibatches": 2}),
    "ppo in turns with an lstm": (Nim, "ppo", {"lstm": 4, "epochs": 1, "minibatches": 2}),
    "ppo on numbers": ("FrozenLake-v1", "ppo", {"epochs": 1, "minibatches": 1}),
    "impala": ("asyncrl/Catch-v0", "impala", {"optimizer": "rmsprop", "eps": 1e-5}),
    "pqn": ("CartPole-v1", "pqn", {"epochs": 1, "minibatches": 2, "epsilon_steps": 99}),
    "dqn": ("CartPole-v1", "dqn", {**REPLAY, "priority_alpha": 0.5, "epsilon_steps": 99, "target_steps": 50}),
    "dqn with an lstm": (Recall, "dqn", {**REPLAY, "lstm": 4, "sequence": 3}),
    "sac": ("Pendulum-v1", "sac", {**REPLAY, "optimizer": "adam"}),
    "sac with a histogram": ("Pendulum-v1", "sac", {**REPLAY, "value_bins": 16, "optimizer": "adam"}),
    "sac with an lstm": ("Pendulum-v1", "sac", {**REPLAY, "lstm": 4, "sequence": 3, "optimizer": "adam", **SHORT}),
    "td3": ("Pendulum-v1", TD3, {**REPLAY, "batch_size": 8}),
}


def train(case, steps=112, device="cuda", **more):
    env, algo, settings = CASES[case]
    options = {key: more.pop(key) for key in ("model", "out", "resume", "callback") if key in more}
    settings = SMALL | settings | more
    if device == "cpu":
        del settings["graphs"]
    options |= {"algo": settings.pop("algo", algo), "settings": settings}
    return asyncrl.run(env, steps=steps, workers=0, seed=1, device=device, **options)


@pytest.fixture
def gpu():
    with FakeGPU().installed() as gpu:
        yield gpu


@pytest.mark.parametrize(("case", "room"), [*((case, True) for case in CASES), ("dqn", False), ("sac", False)])
def test_a_gpu_gives_the_cpus_weights_with_one_upload_and_one_wait_for_each_inference(case, room, monkeypatch):
    def counted(kind, name):
        def call(*args, original=getattr(kind, name)):  # noqa: B008
            before = gpu.counts.copy()
            result = original(*args)
            costs[name].append(gpu.counts - before)
            return result

        monkeypatch.setattr(kind, name, call)

    monkeypatch.setattr(torch, "randperm", lambda count: torch.rand(count).argsort())  # A GPU shuffles so.
    expected, costs = train(case, device="cpu"), collections.defaultdict(list)
    for kind, name in ((Table, "step"), (Learner, "update"), (Learner, "start")):
        counted(kind, name)
    with FakeGPU(room << 40).installed() as gpu:
        result = train(case)
    assert gpu.counts["replays"] > gpu.counts["graphs"] >= 3  # acting, the normalisers, and an update
    torch.testing.assert_close(result.policy.state_dict(), expected.policy.state_dict(), atol=2e-4, rtol=1e-3)
    assert result.metrics["grad_norm"] == pytest.approx(expected.metrics["grad_norm"], rel=1e-2)

    rollouts = len(costs["start"])
    assert [(cost["uploads"], cost["waits"]) for cost in costs["step"]] == [(1, 1)] * 4 * rollouts
    if room:
        # No inference comes before the last rollout's updates, so they wait for the priorities themselves.
        assert sum(cost["waits"] for cost in costs["update"] + costs["start"]) <= (case == "dqn")
        # A replay memory uploads the addresses of all of a rollout's batches at once.
        assert sum(cost["uploads"] for cost in costs["update"]) <= rollouts * ("replay_ratio" in CASES[case][2])


@pytest.mark.parametrize("case", ["ppo on a box", "ppo with an lstm", "impala", "pqn", "dqn", "sac"])
def test_bf16_works_with_soap_and_keeps_float32_weights(case, gpu):
    result = train(case, 80, bf16=True, optimizer="soap")
    assert all(x.dtype is torch.float32 and x.isfinite().all() for x in result.policy.parameters())
    assert gpu.counts["graphs"] >= 2 and gpu.counts["decompositions"] and 0 < result.metrics["grad_norm"] < math.inf


@pytest.mark.parametrize("case", ["ppo", "ppo with an lstm", "dqn"])
def test_envs_at_their_own_pace_take_no_graph_for_each_size_of_batch(case):
    env, algo, settings = CASES[case]
    graphs = {}
    for pace in ("together", "own"):
        with FakeGPU().installed() as gpu:
            asked = SMALL | settings | {"pace": pace, "num_envs": 6}
            result = asyncrl.run(env, algo=algo, steps=240, workers=6, device="cuda", settings=asked)
        assert result.metrics["grad_norm"] > 0 and gpu.counts["replays"] > 20
        graphs[pace] = gpu.counts["graphs"]
    assert graphs["own"] <= graphs["together"] + 1  # The running returns have a graph for each number of rounds.


def test_a_run_resumes_on_the_gpu_and_then_on_the_cpu_with_its_memory(gpu, tmp_path):
    train("sac", 64, out=tmp_path)
    for steps, device in ((96, "cuda"), (128, "cpu")):
        assert train("sac", steps, device, resume=tmp_path).metrics["q_loss"] > 0


def test_priorities_are_never_read_before_they_have_arrived(gpu):
    class Noting(DQN):
        def learn(self, rollout):
            yield from super().learn(rollout)
            seen.extend(self.replay.state()["priorities"].tolist())

    seen = []
    train("dqn", algo=Noting, priority_alpha=1)
    assert len(set(seen)) > 9 and max(seen) < 76


class Fickle(torch.nn.Linear):
    """Has a counter in Python, which a graph would freeze."""

    calls = 0

    def forward(self, x):
        Fickle.calls += 1
        return super().forward(x)


def test_the_users_code_is_captured_only_when_they_ask(gpu):
    calls = {}
    for graphs in ("auto", False, True):
        Fickle.calls = 0
        train("ppo", model=lambda space: Fickle(4, 2), graphs=graphs, epochs=1, minibatches=1)
        calls[graphs] = Fickle.calls, bool(gpu.counts["graphs"])
    assert calls["auto"] == calls[False] and not calls[False][1]
    assert calls[True][0] < calls[False][0] / 2 and calls[True][1]


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0]),
        lambda x: x.clone().index_put_((x > 0,), x + 1),
        lambda x: torch.normal(x, 0 * x),
        lambda x: x.masked_fill(x > 0, x.sum()),
        lambda x: torch.linalg.inv(x.diag()),
    ],
)
def test_what_cannot_be_captured_is_found_out_first(work):
    graphs = Graphs(torch.device("cpu"), None, Peers())
    with pytest.warns(UserWarning, match="could not capture .* (waits for the device|works on the host)"):
        results = [graphs.call(work, torch.ones(2) * n) for n in range(1, 7)]
    assert torch.equal(results[-1], work(torch.ones(2) * 6))


@pytest.mark.parametrize("while_learning", [False, True])
def test_a_capture_that_fails_gives_one_warning_and_spares_the_other_graphs(gpu, while_learning):
    class Peeking(torch.nn.Linear):
        """It reads a value only in a capture, so the inspection passes it."""

        def forward(self, x):
            if gpu.graph and torch.is_grad_enabled() == while_learning:
                x.sum().item()
            return super().forward(x)

    options = {"model": lambda space: Peeking(4, 2), "epochs": 1, "minibatches": 1}
    expected = train("ppo", graphs=False, **options)
    with pytest.warns(UserWarning, match="could not capture .* not permitted") as caught:
        result = train("ppo", **options)
    assert sum("capture" in str(each.message) for each in caught) == 1
    assert bool(gpu.counts["replays"]) == while_learning
    torch.testing.assert_close(result.policy.state_dict(), expected.policy.state_dict(), rtol=0, atol=0)


def test_a_run_within_a_run_spares_the_outer_ones_graphs(gpu):
    def callback(row):
        if row["steps"] == 48:
            inner.append(train("impala", 32))

    inner = []
    assert train("impala", 80, callback=callback, log_steps=48).steps == 80 and len(inner) == 1


def test_a_gradient_that_is_not_finite_is_reported_from_a_device_and_never_applied(gpu, tmp_path):
    class Explodes(torch.nn.Linear):
        def forward(self, obs):
            return super().forward(obs) / (not torch.is_grad_enabled())

    with pytest.raises(FloatingPointError, match="the ppo loss or its gradient is not finite"):
        train("ppo", 48, model=lambda space: Explodes(4, 2), out=tmp_path)


@pytest.mark.parametrize("case", ["ppo", "dqn", "sac"])
def test_a_finished_run_frees_its_device_with_no_garbage_collection(gpu, monkeypatch, case):
    def start(learner, setup, layout, agent, *args, original=Learner.__init__, **kwargs):
        kept.extend(map(weakref.ref, (agent, agent.context.optimizers[0].weights, learner)))
        original(learner, setup, layout, agent, *args, **kwargs)

    kept = []
    train(case, 64)  # torch's lazy imports leave cycles that hold the first caller's frames
    monkeypatch.setattr(Learner, "__init__", start)
    gc.disable()
    try:
        assert train(case, 80).steps == 80
        assert [each() for each in kept] == [None] * 3
    finally:
        gc.enable()


def test_auto_takes_a_gpu_for_atari_which_then_has_the_fields_size(capsys, gpu):
    tiny = {"num_envs": 1, "rollout": 2}
    settings = asyncrl.run("ALE/Pong-v5", algo="impala", steps=1, workers=0, settings=tiny, verbose=True).settings
    assert (settings["frame_size"], settings["image_features"], settings["gamma"]) == (84, 512, 0.99)
    said = capsys.readouterr().err
    assert "atari-large (an Atari game, and a GPU)" in said and "one trainer on cuda" in said


def test_an_update_that_meets_other_ranks_is_captured_and_each_replay_meets_them_too():
    class Twins(Peers):
        can_capture = True

        def meet(self):
            self.meetings += 1

    def update(x):
        if not capturing:
            peers.meet()
        return x * 2

    def capture(work):
        capturing.append(True)
        outputs = work()
        return lambda: outputs.copy_(work()), outputs

    peers, capturing = Twins(), []
    graphs = Graphs(torch.device("cpu"), capture, peers)
    assert [graphs.call(update, torch.ones(()) * n).item() for n in range(7)] == [0, 2, 4, 6, 8, 10, 12]
    assert capturing and peers.meetings == 7


def test_the_meeting_before_a_collective_is_no_obstacle_to_a_graph(monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: None)
    ranks = Distributed(0, 2)
    with Inspector(torch.device("cuda")) as seen:
        ranks.meet()
    assert (seen.obstacle, ranks.meetings) == ("", 1)


def test_ranks_that_share_a_gpu_or_have_none_do_without_nccl():
    assert [can_use_nccl(gpus) for gpus in (["a", "b"], ["a", "b", "a"], ["a", ""])] == [True, False, False]


def test_a_run_on_another_gpu_never_selects_the_first(monkeypatch):
    fake = mock.MagicMock()
    fake.cudart().cudaHostRegister.return_value = 0
    monkeypatch.setattr(torch, "cuda", fake)
    monkeypatch.setattr(cuda, "IDLE_STREAMS", collections.defaultdict(list))
    place = torch.device("cuda:1")
    cuda.CudaDevice(place, [np.zeros(4)], False, False, 0, Peers()).close()
    fake.device.assert_called_once_with(place)
    assert fake.device().__exit__.called and not fake.set_device.called


def test_no_cuda_call_comes_before_the_fork_or_inside_a_worker(tmp_path, monkeypatch):
    def note(event):
        with (tmp_path / "events").open("a") as file:
            print(event, os.getpid(), file=file)
        return False

    for name in ("is_available", "device_count", "cudart", "_lazy_init", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: note("cuda"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: note("cuda"))
    monkeypatch.setattr(os, "fork", lambda original=os.fork: note("fork") or original())
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    asyncrl.run("CartPole-v1", algo="a3c", steps=1, workers=2, settings={"hidden": (256, 256)})
    with pytest.raises(ValueError, match="finds no GPU"):
        asyncrl.run("CartPole-v1", steps=1, workers=2, device="cuda")
    events = (tmp_path / "events").read_text().splitlines()
    ours = [event.split()[0] for event in events if event.endswith(f" {os.getpid()}")]
    assert "fork" not in ours[ours.index("cuda") :]
    assert sum(event.startswith("cuda") for event in events) == ours.count("cuda")


@pytest.mark.learns
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("env", "algo", "target", "settings"),
    [
        ("CartPole-v1", "ppo", 300, {}),
        ("asyncrl/Catch-v0", "impala", 0.8, {}),
        ("asyncrl/Catch-v0", "ppo", 0.8, {"bf16": True}),
        (Recall, "ppo", 0.9, {"lstm": 16}),
        ("CartPole-v1", "dqn", 60, {"priority_alpha": 0.5}),
        ("CartPole-v1", "pqn", 150, {}),
        ("Pendulum-v1", "sac", -500, {}),
    ],
)
def test_learning_on_cuda(env, algo, target, settings):
    assert asyncrl.run(env, algo=algo, target_return=target, device="cuda", seed=1, settings=settings).reached_target


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_captured_and_eager_runs_agree_on_cuda(case):
    captured, eager = (train(case, graphs=graphs).policy.state_dict() for graphs in (True, False))
    torch.testing.assert_close(captured, eager, atol=1e-3, rtol=1e-2)


@pytest.mark.gpu
def test_ten_runs_leave_the_devices_memory_flat_and_its_generator_alone():
    used, generator = [], torch.cuda.get_rng_state()
    for _ in range(10):
        train("sac")
        used.append(torch.cuda.memory_allocated())
    assert np.ptp(used[1:]) == 0 and torch.equal(torch.cuda.get_rng_state(), generator)


@pytest.mark.gpu
def test_more_ranks_than_gpus():
    ranks = f"--ranks={torch.cuda.device_count() + 1}"
    assert succeed("run", "CartPole-v1", ranks, "--device=cuda", "--steps=20000")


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
