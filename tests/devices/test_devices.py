"""The path of a device with its own memory: on stand-ins, and on CUDA where there is one."""

import collections
import gc
import os
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from stand_ins import Meta, StandIn
from support import ROOT, python, succeed
from toy_games import Nim
from toys import Counter, Recall

import asyncrl
from asyncrl.algos import DQN
from asyncrl.devices import cuda
from asyncrl.devices.device import Device
from asyncrl.devices.distributed import Distributed, can_use_nccl
from asyncrl.devices.graphs import Graphs, Inspector
from asyncrl.devices.peers import Peers
from asyncrl.train.actor import Table
from asyncrl.train.learner import Learner

pytestmark = pytest.mark.filterwarnings("error:could not")  # pinning and capture must really work
TD3 = f"{ROOT}/examples/td3.py:TD3"


# A row averages the updates since the last, so two runs compare only if the clock splits neither into rows.
SMALL = {"num_envs": 4, "rollout": 4, "hidden": 8, "graphs": True, "log_seconds": 3600}
REPLAY = {"replay_start": 40, "replay_ratio": 2, "batch_size": 16, "replay_size": 200}
SHORT = {"env_kwargs": {"max_episode_steps": 7}}
CASES = {
    "ppo": ("CartPole-v1", "ppo", {"epochs": 2, "minibatches": 2}),
    "ppo with an lstm": (Recall, "ppo", {"lstm": 4, "epochs": 1, "minibatches": 2}),
    # SOAP's axes are arbitrary where no gradient has been yet, so the first rollout's must span each layer.
    "ppo on a box": ("Pendulum-v1", "ppo", {"epochs": 1, "minibatches": 4, "hidden": 3, **SHORT}),
    "ppo in turns": (Nim, "ppo", {"epochs": 1, "minibatches": 2}),
    "impala": ("asyncrl/Catch-v0", "impala", {"optimizer": "rmsprop", "eps": 1e-5}),
    "pqn": ("CartPole-v1", "pqn", {"epochs": 1, "minibatches": 2, "epsilon_steps": 99}),
    "dqn": ("CartPole-v1", "dqn", {**REPLAY, "priority_alpha": 0.5, "epsilon_steps": 99, "target_steps": 50}),
    "sac": ("Pendulum-v1", "sac", {**REPLAY, "optimizer": "adam"}),
    "sac with an lstm": ("Pendulum-v1", "sac", {**REPLAY, "lstm": 4, "sequence": 3, "optimizer": "adam", **SHORT}),
    "td3": ("Pendulum-v1", TD3, {**REPLAY, "batch_size": 8}),
}


def train(case, steps=160, device="cpu", **more):
    env, algo, settings = CASES[case]
    settings = SMALL | settings | more
    return asyncrl.run(env, algo=algo, steps=steps, workers=0, seed=1, device=device, settings=settings)


@pytest.mark.parametrize("case", CASES)
def test_every_captured_function_runs_where_nothing_can_be_read(use, case):
    device = use(Meta())
    train(case, 112)
    assert device.captured >= 3  # acting, the normalisers, and an update


@pytest.mark.parametrize(("case", "room"), [*((case, True) for case in CASES), ("dqn", False), ("sac", False)])
def test_a_device_with_graphs_gives_the_cpus_weights_and_metrics(use, case, room):
    expected, device = train(case), use(StandIn(room))
    result = train(case)
    assert device.captured >= 3
    torch.testing.assert_close(result.policy.state_dict(), expected.policy.state_dict(), atol=2e-4, rtol=1e-3)
    assert result.metrics["grad_norm"] == pytest.approx(expected.metrics["grad_norm"], rel=1e-2)


@pytest.mark.parametrize("case", CASES)
def test_an_inference_makes_one_upload_and_one_wait_and_an_update_makes_none(use, monkeypatch, case):
    def counted(kind, name):
        def call(*args, original=getattr(kind, name)):  # noqa: B008
            before = device.counts.copy()
            result = original(*args)
            costs[name].append(device.counts - before)
            return result

        monkeypatch.setattr(kind, name, call)

    device, costs = use(StandIn()), collections.defaultdict(list)
    for kind, name in ((Table, "step"), (Learner, "update"), (Learner, "start")):
        counted(kind, name)
    train(case, **({"replay_ratio": 8} if "replay_ratio" in CASES[case][2] else {}))
    rollouts = len(costs["start"])
    assert costs["step"] == [{"uploads": 1, "waits": 1}] * 4 * rollouts
    # No inference comes before the last rollout's updates, so they wait for the priorities themselves.
    assert sum(cost["waits"] for cost in costs["update"] + costs["start"]) == (case == "dqn")
    # A replay memory uploads the addresses of all of a rollout's batches at once.
    assert sum(cost["uploads"] for cost in costs["update"]) <= (2 * rollouts if "replay_ratio" in CASES[case][2] else 0)


