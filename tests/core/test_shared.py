"""Segments, SharedArrays and the Store."""

import copy
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import named_segments, open_resources, wait_until

import asyncrl.torch
from asyncrl import ReplayMemory, Ring, SharedAdam, SharedArrays, Store, WorkerError, Workers
from asyncrl.core.host import cpu_quota
from asyncrl.core.processes.child import dumps
from asyncrl.core.shared.segment import Segment


def test_a_segments_pages_are_reserved():
    segment = Segment("the test")
    segment.grow(1 << 22)
    assert os.fstat(segment._fd).st_blocks * 512 >= 1 << 22


@pytest.mark.parametrize(
    "make", [lambda: Ring({"x": ((10**6,), "f8")}, slots=10**7), lambda: ReplayMemory(10**10, obs=((84, 84), "u1"))]
)
def test_an_absurd_size_is_refused_with_the_figures_and_the_remedy(make):
    with pytest.raises(OSError, match=r"needs [\d.]+ TB of shared memory and .*B is free. Lower .*--shm-size"):
        make()


def test_a_small_dev_shm_is_an_error_and_not_sigbus():
    code = "import asyncrl; asyncrl.Ring({'x': ((1000,), 'u1')}, slots=8000)"
    script = f'mount -t tmpfs -o size=4m tmpfs /dev/shm && echo mounted && {sys.executable} -c "{code}"'
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True, timeout=60)
    if "mounted" not in done.stdout:
        pytest.skip("this user cannot make a mount namespace")
    assert "needs 8 MB of shared memory and 4.2 MB is free" in done.stderr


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


def test_a_writer_killed_halfway_spoils_nothing(monkeypatch):
    monkeypatch.setattr("asyncrl.core.shared.store.HANDOVER_SECONDS", 0)

    class Deadly(dict):
        def __getitem__(self, name):
            if name == "b":
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(name)

    def write(rank):
        store.publish({"a": 1, "b": 1})
        store._views = store._views[0], Deadly(store._views[1])
        store.publish({"a": 2, "b": 2})

    with Store({"a": 0, "b": 0}) as store:
        with pytest.raises(WorkerError, match="SIGKILL"):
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
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "self") == cores


def test_a_thread_is_refused_while_another_publishes_and_not_afterwards():
    inside, leave = threading.Event(), threading.Event()

    class Slow(dict):
        def __getitem__(self, name):
            if name == "b":
                inside.set()
                leave.wait(10)
            return super().__getitem__(name)

    with ThreadPoolExecutor() as threads, Store({"a": 0, "b": 0}) as store:
        words, buffers = store._views
        store._views = words, Slow(buffers)
        first = threads.submit(store.publish, {"a": 1, "b": 1})
        inside.wait(10)
        store._views = words, buffers
        with pytest.raises(RuntimeError, match="one writer at a time"):
            store.publish({"a": 2, "b": 2})
        leave.set()
        assert first.result() == 1
        assert store.pull() == (1, {"a": 1, "b": 1})
        assert store.publish({"a": 2, "b": 2}) == 2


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
