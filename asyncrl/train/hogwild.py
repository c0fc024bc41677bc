"""Hogwild mode: every process acts, learns, and writes to the shared weights with no lock."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.checks import WorkerError
from asyncrl.core.processes.child import Worker
from asyncrl.core.processes.group import Group
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.devices.device import relocate
from asyncrl.devices.peers import Peers
from asyncrl.learning.target import Target
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import NO_NEWS, Episode, Report, Restarts
from asyncrl.sampler.pool import Pool
from asyncrl.train.agent import host_state_restored
from asyncrl.train.learner import Learner
from asyncrl.train.setup import Setup
from asyncrl.train.state import snapshot, tensors_of
from asyncrl.train.supervisor import Supervisor, open_own_envs, serve_request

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
    learner = Learner(setup, agent, pool, counters)
    actor = learner.actor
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
    pool = open_own_envs(setup, worker, worker.rank * setup.run.num_envs, setup.run.num_envs)
    with host_state_restored():  # Every worker builds the same agent, and then explores with a seed of its own.
        agent = setup.build_agent(Peers(), worker=worker.rank, steps=int(shared.counters["steps"]), again=True)
    shared.attach(agent, setup.own_code)
    try:
        for report in act_and_learn(setup, agent, shared, pool):
            worker.send(report)
            while worker.channel.poll():
                serve_request(pool, worker)
    except FloatingPointError as error:
        raise WorkerError(f"worker {worker.rank}: {error}") from None


def _reports_of(supervisor: Supervisor) -> Iterator[Report]:
    while supervisor.group.channels or any(supervisor.messages):
        if not any(supervisor.messages):
            supervisor.poll()
        waiting = [messages for messages in supervisor.messages if messages]
        yield min(waiting, key=lambda messages: messages[0].ended).popleft() if waiting else NO_NEWS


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
        self.envs: Supervisor | Pool
        if run.workers:
            task, seed = partial(_work, setup, shared), setup.env_seed(0, setup.steps)
            start = partial(Group, task, run.workers, seed=seed, start="auto", stall=run.stall_limit)
            bounds = range(0, (run.workers + 1) * run.num_envs, run.num_envs)
            self.envs = supervisor = Supervisor(start, bounds, restarts, setup.attributes, together=False)
            processes.push(lambda kind, *_: supervisor.close(graceful=kind is None))
            self._reports = _reports_of(supervisor)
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