def test_priorities_are_never_read_before_they_have_arrived(use):
    class Noting(DQN):
        def learn(self, rollout):
            yield from super().learn(rollout)
            seen.extend(self.replay.state()["priorities"].tolist())

    seen = []
    use(StandIn())
    settings = SMALL | CASES["dqn"][2] | {"priority_alpha": 1}
    asyncrl.run("CartPole-v1", algo=Noting, steps=160, workers=0, seed=1, settings=settings)
    assert len(set(seen)) > 9 and max(seen) < 76


class Fickle(torch.nn.Linear):
    """Has a counter in Python, which a graph would freeze."""

    calls = 0

    def forward(self, x):
        Fickle.calls += 1
        return super().forward(x)


def test_the_users_code_is_captured_only_when_they_ask(use):
    calls = {}
    for graphs in ("auto", False, True):
        Fickle.calls, device = 0, use(StandIn())
        asyncrl.run(
            Counter, steps=160, workers=0, model=lambda space: Fickle(2, 2), settings=SMALL | {"graphs": graphs}
        )
        calls[graphs] = Fickle.calls, bool(device.captured)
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


@pytest.mark.parametrize("case", ["ppo", "sac"])
@pytest.mark.parametrize("after", [0, 2])
def test_a_capture_that_fails_gives_one_warning_and_the_eager_runs_weights(use, case, after):
    class Failing(StandIn):
        def capture(self, work):
            captured = super().capture(work)
            if self.captured > after:
                raise RuntimeError("operation not permitted when stream is capturing")
            return captured

    use(StandIn())
    expected = train(case, graphs=False)
    use(Failing())
    with pytest.warns(UserWarning, match="could not capture .* not permitted") as caught:
        result = train(case)
    assert sum("capture" in str(each.message) for each in caught) == 1
    torch.testing.assert_close(result.policy.state_dict(), expected.policy.state_dict(), rtol=0, atol=0)


def test_a_gradient_that_is_not_finite_is_reported_from_a_device_and_never_applied(use, tmp_path):
    class Explodes(torch.nn.Linear):
        def forward(self, obs):
            return super().forward(obs) / (not torch.is_grad_enabled())

    use(StandIn())
    with pytest.raises(FloatingPointError, match="the ppo loss or its gradient is not finite"):
        asyncrl.run(Counter, steps=99, workers=0, model=lambda space: Explodes(2, 2), out=tmp_path)


@pytest.mark.parametrize("case", ["ppo", "dqn", "sac"])
def test_a_finished_run_frees_its_device_with_no_garbage_collection(use, monkeypatch, case):
    def start(learner, setup, layout, agent, *args, original=Learner.__init__, **kwargs):
        kept.extend(map(weakref.ref, (agent, agent.context.optimizers[0].weights, learner)))
        original(learner, setup, layout, agent, *args, **kwargs)

    kept = []
    use(StandIn())
    train(case)  # torch's lazy imports leave cycles that hold the first caller's frames
    use(StandIn())
    monkeypatch.setattr(Learner, "__init__", start)
    gc.disable()
    try:
        assert train(case).steps == 160
        assert [each() for each in kept] == [None] * 3
    finally:
        gc.enable()


def test_auto_takes_a_gpu_for_atari_which_then_has_the_fields_size(monkeypatch, capsys, use):
    use(Device())
    for name, value in (("is_available", True), ("device_count", 2)):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(cuda, "gpu_in_sight", lambda: True)
    tiny = {"num_envs": 1, "rollout": 2}
    settings = asyncrl.run("ALE/Pong-v5", algo="impala", steps=1, workers=0, settings=tiny).settings
    assert (settings["frame_size"], settings["image_features"], settings["gamma"]) == (84, 512, 0.99)
    said = capsys.readouterr().err
    assert "atari-large preset (an Atari game, and a GPU)" in said and "one trainer on cuda" in said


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
        return StandIn().capture(work)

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
    monkeypatch.setattr(cuda, "stream_of", fake.Stream)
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
    captured, eager = (train(case, device="cuda", graphs=graphs).policy.state_dict() for graphs in (True, False))
    torch.testing.assert_close(captured, eager, atol=1e-3, rtol=1e-2)


@pytest.mark.gpu
def test_ten_runs_leave_the_devices_memory_flat_and_its_generator_alone():
    used, generator = [], torch.cuda.get_rng_state()
    for _ in range(10):
        train("sac", device="cuda")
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
