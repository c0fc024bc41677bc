"""Hogwild mode: every process acts, learns, and writes to the shared weights with no lock."""

import math
import pickle
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.arrays import SharedArrays
from asyncrl.core.checks import WorkerError
from asyncrl.core.child import Worker, describe, dumps
from asyncrl.core.group import Group
from asyncrl.core.host import bind
from asyncrl.learning.device import relocate
from asyncrl.learning.peers import Peers
from asyncrl.learning.target import Target
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import Episode, Report, Restarts
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.pool import Pool
from asyncrl.settings.fields import Settings
from asyncrl.train.actor import Actor
from asyncrl.train.agent import host_state_restored, watched_act
from asyncrl.train.learner import Learner
from asyncrl.train.setup import Setup
from asyncrl.train.state import snapshot, tensors_of

REPORT_SECONDS = 0.05


class SharedState:
    """Holds the one copy of all that the workers learn. `agent` gives the first values.

    Each process keeps a private copy of the weights that an optimizer updates. All else is shared in place: the
    optimizers' moments, the targets, the normalisers and any other buffer.
    """

    def __init__(self, agent: Algorithm, steps: int) -> None:
        tensors = dict(self._shared(agent))
        tensors |= {f"{index}/weights": each.weights for index, each in enumerate(agent.context.optimizers)}
        self.arrays = SharedArrays({name: np.zeros(x.nbytes // 8 + 1, np.int64) for name, x in tensors.items()})
        self.counters = SharedArrays({"steps": steps, "updates": 0})
        for name, tensor in tensors.items():
            self._view(name, tensor).copy_(tensor.detach())

    def _view(self, name: str, tensor: Tensor) -> Tensor:
        return relocate(tensor, torch.from_numpy(self.arrays[name]).view(tensor.dtype))

    def attach(self, agent: Algorithm, own_code: bool) -> None:
        for name, tensor in self._shared(agent):
            tensor.data = self._view(name, tensor)
        for index, optimizer in enumerate(agent.context.optimizers):
            optimizer.share(self._view(f"{index}/weights", optimizer.weights), expect_writes=own_code)

    def push(self, agent: Algorithm) -> None:
        """Copies in each buffer that the user's code has replaced, instead of changing it in place."""
        for name, buffer in agent.named_buffers():
            if name in self.arrays and buffer.data_ptr() != self.arrays[name].ctypes.data:
                self._view(name, buffer).copy_(buffer.detach())

    @staticmethod
    def _shared(agent: Algorithm) -> Iterator[tuple[str, Tensor]]:
        optimizers = agent.context.optimizers
        private = {id(param) for each in optimizers for param in each.parameters()}
        followers = {id(x) for each in agent.modules() if isinstance(each, Target) for x in each.parameters()}
        private |= {id(x) for x in agent.parameters() if not x.requires_grad} - followers  # These never change.
        for name, tensor in tensors_of(agent, keep_vars=True).items():
            if id(tensor) not in private:
                private.add(id(tensor))
                yield name, tensor
        for index, optimizer in enumerate(optimizers):
            yield from ((f"{index}/{name}", tensor) for name, tensor in optimizer.state.items())

    def close(self) -> None:
        self.arrays.close()
        self.counters.close()


def act_and_learn(setup: Setup, agent: Algorithm, shared: SharedState, pool: Pool) -> Generator[Report, None, None]:
    """This is one worker's loop. Alone, it reports every update, so that a run stops at a repeatable step."""
    run, context, counters = setup.run, agent.context, shared.counters
    collector = Collector(pool, run.rollout, context.rewards.gamma)
    collector.resume(context.placement.seed)
    actor = Actor(watched_act(agent), agent.policy, collector, context.device)
    learner = Learner(agent, run.algo, actor, counters)
    episodes: list[Episode] = []
    report_at = 0.0
    while counters["steps"] < run.steps:
        for t in range(run.rollout):
            actor.step(t)
        rollout = actor.finish()
        learner.start(rollout)
        learner.update()
        episodes += rollout.episodes
        row_due = run.log_steps and context.every(run.log_steps)
        if not run.workers or row_due or time.monotonic() >= report_at or counters["steps"] >= run.steps:
            if setup.own_code:
                shared.push(agent)
            yield learner.report(episodes)
            episodes = []
            report_at = time.monotonic() + REPORT_SECONDS
    if episodes:
        yield learner.report(episodes)


def _work(setup: Setup, shared: SharedState, worker: Worker) -> None:
    if setup.run.pin:
        bind(worker.rank)
    first = worker.rank * setup.run.num_envs
    pool = setup.envs.open(setup.run.num_envs, 0, first=first, inside=worker, first_number=first)
    worker.cleanup.callback(pool.close)
    for name, value in pickle.loads(worker.channel.recv_bytes()).items():
        pool.set_attr(name, value)
    with host_state_restored():  # Every worker builds the same agent, and then explores with a seed of its own.
        agent = setup.build_agent(Peers(), worker=worker.rank, steps=int(shared.counters["steps"]))
    shared.attach(agent, setup.own_code)
    try:
        for report in act_and_learn(setup, agent, shared, pool):
            worker.send(report)
            while worker.channel.poll():
                worker.send(_answer(pool, worker))
    except FloatingPointError as error:
        raise WorkerError(f"worker {worker.rank}: {error}") from None


def _answer(pool: Pool, worker: Worker) -> tuple[str, Any]:
    """Returns an error's text, or else "" and the result."""
    try:
        method, args, kwargs = pickle.loads(worker.channel.recv_bytes())
        return "", getattr(pool, method)(*args, **kwargs)
    except Exception as error:
        return describe(f"worker {worker.rank}", error), None


class LearnerProcesses:
    """The parent's side of the workers: it takes their reports, replaces those that fail, and reaches their envs."""

    def __init__(self, group: Group, num_envs: int, restarts: Restarts, attributes: Settings) -> None:
        self.group = group
        self.num_envs = num_envs
        self.restarts = restarts
        self._reports: deque[Report] = deque()
        self._answers: dict[int, tuple[str, Any]] = {}
        self._attributes = dict(attributes)
        for rank in group.channels:
            self._send_attributes(rank)

    def _send_attributes(self, rank: int) -> None:
        """A worker waits for these before its first reset."""
        self.group.send(rank, dumps({name: self._share(values, rank) for name, values in self._attributes.items()}))

    def _share(self, values: Any, rank: int) -> Any:
        return values[rank * self.num_envs : (rank + 1) * self.num_envs] if isinstance(values, list | tuple) else values

    def reports(self) -> Iterator[Report]:
        while self.group.channels or self._reports:
            if not self._reports:
                self._poll()
            # An empty report lets the time limit hold while no env answers.
            yield self._reports.popleft() if self._reports else Report(0, 0, math.inf, 0.0, False, [], {}, {}, {}, {})

    def _poll(self) -> None:
        try:
            self.group.poll(0.1)
        except WorkerError as error:
            self.restarts.on_worker_error(error)
            self.group.start(error.rank or 0)
            self._send_attributes(error.rank or 0)
            self._answers[error.rank or 0] = "", ()
        for rank, inbox in enumerate(self.group.inbox):
            while inbox:
                if isinstance(message := inbox.popleft(), Report):
                    self._reports.append(message)
                else:
                    self._answers[rank] = message

    def _ask(self, method: str, args: list[tuple[Any, ...]], kwargs: dict[str, Any]) -> list[Any]:
        """Calls a method of each worker's pool, between two of its rollouts. A worker that has ended gives nothing."""
        self._answers.clear()
        for rank in self.group.channels:
            self.group.send(rank, dumps((method, args[rank], kwargs)))
        while self.group.channels.keys() - self._answers.keys():
            self._poll()
        answers = [answer for _, answer in sorted(self._answers.items())]
        if error := next((text for text, _ in answers if text), None):
            raise WorkerError(error)
        return [result for _, result in answers]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        parts = self._ask("call", [(name, *args)] * len(self.group.inbox), kwargs)
        return tuple(value for part in parts for value in part)

    def set_attr(self, name: str, values: Any) -> None:
        workers = len(self.group.inbox)
        if isinstance(values, list | tuple) and len(values) != self.num_envs * workers:
            raise ValueError(f"set_attr needs one value for each of {self.num_envs * workers} envs, got {len(values)}")
        replaced = self.restarts.count
        self._ask("set_attr", [(name, self._share(values, rank)) for rank in range(workers)], {})
        self._attributes[name] = values
        if self.restarts.count > replaced:  # A worker that was replaced meanwhile has missed it.
            self.set_attr(name, values)


class Hogwild:
    """This process reads what the workers have learnt through `agent`. With no workers, that agent learns itself.

    `processes` ends the workers, and `cleanup` frees the shared weights.
    """

    def __init__(
        self, setup: Setup, agent: Algorithm, restarts: Restarts, processes: ExitStack, cleanup: ExitStack
    ) -> None:
        run = setup.run
        self.agent = agent
        shared = cleanup.enter_context(closing(SharedState(agent, setup.steps)))
        shared.attach(agent, setup.own_code)
        self.envs: LearnerProcesses | Pool
        if run.workers:
            seed = setup.env_seed(0, setup.steps)
            group = Group(partial(_work, setup, shared), run.workers, seed=seed, start="auto", stall=run.stall_limit)
            processes.push(lambda kind, *_: group.close(graceful=kind is None))
            self.envs = LearnerProcesses(group, run.num_envs, restarts, setup.attributes)
            self._reports = self.envs.reports()
        else:
            self.envs = processes.enter_context(closing(setup.envs.open(run.num_envs, 0)))
            for name, value in setup.attributes.items():
                self.envs.set_attr(name, value)
            self._reports = processes.enter_context(closing(act_and_learn(setup, agent, shared, self.envs)))

    def train(self) -> Iterator[Report]:
        return self._reports

    def state(self) -> AgentState:
        for optimizer in self.agent.context.optimizers:
            optimizer.pull()
        return snapshot(self.agent)
