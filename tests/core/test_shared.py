"""Segments, SharedArrays and the Store."""

import copy
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import files_of_size, named_segments, open_resources, wait_until

import asyncrl.torch
from asyncrl import ReplayMemory, Ring, SharedAdam, SharedArrays, Store, WorkerError, Workers
from asyncrl.core.host import cpu_quota, free_memory
from asyncrl.core.processes.child import dumps
from asyncrl.core.shared.segment import Segment


def test_a_segment_lies_in_dev_shm_and_its_pages_are_reserved():
    segment = Segment("the test")
    for target, reserved in files_of_size(len(segment.grow(4_200_001))):
        assert target.startswith("/dev/shm/") and reserved >= 4_200_001


@pytest.mark.parametrize(
    "make", [lambda: Ring({"x": ((10**6,), "f8")}, slots=10**7), lambda: ReplayMemory(10**10, obs=((84, 84), "u1"))]
)
def test_an_absurd_size_is_refused_with_the_figures_and_the_remedy(make):
    with pytest.raises(OSError, match=r"needs [\d.]+ TB of memory and .*B is free. Lower"):
        make()


IN_A_SMALL_DEV_SHM = """
import asyncrl, gymnasium as gym, numpy as np

class Camera(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (1000, 1000), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.full((1000, 1000), seed, np.uint8), {"depth": np.full(10**6, seed, np.uint8)}

def lies_in_dev_shm(array):
    start, end, line = next(each for each in maps() if each[0] <= array.ctypes.data < each[1])
    return "/dev/shm" in line

def maps():
    return [(*(int(x, 16) for x in line.split()[0].split("-")), line) for line in open("/proc/self/maps")]

small, large, no_longer = (asyncrl.SharedArrays({"x": np.zeros(n * 10**6, "u1")}) for n in (3, 8, 3))
print([lies_in_dev_shm(each["x"]) for each in (small, large, no_longer)])
asyncrl.Workers(lambda rank, arrays: arrays["x"].fill(7), args=(large,), start="spawn").join()
with asyncrl.make_vec(Camera, num_envs=4, workers=2) as envs:
    obs, info = envs.reset(seed=1)
print(large["x"].min(), obs.min((1, 2)), info["depth"].min(1))
"""


def test_what_does_not_fit_in_dev_shm_is_shared_outside_it():
    script = 'mount -t tmpfs -o size=4m tmpfs /dev/shm && echo mounted && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", sys.executable, "-c", IN_A_SMALL_DEV_SHM]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if "mounted" not in done.stdout:
        pytest.skip("this user cannot make a mount namespace")
    assert done.stdout == "mounted\n[True, False, False]\n7 [1 2 3 4] [1 2 3 4]\n", done.stderr


def test_closing_or_dropping_leaves_no_descriptor_or_mapping():
    SharedArrays({"x": 0}).close()
    gc.collect()
    before = open_resources()
    with SharedArrays({"x": np.ones(3)}) as arrays, Workers(lambda rank: arrays["x"].sum(), count=2) as group:
        assert group.join() == [3, 3]
    Store({"x": 0})
    gc.collect()
    assert open_resources() == before


def test_arrays_keep_their_values_and_types_and_outlive_close():
    given = {"a": np.arange(3, dtype="i1"), "b": np.eye(2), "c": np.float32(2), "d": np.zeros((0, 2), bool)}
    with SharedArrays(given) as arrays:
        kept = dict(arrays)
        arrays["b"] += 1
        with pytest.raises(KeyError, match="'e'"):
            arrays["e"]
    assert [(x.shape, x.dtype, x.flags.aligned) for x in kept.values()] == [
        (x.shape, x.dtype, True) for x in given.values()
    ]
    assert kept["b"].tolist() == [[2, 1], [1, 2]]
    with pytest.raises(ValueError, match="object"):
        SharedArrays({"x": [None]})


def test_add_loses_no_update_among_16_processes():
    def add(rank):
        for _ in range(1500):
            for name in arrays:
                arrays.add(name, np.ones(64, int))

    with SharedArrays({name: np.zeros(64, name) for name in ("f4", "f8", "i4", "i8")}) as arrays:
        Workers(add, count=16).join()
        assert all((array == 16 * 1500).all() for array in arrays.values())


def test_no_version_is_torn_in_100_000_pulls_under_a_busy_writer():
    def write(rank):
        while True:
            store.publish({"a": np.full(2000, store.version + 1), "b": store.version + 1})

    with Store({"a": np.zeros(2000, int), "b": 0}) as store, Workers(write):
        last, out = store.pull(newer_than=0)
        seen = set()
        for _ in range(100_000):
            version, arrays = store.pull(out=out)
            assert last <= version == arrays["b"] == arrays["a"].min() == arrays["a"].max()
            seen.add(last := version)
        assert len(seen) > 20


