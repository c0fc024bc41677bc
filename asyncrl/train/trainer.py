"""Trainer mode: workers step envs, and this process does all the inference and the learning."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from asyncrl.algos import BUILT_IN
from asyncrl.core.arrays import SharedArrays
from asyncrl.runs import checkpoint
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import Report
from asyncrl.sampler.collect import Collector
from asyncrl.train import backends, state
from asyncrl.train.backends.cpu import Device
from asyncrl.train.distributed import Distributed
from asyncrl.train.job import Job, Restarts
from asyncrl.train.learner import Learner, start
from asyncrl.train.settings import TrainerConfig


class TimeUp(Exception):
    """The time limit has passed in the middle of a wait for the envs."""


def _check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeUp


class Trainer:
    """Learns from one rollout while it collects the next, spreading the updates evenly over the env steps.

    The schedule does not depend on timing. So the lag is under two rollouts' updates, a replay ratio holds
    whichever side is slower, and all ranks reach each all-reduce together. One thread does both jobs, since two
    would fight for the GIL.

    `processes` ends the workers, and `cleanup` frees the device, once the last checkpoint has been taken from it.
    """

    def __init__(
        self,
        job: Job,
        config: TrainerConfig,
        distributed: Distributed,
        restarts: Restarts,
        processes: ExitStack,
        cleanup: ExitStack,
    ) -> None:
        run, algorithm = job.config, job.algorithm
        self.job = job
        self.config = config
        self.distributed = distributed
        self.pool = job.envs.open(
            run.num_envs,
            run.workers,
            first=distributed.rank * run.num_envs,
            seed=job.seed(distributed.rank, run.num_envs, job.steps),
            pin=run.pin,
            stall_limit=run.stall_limit,
            on_worker_error=restarts.on_worker_error,
        )
        processes.push(lambda kind, *_: self.pool.close(graceful=kind is None))
        self.seed = job.seed(distributed.rank, self.pool.size, job.steps)

        # Only now that the template has forked may CUDA and gloo start.
        weights = sum(param.numel() for param in algorithm.parameters())
        place, why = backends.choose_device(config.device, weights, distributed.local_rank)
        if distributed.rank == 0:
            print(f"asyncrl: training on {place} ({why})", file=sys.stderr)
        own_code = type(algorithm) not in BUILT_IN.values() or algorithm.policy.encoder.model is not None
        graphs = not own_code if config.graphs == "auto" else config.graphs
        self.device = backends.open_device(place, bf16=config.bf16, graphs=graphs, seed=self.seed)
        cleanup.callback(self.device.close)
        processes.push(lambda kind, *_: distributed.close(graceful=kind is None))
        distributed.join(place, 2 * run.stall_limit)
        if distributed.size > 1:
            first = distributed.gather({} if distributed.rank else state.snapshot(algorithm, Device()))[0]
            state.restore(algorithm, first)

        algorithm.context.index = distributed.rank
        start(algorithm, self.device, distributed)
        counters = cleanup.enter_context(SharedArrays({"steps": job.steps, "updates": 0}))
        self.learner = Learner(job, self.pool, self.device, distributed, counters, self.seed)
        cleanup.callback(self.learner.close)
        torch.set_num_threads(config.threads)

    def __iter__(self) -> Iterator[Report]:
        run, learner, context = self.job.config, self.learner, self.job.algorithm.context
        collector = Collector(self.pool, run.rollout, context.rewards.gamma, record=False)
        collector.resume(self.seed)
        self.pool.waited = 0.0
        if run.time_limit:
            self.pool.on_wait = partial(_check_time, time.monotonic() + run.time_limit)
        while context.steps < run.steps:
            report = Report(learner=self.distributed.rank)
            rollout = collector.rollout(learner.actor, learner.keep_pace)
            # The first rollout shows how many updates there are to spread, and gives the first row its diagnostics.
            first = context.steps == self.job.steps
            learner.take(rollout)
            edge = first or context.steps >= run.steps
            if edge or self.config.on_policy:
                learner.learn()
            report.episodes = [each for episodes in self.distributed.gather(rollout.episodes) for each in episodes]
            yield learner.fill(report, wait=edge)

    def state(self) -> AgentState:
        return state.snapshot(self.job.algorithm, self.device)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self.pool.call(name, *args, **kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        self.pool.set_attr(name, values)

    def save_replay(self, path: Path) -> None:
        with self.device.working():
            checkpoint.save_tensors(path, [replay.state() for replay in self.job.algorithm.context.replays])

    def restore_replay(self, path: Path) -> None:
        try:
            for replay, saved in zip(self.job.algorithm.context.replays, checkpoint.read_tensors(path), strict=True):
                replay.restore(saved)
        except ValueError as error:
            raise ValueError(
                f"{path} does not fit this run ({error}); remove it to start with an empty memory"
            ) from None
