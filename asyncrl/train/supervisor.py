"""Processes that both act and learn, as Hogwild's do and as several learners do: starting them, and reaching them."""

import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from asyncrl.core.checks import WorkerError
from asyncrl.core.host import bind, stopped
from asyncrl.core.processes.child import PID, Worker, describe, dumps
from asyncrl.core.processes.group import Group
from asyncrl.runs.metrics import Restarts
from asyncrl.sampler.pool import Pool
from asyncrl.settings.fields import Settings
from asyncrl.train.setup import Setup

CARRY_ON = b""
STOPPED_SECONDS = 2.0  # A process that a signal has stopped is named after this long, and fails at `stall_limit`.


class Answer:
    def __init__(self, result: Any = (), error: str = "") -> None:
        self.result = result
        self.error = error


def open_own_envs(setup: Setup, worker: Worker, first: int, count: int) -> Pool:
    """Builds a worker's envs in its own process, with the attributes that a callback has set so far."""
    if setup.run.pin:
        bind(worker.rank)
    pool = setup.envs.open(count, 0, first=first, inside=worker, first_number=first)
    worker.cleanup.callback(pool.close)
    for name, value in pickle.loads(worker.channel.recv_bytes()).items():
        pool.set_attr(name, value)
    return pool


def serve_request(pool: Pool, worker: Worker) -> bool:
    """Answers one request for the worker's envs. Returns False instead if the message was to carry on."""
    if (request := worker.channel.recv_bytes()) == CARRY_ON:
        return False
    try:
        method, args, kwargs = pickle.loads(request)
        worker.send(Answer(getattr(pool, method)(*args, **kwargs)))
    except Exception as error:
        worker.send(Answer(error=describe(f"worker {worker.rank}", error)))
    return True


class Supervisor:
    """Takes the workers' messages, replaces workers that fail, and passes `call` and `set_attr` on to their envs.

    Worker w has the envs from `bounds[w]`. If the workers go `together`, one's failure starts all of them again.
    """

    def __init__(
        self,
        start: Callable[[], Group],
        bounds: Sequence[int],
        restarts: Restarts,
        attributes: Settings,
        together: bool,
    ) -> None:
        self.bounds = bounds
        self.restarts = restarts
        self.messages: list[deque[Any]] = [deque() for _ in bounds[1:]]
        self._start = start
        self._together = together
        self._attributes = dict(attributes)
        self._answers: dict[int, Answer] = {}
        self._heard_at = time.monotonic()
        self._named: set[int] = set()
        self.group = start()
        self._greet(range(len(self.messages)))

    def _greet(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            self.group.send(rank, dumps({name: self._share(x, rank) for name, x in self._attributes.items()}))
            self._answers[rank] = Answer()  # A new worker owes no answer.

    def _share(self, values: Any, rank: int) -> Any:
        return values[self.bounds[rank] : self.bounds[rank + 1]] if isinstance(values, list | tuple) else values

    def poll(self) -> None:
        try:
            self.group.poll(0.1)
        except WorkerError as error:
            self.restarts.on_worker_error(error)
            self._replace(error.rank or 0)
        for rank, inbox in enumerate(self.group.inbox):
            while inbox:
                self._heard_at = time.monotonic()
                if isinstance(message := inbox.popleft(), Answer):
                    self._answers[rank] = message
                else:
                    self.messages[rank].append(message)
        if time.monotonic() - self._heard_at > STOPPED_SECONDS:
            self._name_the_stopped()

    def _replace(self, rank: int) -> None:
        if self._together:
            self.group.close()
            self.messages = [deque() for _ in self.messages]
            self.group = self._start()
        else:
            self.group.start(rank)
        self._greet(range(len(self.messages)) if self._together else [rank])

    def _name_the_stopped(self) -> None:
        for rank in self.group.channels:
            if (pid := int(self.group.status[rank, PID])) not in self._named and stopped(pid):
                self._named.add(pid)
                text = f"worker {rank} (process {pid}) has been stopped, and the run waits for it until stall_limit"
                print(f"asyncrl: {text}", file=sys.stderr)

    def _ask(self, method: str, args: list[tuple[Any, ...]], kwargs: dict[str, Any]) -> list[Any]:
        """Calls a method of each worker's pool, between two of its rollouts. A worker that has ended gives nothing."""
        self._answers.clear()
        for rank in self.group.channels:
            self.group.send(rank, dumps((method, args[rank], kwargs)))
        while self.group.channels.keys() - self._answers.keys():
            self.poll()
        answers = [answer for _, answer in sorted(self._answers.items())]
        if error := next((answer.error for answer in answers if answer.error), None):
            raise WorkerError(error)
        return [answer.result for answer in answers]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        parts = self._ask("call", [(name, *args)] * len(self.messages), kwargs)
        return tuple(value for part in parts for value in part)

    def set_attr(self, name: str, values: Any) -> None:
        if isinstance(values, list | tuple) and len(values) != self.bounds[-1]:
            raise ValueError(f"set_attr needs one value for each of the {self.bounds[-1]} envs, got {len(values)}")
        replaced = self.restarts.count
        self._ask("set_attr", [(name, self._share(values, rank)) for rank in range(len(self.messages))], {})
        self._attributes[name] = values
        if self.restarts.count > replaced:  # A worker that was replaced meanwhile has missed it.
            self.set_attr(name, values)

    def close(self, graceful: bool) -> None:
        self.group.close(graceful=graceful)