def test_a_writer_killed_halfway_spoils_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr("asyncrl.core.shared.store.HANDOVER_SECONDS", 0)

    def write(rank):
        store.publish({"a": 1, "b": 1})
        deadly = np.memmap(tmp_path / "b", int, "w+", shape=1).reshape(())
        os.truncate(tmp_path / "b", 0)  # Reading it now kills the process, by which time "a" has been written.
        store.publish({"a": 2, "b": deadly})

    with Store({"a": 0, "b": 0}) as store:
        with pytest.raises(WorkerError, match="SIGBUS"):
            Workers(write).join()
        assert store.pull() == (1, {"a": 1, "b": 1})
        with pytest.raises(WorkerError, match="writer"):
            store.pull(newer_than=1)
        assert store.publish({"a": 3, "b": 3}) == 2
        assert store.pull() == (2, {"a": 3, "b": 3})


def test_the_store_refuses_what_does_not_fit_and_times_out():
    with Store({"w": np.zeros(3)}) as store:
        with pytest.raises(ValueError, match="shape"):
            store.publish({"w": 1.0})
        with pytest.raises(ValueError, match="keys"):
            store.publish({})
        with pytest.raises(ValueError, match="dtype"):
            store.pull(out={"w": np.zeros(3, "f4")})
        with pytest.raises(TimeoutError):
            store.pull(newer_than=0, timeout=0.01)
        assert store.version == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_module_is_published_and_pulled_whole(device):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(2, 3).bfloat16(), torch.nn.BatchNorm1d(3)).to(device)

    ours, theirs = build(), build()
    with Store(asyncrl.torch.state_arrays(ours)) as store:
        ours[1](torch.randn(8, 3, device=device))
        assert asyncrl.torch.publish(store, ours) == asyncrl.torch.pull(store, theirs) == 1
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("1:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "300\n", "cpu,cpuacct/cpu.cfs_period_us": "100\n"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, np.inf),
    ],
)
def test_the_cgroup_quota(tmp_path, membership, files, cores):
    write_files(tmp_path, {"self": membership, **files})
    assert cpu_quota(tmp_path, tmp_path / "self") == cores


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


V1 = {"memory/memory.limit_in_bytes": 9000, "memory/memory.usage_in_bytes": 5000}


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.max": 9000, "memory.current": 5000, "memory.stat": "active_file 7\ninactive_file 20"}, 4027),
        ("0::/job/step", {"job/memory.max": 9000, "job/memory.current": 8000, "job/step/memory.max": 5000}, 1000),
        ("0::/job/step", {"job/memory.max": 9000, "job/memory.current": 9500, "job/step/memory.max": "max"}, 0),
        ("4:memory:/not/mounted\n0::/", V1 | {"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 30"}, 4030),
        ("4:memory:/job", V1 | {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, 4000),
    ],
)
def test_the_tightest_cgroup_limits_the_free_memory_and_cached_files_count_as_free(tmp_path, membership, files, free):
    write_files(tmp_path, {"self": membership, **files})
    assert free_memory(tmp_path, tmp_path / "self") == free


def test_a_thread_is_refused_while_another_publishes_and_not_afterwards():
    def publish_until_one_is_refused():
        versions = []
        while not refused.is_set():
            try:
                versions.append(store.publish(arrays))
            except RuntimeError as error:
                refused.set()
                assert "one writer at a time" in str(error)
        return versions

    refused, arrays = threading.Event(), {"w": np.ones(10**6)}  # numpy lets other threads run during a large copy.
    with ThreadPoolExecutor() as threads, Store(arrays) as store:
        results = [threads.submit(publish_until_one_is_refused) for _ in range(2)]
        versions = sorted(version for each in results for version in each.result())
        assert [*versions, store.publish(arrays)] == list(range(1, len(versions) + 2))


