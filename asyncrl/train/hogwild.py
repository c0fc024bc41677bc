"""Hogwild mode: every process acts, learns, and writes to the shared weights with no lock."""

import ctypes
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from asyncrl.core.checks import WorkerError
from asyncrl.core.child import Worker
from asyncrl.core.group import Group
from asyncrl.core.host import bind
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.pool import Pool
from asyncrl.train.device import Device
from asyncrl.train.job import Job, Report, Restarts
from asyncrl.train.learner import Learner, QLearner
from asyncrl.train.team import Team

REPORT_SECONDS = 0.05
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def actor_learner(job: Job, worker: Worker | None, cleanup: ExitStack) -> Iterator[Report]:
    """The loop of all four algorithms. Alone, it reports every update, so that a run stops at a repeatable step."""
    s, agent, rank = job.settings, job.agent, worker.rank if worker else 0
    seed = job.seed(rank)
    learner = (Learner if s.algo == "a3c" else QLearner)(agent, s, Device(), Team(alone=True), rank, seed)
    pool = Pool([job.factory] * s.num_envs, 0, s.num_envs, strict=True, inside=worker, first_number=rank * s.num_envs)
    cleanup.callback(pool.close)
    collector = Collector(pool, s.rollout, s.gamma)
    collector.resume(seed)
    report, due, learning, pool.waited = Report(learner=rank), 0.0, 0.0, 0.0
    while agent.steps < s.steps:
        rollout = collector.rollout(learner.actor)
        start = time.perf_counter()
        learner.take(rollout)
        for _ in learner.learn(rollout):
            pass
        learning += time.perf_counter() - start
        report.add(rollout, agent.steps)
        if not worker or report.ended >= due or agent.steps >= s.steps:
            report.seconds = {"env": pool.waited, "inference": learner.actor.seconds, "learning": learning}
            report.gauges = learner.gauges
            learner.write_back()
            yield report
            report, due = Report(learner=rank), report.ended + REPORT_SECONDS
    if report.steps:
        yield report


def _work(job: Job, worker: Worker) -> None:
    if job.settings.pin:
        bind(worker.rank)
    # Without this, malloc gives a batch's memory back after every update, and the next one faults it in again.
    for option, nbytes in ((M_TRIM_THRESHOLD, 1 << 30), (M_MMAP_THRESHOLD, 1 << 25)):
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)(option, nbytes)
    try:
        for report in actor_learner(job, worker, worker.cleanup):
            worker.send(report)
    except FloatingPointError as error:
        raise WorkerError(f"worker {worker.rank}: {error}") from None


def hogwild(job: Job, restarts: Restarts, cleanup: ExitStack) -> Iterator[Report]:
    s = job.settings
    if s.workers == 0:
        yield from actor_learner(job, None, cleanup)
        return
    group = Group(partial(_work, job), s.workers, seed=job.seed(0), start="auto", stall=s.stall_limit)
    cleanup.push(lambda kind, *_: group.close(graceful=kind is None))
    while group.channels:
        try:
            group.poll(0.1)
        except WorkerError as error:
            restarts.forgive(error)
            group.start(error.rank or 0)
        if not any(group.inbox):
            yield Report(began=math.inf)  # empty, so that the time limit holds while no env answers
        for inbox in group.inbox:
            while inbox:
                yield inbox.popleft()
