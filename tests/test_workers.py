import ctypes
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from support import launched, wait_until

from asyncrl import SharedArrays, WorkerError, Workers
from asyncrl.core.host import alive


def draw(rank):
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_workers_have_their_own_repeatable_random_streams():
    first, again = (Workers(draw, count=3, seed=5).join() for _ in range(2))
    assert first == again
    assert len({*np.ravel(first), *np.ravel(Workers(draw, count=3).join())}) == 18
    assert Workers(draw, seed=5, start="spawn").join() == first[:1]


def test_a_parent_that_has_used_threads_and_autograd_can_fork():
    def work(rank):
        x = torch.ones(300, 300, requires_grad=True)
        (x @ x).sum().backward()
        return x.grad[0, 0].item(), (np.ones((300, 300)) @ np.ones((300, 300)))[0, 0], torch.get_num_threads()

    threads = torch.get_num_threads()
    assert Workers(work, count=2).join(timeout=60) == [(*work(0)[:2], 1)] * 2
    assert torch.get_num_threads() == threads


def test_auto_takes_a_fresh_interpreter_once_cuda_has_started(monkeypatch):
    def forked(rank):
        return "pytest" in sys.modules

    assert Workers(forked).join() == [True]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert Workers(forked).join() == [False]


def fail_on_cuda():
    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: {}["missing"], r"(?s)worker 1 raised KeyError: 'missing'.*Traceback"),
        (lambda: ctypes.string_at(0), r"(?s)worker 1 was killed by SIGSEGV.*string_at"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "worker 1 was killed by SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "worker 1 was killed by SIGTERM"),
        (lambda: os._exit(3), "worker 1 exited with status 3"),
        (lambda: threading.Lock(), "cannot pickle"),
        (fail_on_cuda, 'start="spawn"'),
    ],
)
def test_a_failure_is_explained_and_stops_the_others(fault, message):
    with pytest.raises(WorkerError, match=message):
        Workers(lambda rank: fault() if rank else time.sleep(1000), count=2).join(timeout=20)


def test_a_death_is_seen_though_a_grandchild_lives_and_the_grandchild_is_ended():
    def leave_orphan(rank):
        if pid := os.fork():
            shared["pid"] = pid
            os._exit(1)
        time.sleep(1000)

    with SharedArrays({"pid": 0}) as shared:
        with pytest.raises(WorkerError, match="status 1"):
            Workers(leave_orphan).join(timeout=20)
        assert not alive(int(shared["pid"]))


def test_join_can_time_out_and_return_large_results_later():
    with SharedArrays({"go": False}) as shared:
        group = Workers(lambda rank: wait_until(lambda: shared["go"]) and np.full(10**6, rank), count=2)
        with pytest.raises(TimeoutError):
            group.join(timeout=0.05)
        assert all(map(alive, group.pids))
        shared["go"] = True
        assert [result.sum() for result in group.join()] == [0, 10**6]


def test_workers_outlive_the_thread_that_started_them():
    groups = []
    thread = threading.Thread(target=lambda: groups.append(Workers(lambda rank: time.sleep(0.5) or "done")))
    thread.start()
    thread.join()
    assert groups[0].join() == ["done"]


def nest_processes():
    def start_child(rank):
        child = multiprocessing.get_context("fork").Process(target=subprocess.call, args=(["true"],))
        child.start()
        child.join()
        return child.exitcode

    return Workers(start_child).join()


def test_workers_start_inside_a_daemon_and_have_children_of_their_own():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(nest_processes) == [0]


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_survives_sigkill_of_the_parent_even_a_worker_that_holds_the_gil(kill):
    code = """if True:
        import asyncrl, itertools
        ring = asyncrl.Ring({"x": ((), "i8")})
        asyncrl.Workers(lambda rank: (print(flush=True), sum(itertools.count()))).join()"""
    with launched("-c", code, module=None) as process:
        process.stdout.readline()
        kill(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