@pytest.mark.parametrize(
    ("make", "wait"),
    [
        (lambda: Store({"x": 0}), lambda store: store.pull(newer_than=0, timeout=20)),
        (lambda: ReplayMemory(10, obs=((), int)), lambda memory: memory.sample(1, timeout=20)),
        (lambda: Workers(lambda rank: time.sleep(100)), lambda workers: workers.join(timeout=20)),
    ],
)
def test_close_wakes_every_waiting_thread(make, wait):
    with ThreadPoolExecutor() as threads:
        with make() as shared:
            waiters = [threads.submit(wait, shared) for _ in range(2)]
            time.sleep(0.1)
            assert not any(waiter.done() for waiter in waiters)
        for waiter in waiters:
            with pytest.raises(ValueError, match="closed"):
                waiter.result(5)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_arrays_or_an_optimizer_has_its_own_memory_and_is_shared_in_turn(duplicate):
    with SharedArrays({"w": np.ones(3, "f4")}) as arrays, SharedAdam(arrays, lr=0.5) as optimizer:
        optimizer.step({"w": np.ones(3)})
        with duplicate(arrays) as frozen, duplicate(optimizer) as twin:
            Workers(lambda rank: twin.step({"w": np.ones(3)})).join()
            assert (optimizer.updates, twin.updates) == (1, 2)
            assert twin.params["w"] == pytest.approx(0, abs=1e-5)
            arrays["w"] += 1
            assert frozen["w"] == pytest.approx(0.5)
        assert arrays["w"] == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("make", "refusing", "way"),
    [
        (lambda: SharedArrays({"x": 0}), [pickle.dumps], r"dict\(arrays\)"),
        (lambda: SharedAdam(SharedArrays({"x": np.float32(0)})), [pickle.dumps], "state_dict"),
        (lambda: Store({"x": 0}), [pickle.dumps, copy.copy, copy.deepcopy], "pull"),
        (lambda: Ring({"x": ((), int)}), [pickle.dumps, copy.copy, copy.deepcopy], "get"),
        (lambda: Ring({"x": ((), int)}).writer(), [pickle.dumps, copy.deepcopy], "get"),
        (lambda: ReplayMemory(10, obs=((), int)), [pickle.dumps, copy.copy, copy.deepcopy], "sample"),
        (lambda: Workers(abs), [pickle.dumps, copy.copy, copy.deepcopy], "belong to the process"),
    ],
)
def test_what_cannot_be_copied_or_pickled_names_the_way(make, refusing, way):
    with make() as shared:
        for call in refusing:
            with pytest.raises(TypeError, match=way):
                call(shared)


def add_two(message):
    pickle.loads(message).add("n", 2)


def test_arrays_can_be_sent_to_a_process_that_already_runs():
    with multiprocessing.get_context("fork").Pool(1) as pool, SharedArrays({"n": 0}) as arrays:
        pool.apply(SharedArrays.add, (arrays, "n", 1))
        pool.apply(add_two, (dumps(arrays),))  # as the sampler sends the arguments of `call`
        assert arrays["n"] == 3


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("f4", [0, 1e39]),
        ("f2", [0, 70_000]),
        ("c8", [0, 1e39j]),
        ("f8", [0, 1j]),
        ("i4", [0, 0.5]),
        ("u4", [0, -1]),
        ("i8", [0, np.nan]),
        ("?", [0, 2]),
        ("f4", [1]),
        ("f4", [[1, 1]]),
    ],
)
def test_no_writer_casts_with_loss_or_broadcasts(dtype, value):
    start, field = {"x": np.zeros(2, dtype)}, ((2,), dtype)
    with SharedArrays(start) as arrays, Store(start) as store, Ring({"x": field}) as ring:
        memory = ReplayMemory(10, obs=field, action={"x": field})
        for write in (
            lambda: arrays.__setitem__("x", value),
            lambda: arrays.add("x", value),
            lambda: store.publish({"x": value}),
            lambda: ring.writer().put({"x": np.array(value)}),
            lambda: memory.add(value, start, 0, start["x"], True, False),
            lambda: memory.add(start["x"], {"x": value}, 0, start["x"], True, False),
        ):
            with pytest.raises(ValueError, match="declared"):
                write()
        assert not (arrays["x"].any() or store.version or len(memory))


def test_the_bits_of_bfloat16_are_not_published_as_numbers():
    module = torch.nn.Linear(2, 2)
    with Store(asyncrl.torch.state_arrays(module)) as store, pytest.raises(ValueError, match="'weight' is bfloat16"):
        asyncrl.torch.publish(store, module.bfloat16())


def test_an_interrupt_while_a_segment_has_its_name_leaves_nothing(monkeypatch):
    def interrupt(*args):
        names.extend(named_segments() - before)
        raise KeyboardInterrupt

    names, before = [], named_segments()
    monkeypatch.setattr("mmap.mmap", interrupt)
    with pytest.raises(KeyboardInterrupt):
        SharedArrays({"x": 0})
    assert names
    wait_until(lambda: not named_segments() & set(names), 2)
