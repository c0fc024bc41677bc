"""The layout in which the caller's own process learns: alone, or as one of several ranks."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

import torch

from asyncrl.core.processes.child import seed_globals
from asyncrl.devices import cuda
from asyncrl.devices.distributed import local_share
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import Report, Restarts
from asyncrl.runs.replay_files import ReplayFiles
from asyncrl.sampler.pool import Pool
from asyncrl.settings.fields import pick
from asyncrl.settings.schedules import scheduled
from asyncrl.settings.schema import TrainerConfig
from asyncrl.train.layout import Layout
from asyncrl.train.league import League
from asyncrl.train.loop import Loop


class TimeUp(Exception):
    """The time limit has passed in the middle of a wait for the envs."""


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds or math.inf
        self._time = math.inf

    def start(self) -> None:
        self._time = min(self._time, time.monotonic() + self._seconds)

    def check(self) -> None:
        if time.monotonic() > self._time:
            raise TimeUp


class Trainer:
    """`league` is on the CPU. `envs` is None, and `state` stands still, except between `start` and `stop`."""

    def __init__(self, league: League, layout: Layout, restarts: Restarts, replays: ReplayFiles) -> None:
        self.league = league
        self.layout = layout
        self.restarts = restarts
        self.replays = replays
        self.envs: Pool | None = None
        self._last_state = league.state()
        self._loop: Loop | None = None

    def start(self, cleanup: ExitStack) -> None:
        """`cleanup` comes after the last checkpoint. It writes the replay memory, and then frees the device."""
        setup, place = self.league.setup, self.league.place
        run, peers, config = setup.run, place.peers, pick(TrainerConfig, setup.settings)
        deadline = Deadline(run.time_limit)
        self.envs = setup.envs.open(
            run.num_envs,
            self.layout.workers,
            first=place.envs.start,
            seed=place.seed,
            pin=run.pin,
            stall_limit=run.stall_limit,
            on_worker_error=self.restarts.on_worker_error,
            on_wait=deadline.check,
        )
        self.envs.redo(setup.changes)
        if peers.rank == 0:
            self.replays.divide(place.bounds)

        # Only now that the workers' template has forked may CUDA and gloo start.
        name = self.layout.device
        where = torch.device("cpu") if name == "cpu" else cuda.cuda_place(name, local_share().rank)
        graphs = not setup.own_code if config.graphs == "auto" else config.graphs
        graphs = graphs and not scheduled(setup.settings).keys() - {"lr"}  # A graph would keep a number's first value.
        options = {"ring": self.envs.obs, "bf16": config.bf16, "graphs": graphs, "seed": place.seed, "peers": peers}
        if device := cuda.open_device(where, **options):  # type: ignore[arg-type]
            cleanup.callback(device.close)
            self.league = League(setup, place, device, again=True)
        peers.join(self.league.device.place, 2 * run.stall_limit)
        if peers.size > 1:
            self.league.restore(peers.gather({} if peers.rank else self.league.state())[0])
            seed_globals(place.seed)

        self.league.restore_replays(self.replays)
        self._loop = cleanup.enter_context(closing(Loop(self.league, self.layout, self.envs)))
        cleanup.callback(self._save_replay, self._loop)
        torch.set_num_threads(config.threads if self.layout.shares != "weights" else 1)
        deadline.start()

    def _save_replay(self, loop: Loop) -> None:
        if loop.steps > loop.place.steps:
            self.league.save_replays(self.replays)

    def train(self) -> Iterator[Report]:
        assert self._loop
        return self._loop.train()

    def state(self) -> AgentState:
        return self.league.state() if self.envs else self._last_state

    def stop(self, graceful: bool) -> None:
        """End the workers and leave the peers, and only then take the last weights, which may wait for the device."""
        if envs := self.envs:
            with ExitStack() as parts:
                parts.callback(envs.close, graceful=graceful)
                parts.callback(self.league.place.peers.close, graceful=graceful)
                parts.callback(self.league.device.drop_graphs)
            self._last_state = self.league.state()
            self.envs = None
