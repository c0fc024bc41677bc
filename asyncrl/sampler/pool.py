"""The pool of env workers, which both `VectorEnv` and `collect` are built on."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from asyncrl._csampler import Dispatcher, Op, SharedBuffers, Stepper
from asyncrl.core.changes import Change, Contents
from asyncrl.core.checks import WorkerError, ceil_div
from asyncrl.core.host import bind, cpu_count
from asyncrl.core.processes.child import BUSY, Worker, dumps
from asyncrl.core.processes.group import Group
from asyncrl.core.shared.segment import Segment
from asyncrl.sampler.backends.normalizers import Statistics
from asyncrl.sampler.backends.slots import Options, Traits
from asyncrl.sampler.factories import Factory
from asyncrl.sampler.layout import Layout
from asyncrl.sampler.shard import Shard, Sightings

# A wait spins for longer than the parent takes between orders: waking an idle core costs more than a cheap step.
SPIN_SECONDS = 300e-6
TICK_SECONDS = 0.1
READY = "ready"


class Replaced(Exception):
    """A worker failed and has been replaced. Its orders are lost, and its envs need a reset."""


def _serve(
    factories: Sequence[Factory],
    shares: list[int],
    options: Options,
    first_number: int,
    make_buffers: Callable[..., SharedBuffers],
    pin: bool,
    worker: Worker,
) -> None:
    if pin:
        bind(worker.rank)
    first, end = shares[worker.rank : worker.rank + 2]
    shard = Shard(factories[first:end], options, first_number + first, worker, worker.cleanup)
    worker.send(shard.traits)
    layout, starts, bounds, rows, spin, changes, reported, statistics = pickle.loads(worker.channel.recv_bytes())
    shard.prepare(layout)
    shard.report_also(*reported)
    shard.put_statistics(*statistics)
    shard.answer("redo", (changes,))
    stepper = Stepper(make_buffers(layout, starts, bounds, rows), worker.rank, shard)
    worker.send(READY)
    stepper.serve(spin)


def _share(values: object, first: int, end: int) -> object:
    return list(values[first:end]) if isinstance(values, list | tuple) else values


def _answer(reply: bytes) -> Any:
    error, value = pickle.loads(reply)
    if error:
        raise error
    return value


def _raise(error: WorkerError) -> None:
    raise error


class Pool:
    """Runs envs on `workers` processes, or in this process if that is 0.

    An *env* here is a gymnasium env, a game, or one worker's batch of copies. Env e's slots begin at `starts[e]`,
    and worker w's envs at `bounds[w]`.

    Args:
        factories: one factory for each gymnasium env, game, or copy of a batched env.
        on_worker_error: is called with each worker's failure. Unless it raises, the worker is replaced.
        on_wait: is called regularly while the pool waits for workers, and may raise to end the wait.
        inside, first_number: the worker that this pool lives in, if any, and its first env's number, for errors.
        ring_rows: computes the observation ring's rows from the number of slots. The default is one row a slot.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        workers: int,
        *,
        options: Options = Options(),  # noqa: B008 (it is frozen)
        seed: int | None = None,
        pin: bool = False,
        stall_limit: float | None = None,
        on_worker_error: Callable[[WorkerError], None] = _raise,
        on_wait: Callable[[], object] | None = None,
        inside: Worker | None = None,
        first_number: int = 0,
        ring_rows: Callable[[int], int] = int,
    ) -> None:
        self.workers = min(workers, len(factories))
        self.options = options
        self.on_wait = on_wait
        self.closed = False
        self.needs_reset = True  # some worker's envs are new
        self.is_paced = False  # The envs go at their own pace, so some are always in the middle of a step.
        self.lost: set[int] = set()  # These workers have failed since their envs' collector last looked.
        self._owing: set[int] = set()  # These workers are yet to answer `swap_statistics`.
        self._on_worker_error = on_worker_error
        # A worker's replacement is given these three, so that it matches the others.
        self.changes: list[Change] = []
        self._reported: tuple[tuple[str, ...], bool] = ((), False)
        self._statistics: tuple[Statistics, bool] = ({}, False)
        lanes = max(self.workers, 1)
        self._shares = [ceil_div(len(factories) * lane, lanes) for lane in range(lanes + 1)]  # split the factories
        self._group: Group | None = None
        self._cleanup = ExitStack()
        try:
            segment = Segment("the sampler", "Use fewer envs", anonymous=not self.workers)
            self._cleanup.callback(segment.close)
            payloads = Segment("the infos", "Put less in them", anonymous=True)
            self._cleanup.callback(payloads.close)
            make_buffers = partial(SharedBuffers, segment, payloads)
            if self.workers:
                task = partial(_serve, factories, self._shares, options, first_number, make_buffers, pin)
                self._group = Group(task, self.workers, seed=seed, stall=stall_limit)
                self._cleanup.callback(self._group.close)
                self._unready = set(range(self.workers))
                while not self._group.inbox[0]:
                    self._poll(TICK_SECONDS)
                self._lay_out(self._group.inbox[0][0], make_buffers, ring_rows)
                self._admit()
            else:
                cleanup = inside.cleanup if inside else self._cleanup
                self._shard = Shard(factories, options, first_number, inside, cleanup)
                self._lay_out(self._shard.traits, make_buffers, ring_rows)
                self._shard.prepare(self.layout)
                self.dispatcher.local = Stepper(self.buffers, 0, self._shard)
        except BaseException:
            self.close()
            raise

    def _lay_out(
        self, traits: Traits, make_buffers: Callable[..., SharedBuffers], ring_rows: Callable[[int], int]
    ) -> None:
        self.traits = traits
        self.layout = Layout(traits.observation_space, traits.action_space, bool(traits.mask), self.options.strict)
        self.observation_space = self.layout.obs
        self.action_space = self.layout.actions
        self.mask = traits.mask
        self.metadata = traits.metadata
        self.can_be_absent = traits.can_be_absent
        self.size = self._shares[-1] * traits.agents
        self.rows = ring_rows(self.size)
        batched = self.options.batched
        self.starts = np.array(self._shares) if batched else np.arange(0, self.size + 1, traits.agents)
        self.bounds = list(range(len(self._shares))) if batched else self._shares
        self.buffers = make_buffers(self.layout, self.starts, self.bounds, self.rows)
        self.obs = self.buffers.obs
        self.dispatcher = Dispatcher(self.buffers, SPIN_SECONDS if self.workers < cpu_count() else 0)

    @property
    def waited(self) -> float:
        """The seconds spent waiting for envs, or stepping them in this process."""
        return self._waited_in_all if self.closed else self.dispatcher.waited

    @waited.setter
    def waited(self, seconds: float) -> None:
        self.dispatcher.waited = seconds

    def _poll(self, timeout: float) -> None:
        if self.on_wait:
            self.on_wait()
        assert self._group
        try:
            self._group.poll(timeout)
        except WorkerError as error:
            self._on_worker_error(error)
            assert error.rank is not None
            self._group.start(error.rank)
            self._unready.add(error.rank)
            self.lost.add(error.rank)
            self._owing.discard(error.rank)

    def _admit(self, wait: bool = True) -> set[int]:
        """Answers each new worker's traits with the layout, and waits until it is ready. Returns their ranks."""
        assert self._group
        admitted = set()
        while self._unready:
            self.needs_reset |= not self.is_paced
            rank = next((rank for rank in sorted(self._unready) if self._group.inbox[rank]), None)
            if rank is None:
                if not wait:
                    break
                self._poll(TICK_SECONDS)
            elif (message := self._group.inbox[rank].popleft()) == READY:
                self._unready.remove(rank)
                admitted.add(rank)
            else:
                self.traits.require_same(message, (0, self._shares[rank]))
                self.dispatcher.clear_lane(rank)
                spin = SPIN_SECONDS if self.workers <= cpu_count() else 0
                state = self.changes, self._reported, self._statistics
                plan = self.layout, self.starts, self.bounds, self.rows, spin, *state
                self._group.send(rank, dumps(plan))
        return admitted

    def check(self) -> None:
        """Look for failed workers, and raise Replaced if it replaced any. A wait calls it at each tick."""
        self._poll(0)
        if self._admit():
            raise Replaced

    def tend(self) -> set[int]:
        """Look for failed workers and help their replacements on, with no wait. Return those that are not ready."""
        if not self._group:
            return set()
        self._poll(0)
        self._admit(wait=False)
        return self._unready

    def wait(self, envs: np.ndarray | None = None, timeout: float | None = None) -> bool:
        """Wait for the orders of `envs`, or for every order. Return False if the time runs out."""
        return self.dispatcher.wait(envs, self.check, timeout)

    def settle(self) -> None:
        """Wait for every order that is not lost with a worker."""
        while True:
            with suppress(Replaced):
                self.wait()
                return

    def ask(
        self, method: str, arguments: Callable[[int, int], tuple[object, ...]], first_only: bool = False
    ) -> list[Any]:
        """Call a method of each Shard, with the arguments for its range of factories. Not for the per-step path."""
        if self.closed:
            raise ValueError("the envs are closed")
        self.settle()
        if not (group := self._group):
            return [self._shard.answer(method, arguments(0, self._shares[-1]))]
        self._admit()
        self._owing.clear()
        shares = pairwise(self._shares[:2] if first_only else self._shares)
        requests = [dumps((method, arguments(first, end))) for first, end in shares]
        while any(channel.poll() for channel in group.channels.values()):
            self._poll(0)
            self._admit()
        inboxes = group.inbox[: len(requests)]
        unasked = set(range(len(requests)))
        while unasked or not all(inboxes):
            for rank in unasked:
                inboxes[rank].clear()  # replies to a request that was interrupted
                self.dispatcher.announce_request(rank)
                group.send(rank, requests[rank])
            self._poll(TICK_SECONDS)
            unasked = {rank for rank in self._admit() if rank < len(requests)}
        return [_answer(reply) for reply in [inbox.popleft() for inbox in inboxes]]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return each env's result of calling the method `name`, or its value of the attribute `name`."""
        return tuple(value for part in self._call("call", name, args, kwargs) for value in part)

    def watched_call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[tuple[list[Any], Contents]]:
        """Return each worker's results of `call`, and the values that it has changed in that worker's envs."""
        return self._call("watched_call", name, args, kwargs)

    def _call(self, method: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if name in ("reset", "step", "close"):
            raise ValueError(f"call({name!r}) would bypass the vector env's bookkeeping: use its own {name}()")
        return self.ask(method, lambda *_: (name, args, kwargs))

    def set_attr(self, name: str, values: object) -> None:
        """A list or tuple gives each factory's env its own value; anything else goes to them all."""
        if isinstance(values, list | tuple) and len(values) != self._shares[-1]:
            raise ValueError(f"set_attr needs one value for each of the {self._shares[-1]} envs, got {len(values)}")
        self.ask("set_attr", lambda first, end: (name, _share(values, first, end)))
        self.changes = [*(each for each in self.changes if each.name != name), Change(name, values)]

    def redo(self, changes: list[Change]) -> None:
        """Make changes that other envs have had."""
        self.ask("redo", lambda *_: (changes,))
        self.changes = self.changes + changes

    def report_also(self, info_keys: tuple[str, ...], terminal_obs: bool) -> None:
        """Ask that rollouts have these keys of each info, and the last observations of terminated episodes too."""
        if (info_keys, terminal_obs) != self._reported:
            self.ask("report_also", lambda *_: (info_keys, terminal_obs))
            self._reported = info_keys, terminal_obs

    def new_statistics(self) -> list[Statistics]:
        """Return what the normalising wrappers of each worker's envs have seen since `put_statistics`."""
        return self.ask("new_statistics", lambda *_: ())

    def swap_statistics(self, statistics: Statistics) -> list[Statistics]:
        """Do both of those with no wait. A worker answers after its step, and its news come from a later call."""
        assert self._group
        self._statistics, news = (statistics, False), []
        request = dumps(("swap_statistics", (statistics,)))
        for rank in sorted(set(range(self.workers)) - self.tend()):
            if inbox := self._group.inbox[rank]:
                news.append(_answer(inbox.popleft()))
            elif rank in self._owing:
                continue
            self.dispatcher.announce_request(rank)
            self._group.send(rank, request)
            self._owing.add(rank)
        return news

    def put_statistics(self, statistics: Statistics, freeze: bool = False) -> None:
        self._statistics = statistics, freeze
        self.ask("put_statistics", lambda *_: self._statistics)

    def render_first(self) -> np.ndarray:
        return self.ask("render_first", lambda *_: (), first_only=True)[0]

    def sightings(self) -> Sightings:
        return self.ask("sightings", lambda *_: (), first_only=True)[0]

    def reset(
        self, chosen: np.ndarray, rows: np.ndarray | None, op: Op, seeds: list[int | None], options: object = None
    ) -> np.ndarray:
        """Order resets, and return the envs concerned. `chosen` and `seeds` are by slot, and `rows` by env."""

        def arguments(first: int, end: int) -> tuple[object, ...]:
            span = slice(first * self.traits.agents, end * self.traits.agents)
            return seeds[span], chosen[span], options, bool(self.workers)

        if options or seeds.count(None) < len(seeds):
            self.ask("prepare_reset", arguments)
        elif options is not None:  # Only a reset_mask was given. That may happen at every step, so send no request.
            op = Op.RESET_WITH_NO_OPTIONS
        self.wait()
        self.buffers.choose(np.ascontiguousarray(chosen))
        envs = np.flatnonzero(np.logical_or.reduceat(chosen, self.starts[:-1]))
        self.dispatcher.submit(envs, None if rows is None else rows[envs], op, None)
        return envs

    def move_obs(self, rows: np.ndarray) -> None:
        """Move each env's newest observations to the rows from `rows[env]`. Every worker must be idle."""
        now = self.buffers.env_states["row"]
        if (now != rows).any():
            widths = np.diff(self.starts)
            within = np.arange(self.size) - self.starts[:-1].repeat(widths)
            for array in self.obs:
                array[rows.repeat(widths) + within] = array[now.repeat(widths) + within]
            now[:] = rows

    def close(self, graceful: bool = False) -> None:
        """Close the envs. `graceful` gives them longer to do so, unless one is stuck in a call."""
        if hasattr(self, "dispatcher"):
            self._waited_in_all = self.dispatcher.waited
        self.closed = True
        with self._cleanup:
            if self._group and graceful and (self.is_paced or not self._group.status[:, BUSY].any()):
                self._group.close(graceful=True)
        for name in ("obs", "dispatcher", "buffers"):  # the mappings go with their last view
            vars(self).pop(name, None)
