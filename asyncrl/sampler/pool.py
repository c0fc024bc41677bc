"""The pool of env workers: what `VectorEnv` and `collect` both stand on."""

import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from asyncrl._csampler import Board, Dispatcher, Op, Stepper
from asyncrl.core.checks import WorkerError
from asyncrl.core.child import BUSY, Worker, dumps
from asyncrl.core.group import Group
from asyncrl.core.host import bind, cpu_count
from asyncrl.core.segment import PrivateSegment, Segment
from asyncrl.sampler.host import EnvHost, Factory, Traits
from asyncrl.sampler.spaces import Layout

# Longer than the parent takes to turn round, because waking an idle core costs more than a cheap env's step.
SPIN_SECONDS = 300e-6


class Replaced(Exception):
    """A worker failed and has been replaced. Its orders are lost, and its envs need a reset."""


def _serve(
    factories: Sequence[Factory],
    bounds: list[int],
    board: Callable[[Layout], Board],
    strict: bool,
    pin: bool,
    worker: Worker,
) -> None:
    if pin:
        bind(worker.rank)
    first, end = bounds[worker.rank : worker.rank + 2]
    host = EnvHost(factories[first:end], first, worker, worker.cleanup)
    worker.send(host.traits)
    layout, spin = pickle.loads(worker.channel.recv_bytes())
    Stepper(board(layout), worker.rank, host, strict).serve(spin)


def _raise(error: WorkerError) -> None:
    raise error


class Pool:
    """Envs on `workers` processes, or in this one if that is 0, with an observation ring of `rows` rows.

    `strict` refuses values that are not finite. `forgive` is told of each failed worker, which is replaced unless
    it raises. `inside` and `first_number` name the envs of a pool that lives in another group's worker.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        workers: int,
        rows: int,
        *,
        seed: int | None = None,
        pin: bool = False,
        strict: bool = False,
        stall_limit: float | None = None,
        forgive: Callable[[WorkerError], None] = _raise,
        inside: Worker | None = None,
        first_number: int = 0,
    ) -> None:
        self.size, self.workers, self._forgive = len(factories), min(workers, len(factories)), forgive
        lanes = max(self.workers, 1)
        self.bounds = [-(-self.size * lane // lanes) for lane in range(lanes + 1)]
        self.waited = 0.0  # seconds spent waiting for envs, or stepping them here
        self._group: Group | None = None
        self._local: Stepper | None = None
        self._cleanup = ExitStack()
        try:
            kind = Segment if self.workers else PrivateSegment
            segment, notes = kind("the sampler", "Use fewer envs"), kind("the infos", "Put less in them")
            self._cleanup.callback(segment.close)
            self._cleanup.callback(notes.close)
            board = partial(Board, segment, notes, bounds=self.bounds, rows=rows)
            if self.workers:
                task = partial(_serve, factories, self.bounds, board, strict, pin)
                self._group = Group(task, self.workers, seed=seed, stall=stall_limit)
                self._cleanup.callback(self._group.close)
                self._unready = set(range(self.workers))
                self.traits: Traits = self._hello(0)
            else:
                self._host = EnvHost(factories, first_number, inside, inside.cleanup if inside else self._cleanup)
                self.traits = self._host.traits
            self.layout = Layout(self.traits.observation_space, self.traits.action_space)
            self._board = board(self.layout)
            self.obs = [column.array for column in self._board.obs]
            self.cells = self._board.arrays["cells"]
            self.dispatcher = Dispatcher(self._board, SPIN_SECONDS if self.workers < cpu_count() else 0)
            if self.workers:
                self._admit()
            else:
                self._local = Stepper(self._board, 0, self._host, strict)
        except BaseException:
            self.close()
            raise

    def _hello(self, rank: int) -> Traits:
        """Waits until a worker has built its envs, and leaves its report in the inbox."""
        assert self._group
        while not self._group.inbox[rank]:
            self._poll(0.1)
        return self._group.inbox[rank][0]

    def _poll(self, timeout: float) -> None:
        assert self._group
        try:
            self._group.poll(timeout)
        except WorkerError as error:
            self._forgive(error)
            assert error.rank is not None
            self._group.start(error.rank)
            self._unready.add(error.rank)

    def _admit(self) -> None:
        """Tells each new worker the layout, once it has built its envs."""
        assert self._group
        while self._unready:
            rank = min(self._unready)
            self.traits.require_same(self._hello(rank), (0, self.bounds[rank]))
            self._group.inbox[rank].clear()
            self._unready.remove(rank)
            self.dispatcher.clear_lane(rank)
            self._group.send(rank, dumps((self.layout, SPIN_SECONDS if self.workers <= cpu_count() else 0)))

    def submit(self, ids: np.ndarray, rows: np.ndarray | None, op: Op, actions: list[Any] | None = None) -> None:
        self.dispatcher.submit(ids, rows, op, actions)
        if self._local:
            start = time.perf_counter()
            self._local.drain()
            self.waited += time.perf_counter() - start

    def wait(self, ids: np.ndarray | None = None) -> None:
        start = time.perf_counter()
        while not self.dispatcher.wait(ids):
            self.check()
        self.waited += time.perf_counter() - start

    def check(self) -> None:
        if self._local:
            self._local.drain()  # what an interrupt left undone
            return
        self._poll(0)
        if self._unready:
            self._admit()
            raise Replaced

    def ask(self, method: str, arguments: Callable[[int, int], tuple[Any, ...]]) -> list[Any]:
        """Calls a method of every EnvHost, with the arguments for its range of envs. Not for the per-step path."""
        self.wait()
        if not self._group:
            return [getattr(self._host, method)(*arguments(0, self.size))]
        requests = [dumps((method, arguments(first, end))) for first, end in pairwise(self.bounds)]
        while any(channel.poll() for channel in self._group.channels.values()):
            self.check()
        for rank, request in enumerate(requests):
            self._group.inbox[rank].clear()  # replies to a request that was interrupted
            self.dispatcher.mail(rank)
            self._group.send(rank, request)
        while not all(self._group.inbox):
            self._poll(0.1)
            if self._unready:
                self.check()
        replies = [pickle.loads(inbox.popleft()) for inbox in self._group.inbox]
        for error, _ in replies:
            if error:
                raise error
        return [value for _, value in replies]

    def reset(
        self, ids: np.ndarray, rows: np.ndarray | None, op: Op, seeds: Sequence[int | None], options: Any = None
    ) -> None:
        """Orders resets. `seeds` has one entry for every env of the pool."""

        def arguments(first: int, end: int) -> tuple[Any, ...]:
            chosen = ids[(ids >= first) & (ids < end)].tolist()
            return {env - first: {"seed": seeds[env], "options": options} for env in chosen}, bool(self.workers)

        if options or any(seed is not None for seed in seeds):
            self.ask("prepare_reset", arguments)
        elif options is not None:  # all that is left of a reset_mask, which may come at every step
            op = Op.RESET_WITH_NO_OPTIONS
        self.wait()
        self.submit(ids, rows, op)

    def move_obs(self, rows: np.ndarray) -> None:
        """With every worker idle, puts each env's newest observation in its row."""
        if (self.cells["row"] != rows).any():
            for array in self.obs:
                array[rows] = array[self.cells["row"]]
            self.cells["row"] = rows

    def close(self, *, patient: bool = False) -> None:
        with self._cleanup:
            if self._group and patient and not self._group.status[:, BUSY].any():
                self._group.close(graceful=True)
        for name in ("obs", "cells", "dispatcher", "_board", "_local"):  # the mappings go with their last view
            vars(self).pop(name, None)
