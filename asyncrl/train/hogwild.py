"""Hogwild mode: every process acts, learns, and writes to the shared weights with no lock."""

import copy
import math
import pickle
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from asyncrl.core.arrays import SharedArrays
from asyncrl.core.checks import WorkerError
from asyncrl.core.child import Worker, describe, dumps
from asyncrl.core.group import Group
from asyncrl.core.host import bind
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import Report
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.pool import Pool
from asyncrl.train.backends.cpu import Device
from asyncrl.train.distributed import Distributed
from asyncrl.train.job import Job, Restarts
from asyncrl.train.learner import Learner, start
from asyncrl.train.state import SharedState, snapshot

REPORT_SECONDS = 0.05


def actor_learner(
    job: Job, shared: SharedState, counters: SharedArrays, pool: Pool, rank: int
) -> Generator[Report, None, None]:
    """One worker's loop. Alone, it reports every update, so that a run stops at a repeatable step."""
    run, algorithm, context = job.config, job.algorithm, job.algorithm.context
    device, alone = Device(), Distributed(alone=True)
    context.index, context.steps = rank, int(counters["steps"])
    start(algorithm, device, alone)
    shared.attach(algorithm)
    seed = job.seed(rank, pool.size, context.steps)
    learner = Learner(job, pool, device, alone, counters, seed)
    collector = Collector(pool, run.rollout, context.rewards.gamma, record=False)
    collector.resume(seed)
    pool.waited = 0.0
    report, due = Report(learner=rank), 0.0
    while counters["steps"] < run.steps:
        rollout = collector.rollout(learner.actor)
        learner.take(rollout)
        learner.learn()
        report.episodes += rollout.episodes
        row_due = run.log_steps and context.every(run.log_steps)
        if not run.workers or row_due or time.monotonic() >= due or counters["steps"] >= run.steps:
            if algorithm.policy.encoder.model is not None:
                shared.push(algorithm)
            yield learner.fill(report)
            report, due = Report(learner=rank), report.ended + REPORT_SECONDS
    if report.episodes:
        yield learner.fill(report)


def _work(job: Job, shared: SharedState, counters: SharedArrays, worker: Worker) -> None:
    run = job.config
    if run.pin:
        bind(worker.rank)
    first = worker.rank * run.num_envs
    pool = job.envs.open(run.num_envs, 0, first=first, inside=worker, first_number=first)
    worker.cleanup.callback(pool.close)
    try:
        for report in actor_learner(job, shared, counters, pool, worker.rank):
            worker.send(report)
            while worker.channel.poll():
                worker.send(_answer(pool, worker))
    except FloatingPointError as error:
        raise WorkerError(f"worker {worker.rank}: {error}") from None


def _answer(pool: Pool, worker: Worker) -> tuple[str, Any]:
    """An error's text, or "" and the result."""
    try:
        method, args, kwargs = pickle.loads(worker.channel.recv_bytes())
        return "", getattr(pool, method)(*args, **kwargs)
    except Exception as error:
        return describe(f"worker {worker.rank}", error), None


class Hogwild:
    """`processes` ends the workers, and `cleanup` frees the shared weights."""

    def __init__(self, job: Job, restarts: Restarts, processes: ExitStack, cleanup: ExitStack) -> None:
        run = self.config = job.config
        self.restarts = restarts
        self.mirror = copy.deepcopy(job.algorithm)  # through which this process reads what the workers have learnt
        start(self.mirror, Device(), Distributed(alone=True))
        self.shared = SharedState(self.mirror)
        cleanup.enter_context(self.shared.arrays)
        self.shared.attach(self.mirror)
        counters = cleanup.enter_context(SharedArrays({"steps": job.steps, "updates": 0}))
        self._reports: deque[Report] = deque()
        self._answers: dict[int, tuple[str, Any]] = {}
        if run.workers:
            task = partial(_work, job, self.shared, counters)
            self.group = Group(task, run.workers, seed=job.seed(0, 0, job.steps), start="auto", stall=run.stall_limit)
            processes.push(lambda kind, *_: self.group.close(graceful=kind is None))
        else:
            self.pool = job.envs.open(run.num_envs, 0)
            processes.callback(self.pool.close)
            self._alone = processes.enter_context(closing(actor_learner(job, self.shared, counters, self.pool, 0)))

    def __iter__(self) -> Iterator[Report]:
        if not self.config.workers:
            yield from self._alone
            return
        while self.group.channels or self._reports:
            if not self._reports:
                self._poll()
            # An empty one, so that the time limit holds while no env answers.
            yield self._reports.popleft() if self._reports else Report(began=math.inf)

    def _poll(self) -> None:
        try:
            self.group.poll(0.1)
        except WorkerError as error:
            self.restarts.on_worker_error(error)
            self.group.start(error.rank or 0)
            self._answers[error.rank or 0] = "", ()
        for rank, inbox in enumerate(self.group.inbox):
            while inbox:
                if isinstance(message := inbox.popleft(), Report):
                    self._reports.append(message)
                else:
                    self._answers[rank] = message

    def _ask(self, method: str, args: list[tuple[Any, ...]], kwargs: dict[str, Any]) -> list[Any]:
        """Calls a method of each worker's pool, between two of its rollouts. A worker that has ended gives nothing."""
        if not self.config.workers:
            return [getattr(self.pool, method)(*args[0], **kwargs)]
        self._answers.clear()
        for rank in self.group.channels:
            self.group.send(rank, dumps((method, args[rank], kwargs)))
        while self.group.channels.keys() - self._answers.keys():
            self._poll()
        answers = [answer for _, answer in sorted(self._answers.items())]
        if error := next((text for text, _ in answers if text), None):
            raise WorkerError(error)
        return [result for _, result in answers]

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        parts = self._ask("call", [(name, *args)] * max(self.config.workers, 1), kwargs)
        return tuple(value for part in parts for value in part)

    def set_attr(self, name: str, values: Any) -> None:
        each, workers = self.config.num_envs, max(self.config.workers, 1)
        if not isinstance(values, list | tuple):
            values = [values] * (each * workers)
        if len(values) != each * workers:
            raise ValueError(f"set_attr needs one value for each of the {each * workers} envs, got {len(values)}")
        self._ask("set_attr", [(name, values[rank * each : (rank + 1) * each]) for rank in range(workers)], {})

    def state(self) -> AgentState:
        self.shared.pull(self.mirror)
        return snapshot(self.mirror, Device())
