"""The envs of one worker: building them, calling them by name, closing them, and naming the one at fault."""

import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from asyncrl.core.changes import Change, Contents, contents_of, differences
from asyncrl.core.checks import Mismatch, WorkerError
from asyncrl.core.processes.child import BUSY, CALLS, STATUS_WORDS, Worker, describe, dumps, seed_globals
from asyncrl.sampler.backends import Backend, Options, backend_for
from asyncrl.sampler.backends.normalizers import Normalizers, Statistics
from asyncrl.sampler.backends.stacks import FrameStack
from asyncrl.sampler.factories import Factory
from asyncrl.sampler.layout import Layout
from asyncrl.sampler.timing import Calls, timed


class Sightings(NamedTuple):
    """What an env has shown so far, while it is probed."""

    mask: str  # The source of a mask in its infos.
    frame_stack: int
    steps_needed: int  # `frame_stack` holds once the env has taken this many.
    calls: Calls


class Shard:
    """One worker's envs. Only the first is built before `prepare`, so that a pool that is too large is refused early.

    Errors number the envs from `first_number`. `worker` is None in the user's own process.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        options: Options,
        first_number: int,
        worker: Worker | None,
        cleanup: ExitStack,
    ) -> None:
        self.factories = factories
        self.options = options
        self.first_number = first_number
        self.worker = worker
        self.cleanup = cleanup
        self.status = worker.status if worker else np.zeros(STATUS_WORDS, np.int64)
        self.reset_arguments: dict[int, dict[str, Any]] = {}
        self.backends: list[Backend] = []
        self.normalizers = Normalizers()
        self.calls = Calls([], [])
        self.close_errors: set[str] = set()
        with self._inside(0):
            self.traits = self._build(0).traits
            self.stack = FrameStack(self.backends[0].env) if options.probing and options.inspects else None

    def _build(self, index: int) -> Backend:
        copies = len(self.factories)
        env = self.factories[index](**({"num_envs": copies} if self.options.batched else {}))
        if hasattr(env, "close"):
            self.cleanup.callback(self._close, index, env.close)
        self.backends.append(backend_for(env, copies, self.first_number, self.options))
        if self.options.strict:
            self.backends[-1].adopt_wrappers(self.normalizers)
        return self.backends[-1]

    def _close(self, index: int, close: Callable[[], object]) -> None:
        """Print a failure, because raising it could hide an earlier error, and a worker has already reported."""
        try:
            close()
        except Exception as error:
            text = describe(f"asyncrl: the close() of {self._who(index)}", error)
            repeated = repr(error) in self.close_errors  # One traceback is enough for envs that all fail alike.
            self.close_errors.add(repr(error))
            print(text.partition("\n")[0] if repeated else text, file=sys.stderr, flush=True)

    def prepare(self, layout: Layout) -> None:
        numbers: dict[int, int] = {}  # by the identity of each env
        for index in range(1 if self.options.batched else len(self.factories)):
            with self._inside(index):
                backend = self._build(index) if index else self.backends[0]
                number = self.first_number + index
                if (other := numbers.setdefault(id(backend.env.unwrapped), number)) != number:
                    raise Mismatch(
                        f"it is the same object as env {other}. A factory must build a new env each time: write "
                        "`lambda: MyEnv()`, not `lambda: env`."
                    )
                self.traits.require_same(backend.traits, (self.first_number, number))
                backend.prepare(layout)
                if self.options.timed:
                    for name, calls in zip(("reset", "step"), self.calls, strict=True):
                        setattr(backend, name, timed(getattr(backend, name), calls))

    def _enter(self, index: int) -> None:
        self.status[BUSY] = self.first_number + index + 1
        self.status[CALLS] += 1

    @contextmanager
    def _inside(self, index: int) -> Iterator[None]:
        self._enter(index)
        try:
            yield
        except Exception as error:
            raise self.blame(index, error) from error
        self.status[BUSY] = 0

    def _who(self, index: int, slot: int | None = None) -> str:
        number = self.first_number + index
        who = self.backends[index].who(number, slot) if index < len(self.backends) else f"env {number}"
        return f"{who} (worker {self.worker.rank})" if self.worker else who

    def blame(self, index: int, error: Exception) -> WorkerError:
        who = self._who(index, error.row if isinstance(error, Mismatch) else None)
        return WorkerError(f"{who}: {error}" if isinstance(error, Mismatch) else describe(who, error))

    def answer(self, method: str, arguments: tuple[object, ...]) -> object:
        try:
            return getattr(self, method)(*arguments)
        finally:
            self.status[BUSY] = 0

    def serve_request(self) -> None:
        """Answers one request from the parent. If it fails, the error is the answer, and the worker carries on."""
        assert self.worker
        data = self.worker.channel.recv_bytes()
        try:
            reply = dumps((None, self.answer(*pickle.loads(data))))
        except Exception as error:
            text = describe(f"worker {self.worker.rank}", error)
            error.add_note(text)
            try:
                reply = dumps((error, None))
                pickle.loads(reply)
            except Exception:
                reply = dumps((WorkerError(text), None))
        self.worker.send(reply)

    # The requests.

    def prepare_reset(self, seeds: list[int | None], chosen: np.ndarray, options: object, reseed: bool) -> None:
        """Keep the arguments for the next reset. `seeds` and `chosen` have an entry for each slot."""
        self.reset_arguments = {}
        for index, backend in enumerate(self.backends):
            span = slice(index * backend.num_slots, (index + 1) * backend.num_slots)
            if chosen[span].any():
                self.reset_arguments[index] = {"seed": backend.seed_from(seeds[span]), "options": options}
        given = [seed for seed, used in zip(seeds, chosen, strict=True) if used and seed is not None]
        if given and reseed:
            seed_globals(*given)

    def report_also(self, info_keys: Sequence[str], terminal_obs: bool) -> None:
        for backend in self.backends:
            backend.info_keys = info_keys
            backend.terminal_obs = terminal_obs

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        results = []
        for index, backend in enumerate(self.backends):
            self._enter(index)
            results += backend.call(name, *args, **kwargs)
        return results

    def watched_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Contents]:
        """Return the results of `call`, and the values that it has changed in any of the envs."""
        before = [contents_of(backend.env) for backend in self.backends]
        results = self.call(name, args, kwargs)
        effects: Contents = {}
        for backend, contents in zip(self.backends, before, strict=True):
            effects |= differences(contents, contents_of(backend.env))
        return results, effects

    def redo(self, changes: Sequence[Change]) -> None:
        """The envs need a reset afterwards. A list of values by env is repeated if there are now more envs."""
        if any(change.calls for change in changes):  # The methods were called in the middle of an episode.
            for index, backend in enumerate(self.backends):
                self._enter(index)
                backend.env.reset()
        numbers = range(self.first_number, self.first_number + len(self.factories))
        for change in changes:
            name, value, calls = change
            for _ in range(calls):
                self.call(name, *value)
            if not calls:
                self.set_attr(name, [value[n % len(value)] for n in numbers] if change.by_env else value)

    def set_attr(self, name: str, values: object) -> None:
        """A list has one value for each factory."""
        for index, backend in enumerate(self.backends):
            self._enter(index)
            backend.set_attr(name, values[index] if isinstance(values, list) and not self.options.batched else values)

    def render_first(self) -> np.ndarray:
        self._enter(0)
        frame = self.backends[0].call("render")[0]
        if not isinstance(frame, np.ndarray):
            raise ValueError(f"a video needs the env's render() to return an image, got {frame!r:.80}")
        return frame

    def sightings(self) -> Sightings:
        stack = (self.stack.frames, self.stack.steps_needed) if self.stack else (1, 0)
        return Sightings(self.backends[0].seen_mask, *stack, self.calls)

    def new_statistics(self) -> Statistics:
        return self.normalizers.news()

    def swap_statistics(self, statistics: Statistics) -> Statistics:
        news = self.normalizers.news()
        self.normalizers.put(statistics, freeze=False)
        return news

    def put_statistics(self, statistics: Statistics, freeze: bool) -> None:
        self.normalizers.put(statistics, freeze)
