import ctypes
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from support import launched, processes, wait_until

from asyncrl import SharedArrays, WorkerError, Workers
from asyncrl.core.host import alive, stopped
from asyncrl.core.processes.child import BUSY, PID
from asyncrl.core.processes.group import Group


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


def poll_for(group, seconds):
    deadline = time.monotonic() + seconds
    while group.channels and time.monotonic() < deadline:
        group.poll(0.05)


def stand_still(worker):
    signal.raise_signal(signal.SIGSTOP)


def stand_still_in_mid_message(worker):
    os.write(worker.channel.fileno(), b"\0\0\1\0 and no more")
    signal.raise_signal(signal.SIGSTOP)


@pytest.mark.parametrize(("task", "sent"), [(stand_still, 0), (stand_still_in_mid_message, 0), (stand_still, 10**7)])
def test_a_stopped_worker_is_a_stall_and_closing_ends_it_at_once(task, sent):
    with closing(Group(task, 1, seed=0, stall=0.2)) as group:
        pid = wait_until(lambda: int(group.status[0, PID]))
        wait_until(lambda: stopped(pid))
        group.send(0, bytes(sent))
        with pytest.raises(WorkerError, match=rf"worker 0 has not answered for 0.2 s: .* stopped its process, {pid}"):
            poll_for(group, 10)
        start = time.monotonic()
        group.close(graceful=True)
        assert time.monotonic() - start < 5 and not alive(pid)


def test_a_stopped_template_is_a_stall_and_still_replaces_and_ends_its_workers():
    with closing(Group(lambda worker: (worker.send(os.getpid()), time.sleep(100)), 1, seed=0, stall=0.2)) as group:
        os.kill(group.template, signal.SIGSTOP)
        with pytest.raises(WorkerError, match=r"supervisor .* has been stopped") as caught:
            poll_for(group, 10)
        group.start(caught.value.rank)
        [pid] = wait_until(lambda: group.poll(0.01) or group.inbox[0])
        os.kill(group.template, signal.SIGSTOP)
        wait_until(lambda: stopped(group.template))
    assert not alive(pid)


def test_waiting_or_computing_outside_an_env_is_no_stall_but_a_slow_env_is():
    def work(worker):
        worker.status[BUSY] = 4 * (worker.rank == 2)
        deadline = time.monotonic() + 0.8
        while time.monotonic() < deadline:
            time.sleep(0.8 if worker.rank else 0)

    with closing(Group(work, 3, seed=0, stall=0.2)) as group:
        with pytest.raises(WorkerError, match=r"(?s)env 3 \(worker 2\) has not answered.* in work"):
            poll_for(group, 10)
        poll_for(group, 10)
        assert sorted(group.results) == [0, 1]


def test_suspending_the_whole_run_is_no_stall():
    code = """if True:
        import sys, time
        from asyncrl.core.processes.child import BUSY
        from asyncrl.core.processes.group import Group
        def step(worker):
            worker.status[BUSY] = 1
            time.sleep(0.15)
            print(flush=True)
            sys.stdin.readline()
        group = Group(step, 1, seed=0, stall=1)
        while group.channels:
            group.poll(0.05)"""
    with launched("-c", code, module=None, stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(1.1)
        os.killpg(process.pid, signal.SIGCONT)
        time.sleep(0.15)
        assert process.communicate("\n") == ("", "")
        assert process.returncode == 0


def test_a_stopped_template_cleans_up_after_its_parent_is_killed():
    code = """if True:
        import asyncrl, time
        workers = asyncrl.Workers(lambda rank: time.sleep(100))
        print(*workers.pids, flush=True)
        workers.join()"""
    with launched("-c", code, module=None) as process:
        worker = int(process.stdout.readline())
        (template,) = (parent for pid, parent, *_ in processes() if pid == worker)
        os.kill(template, signal.SIGSTOP)
        wait_until(lambda: stopped(template))
        process.kill()
        wait_until(lambda: not alive(template), 5)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_signals_to_the_whole_group_are_left_to_the_parent(start):
    code = f"""if True:
        import asyncrl, os, signal, time
        def work(rank, shared):
            while not shared["go"]:
                shared["ticks"][rank] += 1
                time.sleep(0.005)
            return rank
        names, seen = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"], set()
        shared = asyncrl.SharedArrays({{"go": False, "ticks": [0, 0]}})
        workers = asyncrl.Workers(work, count=2, args=(shared,), start={start!r})
        for name in names:  # the first comes while the workers start
            signal.signal(signal.Signals[name], lambda number, frame: seen.add(number))
            os.killpg(0, signal.Signals[name])
            due = shared["ticks"] + 2
            while (shared["ticks"] < due).any():
                asyncrl.core.processes.workers.raise_failures(0.005)
        shared["go"] = True
        asyncrl.SharedArrays(shared)  # warns if Python's resource tracker has died
        print(workers.join(timeout=20), len(seen))"""
    with launched("-c", code, module=None) as process:
        assert process.communicate() == ("[0, 1] 6\n", "")
