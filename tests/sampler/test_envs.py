"""Envs as people write them, right and wrong, and the sampler's own life."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from support import TOYS, open_resources, python, wait_until
from toys import Counter, Faulty, Slow

from asyncrl import WorkerError, collect, make_vec
from asyncrl.sampler.factories import factory_for, find_spec


class Returns(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, obs=(1, 2), reward=0.5, space=None):
        self.obs, self.reward, self.observation_space = obs, reward, space or spaces.Box(0, 9, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {"draw": np.random.rand(), "pid": os.getpid()}

    def step(self, action):
        return self.obs, self.reward, 0, np.array([False]), {}


def step_once(factory, **options):
    with make_vec(factory, **options) as envs:
        envs.reset()
        return envs.step([0] * envs.num_envs)


@pytest.mark.parametrize("obs", [[1, 2], np.array([1.0, 2.0]), np.array([1, 0, 2], "f4")[::2], np.array([1, 2], ">f4")])
@pytest.mark.parametrize("reward", [np.array([2.0]), np.float32(2), 2])
def test_loose_observations_and_rewards(obs, reward):
    result = step_once(partial(Returns, obs, reward), workers=0)
    assert (result[0].tolist(), result[0].dtype, result[1].tolist()) == ([[1, 2]], np.float32, [2])


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"obs": np.zeros(102, "f4")}, r"its observation has shape \(102,\); it is declared as \(2,\)"),
        ({"obs": np.zeros((1, 2), "f4")}, r"shape \(1, 2\)"),
        ({"obs": None}, r"shape \(\)"),
        ({"obs": [1, 300], "space": spaces.Box(0, 255, (2,), np.uint8)}, "do not fit"),
        ({"obs": {}, "space": spaces.Dict(a=spaces.Discrete(2))}, r"observation\['a'\] is missing"),
        ({"reward": [1, 2]}, "reward must be one number"),
        ({"reward": None}, "reward must be one number"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(kwargs, cause):
    with pytest.raises(WorkerError, match=rf"env 0 \(worker 0\): .*{cause}"):
        step_once(partial(Returns, **kwargs), workers=1)


def test_actions_of_variable_size_are_refused_by_name():
    class Speaks(Returns):
        action_space = spaces.Dict(x=spaces.Text(5))

    with pytest.raises(ValueError, match=r"action_space\['x'\] is a Text"):
        make_vec(Speaks, workers=0)


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_unequal_spaces_are_refused(workers):
    with pytest.raises((ValueError, WorkerError), match="observation_space of env 1"):
        make_vec([Returns, Counter], workers=workers)


def test_each_worker_has_its_own_global_stream_which_a_seed_repeats():
    with make_vec(Returns, num_envs=3, workers=3) as envs:
        draws = [envs.reset(seed=seed)[1]["draw"].tolist() for seed in (None, 1, 1)]
    assert len({*draws[0], *draws[1]}) == 6
    assert draws[1] == draws[2]


def test_one_instance_to_a_process_with_a_child_of_its_own_and_a_clean_close(tmp_path):
    built = []

    class Single(Returns):
        def __init__(self):
            assert not built
            built.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=(1000,)))
            built[0].start()
            super().__init__()

        def close(self):
            (tmp_path / str(os.getpid())).touch()

    assert step_once(Single, num_envs=3, workers=8)[1].tolist() == [0.5] * 3
    assert not built
    assert len(list(tmp_path.iterdir())) == 3


def test_classes_and_ids_from_the_main_script_and_no_close():
    assert "True" in python("""
        import asyncrl, gymnasium as gym
        class Note: pass
        class Mine(gym.Env):
            observation_space = action_space = gym.spaces.Discrete(2)
            def reset(self, *, seed=None, options=None): return 0, {"note": Note()}
        gym.register("Mine-v0", Mine)
        envs = asyncrl.make_vec("Mine-v0", num_envs=2)
        print(type(envs.reset()[1]["note"][1]) is Note)
    """)


def test_ways_to_name_an_env():
    assert step_once(f"{TOYS}:Counter", env_kwargs={"length": 1}, workers=0)[2].all()
    assert step_once("toys:Counter", env_kwargs={"length": 1}, workers=0)[2].all()
    assert find_spec("ale_py:ALE/Pong-v5") is find_spec("ALE/Pong") is gym.spec("ALE/Pong-v5")
    assert find_spec("CartPole").id == "CartPole-v1"
    for name, cause in (
        ("CartPol-v1", "'CartPole-v1'.*module:CartPol-v1"),
        (f"{TOYS}:Countr", "'Counter'"),
        ("toys:Countr", "'Counter'"),
        ("no.py:x", "no file"),
        ("no_such_module:x", "cannot be imported"),
    ):
        with pytest.raises(ValueError, match=cause):
            make_vec(name)
    with pytest.raises(ValueError, match="takes no argument 'render_mode'"):
        factory_for(Counter, {"render_mode": "rgb_array"})


def test_a_module_in_the_current_folder_is_found_last_and_its_own_id_wins(tmp_path, monkeypatch):
    (tmp_path / "nearby_envs.py").write_text(
        "import gymnasium, toys\n"
        "class Mine(toys.Counter): pass\n"
        "class CartPole(toys.Counter): pass\n"
        "gymnasium.register('Mine-v3', 'nearby_envs:Mine', kwargs={'length': 9})\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    before = list(sys.path)
    assert factory_for("nearby_envs:Mine")().unwrapped.length == 9
    assert isinstance(factory_for("nearby_envs:CartPole")(), Counter)
    assert sys.path == [*before, str(tmp_path)]
    del gym.registry["Mine-v3"], sys.modules["nearby_envs"]


def test_one_object_for_two_envs_is_refused():
    env = Counter()
    with pytest.raises(WorkerError, match=r"env 1 .*same object as env 0.*lambda: MyEnv\(\)"):
        make_vec(lambda: gym.Wrapper(env), num_envs=2, workers=1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pool_that_is_too_large_is_refused_after_one_env(workers):
    built = []

    def large():
        assert not built
        built.append(Returns(space=spaces.MultiBinary(10**9)))
        return built[0]

    with pytest.raises(OSError, match=r"needs 200 TB.*fewer envs"):
        make_vec(large, num_envs=100_000, workers=workers)


def test_workers_follow_affinity_and_pinning_is_opt_in():
    def affinities(**options):
        with make_vec(Returns, num_envs=64, **options) as envs:
            return [os.sched_getaffinity(pid) for pid in dict.fromkeys(envs.reset()[1]["pid"].tolist())]

    cores = os.sched_getaffinity(0)
    assert affinities(workers=2) == [cores] * 2
    assert affinities(workers=2, pin=True) == [{core} for core in (sorted(cores) * 2)[:2]]
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert len(affinities()) == 1
    finally:
        os.sched_setaffinity(0, cores)


@given(count=st.integers(2, 9), workers=st.sampled_from([0, 0, 1, 2, 4]), batch=st.integers(1, 9), copy=st.booleans())
def test_send_and_recv_keep_each_envs_order_and_views_last_until_the_next_recv(count, workers, batch, copy):
    batch, steps, sent = min(batch, count), np.zeros(count), np.zeros(count)
    with make_vec(partial(Counter, 1000), num_envs=count, workers=workers, batch_size=batch, copy=copy) as envs:
        envs.async_reset(seed=0)
        for turn in range(40):
            obs, rewards, *_, ids = envs.recv()
            assert (rewards == sent[ids]).all()
            assert obs.flags.owndata == copy
            sent[ids] = (ids + turn) % 3
            envs.send(sent[ids].astype(int)[::-1], ids[::-1])
            if turn % 2:
                envs.get_attr("length")  # waits for every step under way
            assert (obs[:, 1] == steps[ids]).all()
            steps[ids] += 1
        assert steps.all()


def test_a_slow_env_holds_up_only_its_worker():
    with make_vec([partial(Slow, 1000), Slow, Slow], workers=3, batch_size=1) as envs:
        envs.async_reset(seed=0)
        served = []
        while len(served) < 100 or 0 not in served:
            served += envs.recv()[-1].tolist()
            envs.send([0], served[-1:])
        assert served.count(0) == 1
        time.sleep(0.05)


def test_calls_out_of_order_are_errors_that_spoil_nothing():
    envs = make_vec(partial(Counter, 1), num_envs=2, autoreset_mode="Disabled", copy=False)
    with pytest.raises(gym.error.ResetNeeded):
        envs.step([0, 0])
    with pytest.raises(RuntimeError, match="async_reset"):
        envs.recv()
    envs.reset(seed=0)
    with pytest.raises(ValueError, match=r"shape \(2,\), got \(3,\)"):
        envs.step([0, 0, 0])
    for ids in ([0, 0], [0, 2], [-1, 0], [0.0, 1.0]):
        with pytest.raises(ValueError, match="env"):
            envs.send([0, 0], ids)
    envs.send([], [])
    envs.send([1, 2])
    with pytest.raises(RuntimeError, match="recv"):
        envs.step([0, 0])
    kept, rewards, *_ = envs.recv()
    with pytest.raises(gym.error.ResetNeeded, match=r"\[0, 1\] have finished"):
        envs.step([0, 0])
    envs.close()
    envs.close()
    assert (kept.tolist(), rewards.tolist()) == ([[0, 1]] * 2, [1, 2])
    with pytest.raises(gym.error.ClosedEnvironmentError):
        envs.reset()


@pytest.mark.parametrize("place", ["init", "reset", "step"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "raised ZeroDivisionError: the simulator broke.*Traceback"),
        ("segfault", "was killed by SIGSEGV.*toys.py"),
        ("hang", "has not answered for 0.3 s.*stuck_in_the_simulator"),
    ],
)
def test_a_failing_env_is_named(place, fault, cause):
    healthy = partial(Faulty, place="nowhere")
    with pytest.raises(WorkerError, match=rf"(?s)^env 3 \(worker 1\) {cause}"):
        step_once([healthy] * 3 + [partial(Faulty, fault, place, 1)], workers=2, stall_limit=0.3)


def test_the_async_halves_come_in_pairs_and_can_time_out():
    with make_vec(partial(Slow, 0.2), workers=1) as envs:
        with pytest.raises(gym.error.NoAsyncCallError):
            envs.reset_wait()
        envs.reset(seed=0)
        envs.step_async([2])
        for wrong in (envs.reset_async, partial(envs.step_async, [0]), partial(envs.send, [0])):
            with pytest.raises(gym.error.AlreadyPendingCallError, match="step_wait"):
                wrong()
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.01)
        assert envs.step_wait(10)[1] == 2
        with pytest.raises(gym.error.NoAsyncCallError):
            envs.step_wait()


@pytest.mark.parametrize("way", ["step", "recv", "collect"])
def test_a_second_thread_is_refused_and_close_wakes_the_first(way, tmp_path):
    class Stuck(Counter):
        def step(self, action):
            (tmp_path / "stuck").touch()
            time.sleep(1000)

    waits = {
        "step": lambda: envs.step([0]),
        "recv": lambda: (envs.send([0]), envs.recv()),
        "collect": lambda: next(collect(envs, lambda obs: ([0], {}))),
    }
    with ThreadPoolExecutor() as threads, make_vec(Stuck, workers=1) as envs:
        envs.reset()
        waiter = threads.submit(waits[way])
        wait_until((tmp_path / "stuck").exists)
        time.sleep(0.05)  # from `send` to `recv`
        with pytest.raises(RuntimeError, match="another thread"):
            envs.recv()
        envs.close()
        assert isinstance(waiter.exception(5), gym.error.ClosedEnvironmentError)


def test_an_interrupted_step_can_be_followed_by_a_reset():
    with make_vec(partial(Slow, 0.5), num_envs=2) as envs:
        envs.reset(seed=0)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            envs.step([0, 0])
        assert envs.reset()[0].tolist() == [[1, 0]] * 2


def test_closed_or_dropped_samplers_leave_no_descriptor_or_mapping():
    step_once(Returns)
    gc.collect()
    before = open_resources()
    closed = make_vec(Returns, num_envs=2)
    closed.reset()
    closed.close()
    make_vec(Returns, num_envs=2).reset()
    gc.collect()
    assert open_resources() == before
