"""Trainer mode: workers step the envs, and this process does all the inference and the learning."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.devices import cuda
from asyncrl.devices.distributed import local_share
from asyncrl.learning.replay import Replay
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import Report, Restarts, numbered_from
from asyncrl.sampler.pool import Replaced
from asyncrl.settings.fields import pick
from asyncrl.settings.schema import TrainerConfig
from asyncrl.train.learner import Learner
from asyncrl.train.resuming import restore_replays, save_replays
from asyncrl.train.setup import Setup
from asyncrl.train.state import restore, snapshot


class TimeUp(Exception):
    """The time limit has passed in the middle of a wait for the envs."""


class Deadline:
    def __init__(self) -> None:
        self._time = math.inf

    def start(self, seconds: float | None) -> None:
        self._time = time.monotonic() + (seconds or math.inf)

    def check(self) -> None:
        if time.monotonic() > self._time:
            raise TimeUp


class Trainer:
    """Learns from one rollout while it collects the next, and spreads the updates evenly over the env steps.

    The schedule does not depend on timing. So the lag is under two rollouts' updates, a replay ratio holds whichever
    side is slower, and all ranks reach each all-reduce together. One thread does both jobs, since two would fight for
    the GIL.

    `processes` ends the workers. `cleanup` frees the device later, once the last checkpoint has been taken from it.
    """

    def __init__(
        self, setup: Setup, agent: Algorithm, restarts: Restarts, processes: ExitStack, cleanup: ExitStack
    ) -> None:
        self.setup = setup
        self.run = run = setup.run
        self.config = pick(TrainerConfig, setup.settings)
        self.peers = peers = agent.context.placement.peers
        deadline = Deadline()
        self.envs = pool = setup.envs.open(
            run.num_envs,
            run.workers,
            first=peers.rank * run.num_envs,
            seed=setup.env_seed(peers.rank * run.num_envs, setup.steps),
            pin=run.pin,
            stall_limit=run.stall_limit,
            on_worker_error=restarts.on_worker_error,
            on_wait=deadline.check,
        )
        processes.push(lambda kind, *_: pool.close(graceful=kind is None))

        # Only now that the workers' template has forked may CUDA and gloo start.
        self.agent = agent = self._on_best_device(setup, agent, cleanup)
        device = agent.context.device
        processes.push(lambda kind, *_: peers.close(graceful=kind is None))
        processes.callback(device.drop_graphs)
        peers.join(device.place, 2 * run.stall_limit)
        if peers.size > 1:
            restore(agent, peers.gather({} if peers.rank else snapshot(agent))[0])

        for name, value in setup.attributes.items():
            pool.set_attr(name, value)
        counters = cleanup.enter_context(SharedArrays({"steps": setup.steps, "updates": 0}))
        self.learner = Learner(setup, agent, pool, counters, has_lag=not self.config.on_policy)
        cleanup.callback(self.learner.close)
        torch.set_num_threads(self.config.threads)
        deadline.start(run.time_limit)

    def _on_best_device(self, setup: Setup, agent: Algorithm, cleanup: ExitStack) -> Algorithm:
        """`agent` is on the CPU, and shows how large the network is. For a GPU, the agent is built again there."""
        weights = sum(param.numel() for param in agent.parameters())
        place, reason = cuda.choose_device(self.config.device, weights, local_share().rank)
        if self.peers.rank == 0:
            print(f"asyncrl: training on {place} ({reason})", file=sys.stderr)
        graphs = not setup.own_code if self.config.graphs == "auto" else self.config.graphs
        seed, bf16 = agent.context.placement.seed, self.config.bf16
        device = cuda.open_device(place, ring=self.envs.obs, bf16=bf16, graphs=graphs, seed=seed, peers=self.peers)
        if device is None:
            return agent
        cleanup.callback(device.close)
        return setup.build_agent(self.peers, device=device, again=True)

    def train(self) -> Iterator[Report]:
        actor, learner, context = self.learner.actor, self.learner, self.agent.context
        while context.steps < self.run.steps:
            if self.envs.needs_reset:
                actor.collector.resume()
                learner.note_gap()
            try:
                for t in range(self.run.rollout):
                    actor.step(t)
                    learner.update_during(t)
                rollout = actor.finish()
            except Replaced:  # A worker failed, so the rollout under way is dropped.
                continue
            # The first rollout shows how many updates there are to spread, and gives the first row its diagnostics.
            is_first = context.steps == context.placement.steps
            learner.start(rollout)
            at_an_end = is_first or context.steps >= self.run.steps
            if at_an_end or self.config.on_policy:
                learner.update()
            own = numbered_from(self.peers.rank * self.envs.size, rollout.episodes)
            episodes = [episode for part in self.peers.gather(own) for episode in part]
            yield learner.report(episodes, wait=at_an_end)

    def state(self) -> AgentState:
        return snapshot(self.agent)

    def _replays(self) -> list[Replay]:
        return self.agent.context.replays

    def save_replay(self, path: Path) -> None:
        with self.agent.context.device.working():
            save_replays(path, self._replays(), self.setup.settings)

    def restore_replay(self, path: Path) -> None:
        assert self.setup.resumed
        context, before, now = self.agent.context, self.setup.resumed["settings"], self.setup.settings
        with context.device.working():
            restore_replays(path, self._replays(), before, now, context.placement.frame_stack)
