"""Segments, SharedArrays and the Store."""

import gc
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import open_resources

import asyncrl.torch
from asyncrl import ReplayMemory, Ring, SharedArrays, Store, WorkerError, Workers
from asyncrl.core.host import cpu_quota
from asyncrl.core.segment import Segment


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


def test_a_writer_killed_halfway_spoils_nothing():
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
