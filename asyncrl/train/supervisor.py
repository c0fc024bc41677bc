"""The layouts in which forked processes learn, and the caller's only starts, replaces and listens to them."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from asyncrl.core.changes import Contents
from asyncrl.core.checks import WorkerError, ceil_div
from asyncrl.core.host import stopped
from asyncrl.core.processes.child import PID, dumps
from asyncrl.core.processes.group import Group
from asyncrl.devices.distributed import own_cores
from asyncrl.devices.shared_peers import Diverged, meeting_place
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import Report, Restarts
from asyncrl.runs.replay_files import ReplayFiles
from asyncrl.train.layout import Layout
from asyncrl.train.league import League
from asyncrl.train.shared_weights import SharedWeights
from asyncrl.train.state import PACKED, from_bytes
from asyncrl.train.trainer import Deadline
from asyncrl.train.worker import CARRY_ON, STARTED, Answer, Job, News, work

SPIN_SECONDS = 2e-3  # Waking a core that has gone to sleep would cost a good part of a small update.
STOPPED_SECONDS = 2.0  # A process that a signal has stopped is named after this long, and fails at `stall_limit`.
WRITE_RATE = 50e6  # A process that is told to end gets the time to write its replay memory at this many bytes a second.


class Supervisor:
    """It has a `Trainer`'s methods, and as `envs` it passes `watched_call` and `set_attr` on to the processes' envs.

    A Hogwild worker that fails is replaced alone. If a learner fails, all of them start again from their last report.
    """

    def __init__(self, league: League, layout: Layout, restarts: Restarts, replays: ReplayFiles) -> None:
        self.league = league
        self.layout = layout
        self.restarts = restarts
        self.replays = replays
        self.envs: Supervisor | None = None
        self.run = run = league.setup.run
        total = run.num_envs * layout.processes if layout.shares == "weights" else run.num_envs
        self._bounds = tuple(ceil_div(total * rank, layout.processes) for rank in range(layout.processes + 1))
        self._state = league.state()
        self._steps = league.place.steps
        self._weights: SharedWeights | None = None
        self._scratch: Path | None = None
        self.changes = league.setup.changes
        self._request: Callable[[int], object] | None = None  # It gives each process the request under way.
        self._deadline = Deadline(run.time_limit)
        self._news: list[News] = []
        self._answers: dict[int, Answer] = {}
        self._heard_at = time.monotonic()
        self._named: set[int] = set()

    def start(self, cleanup: ExitStack) -> None:
        if self.layout.shares == "weights":
            self._weights = cleanup.enter_context(closing(SharedWeights(self.league.first, self._steps)))
            self._weights.attach(self.league.first, self.league.setup.own_code)
        if self.league.replays and not self.replays.folder:  # The memories must outlast a restart all the same.
            self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="asyncrl-")), "wanted")
            self._scratch.mkdir()
            self.replays = self.replays._replace(folder=self._scratch)
        self._start_all()
        cleanup.callback(self._end, graceful=False)
        self.envs = self

    def _start_all(self) -> None:
        setup, count, attempt = self.league.setup, len(self._bounds) - 1, self.restarts.count
        self.replays.divide(self._bounds)
        self._news.clear()
        self._answers.clear()
        with ExitStack() as handed_over:
            shared = self._weights or handed_over.enter_context(meeting_place(count))
            spin = SPIN_SECONDS if count <= own_cores() else 0.0
            job = Job(setup, self.layout, self.replays, self._bounds, shared, self._state, self._steps, attempt, spin)
            seed = setup.env_seed(attempt, self._steps)
            self._group = Group(partial(work, job), count, seed=seed, start="auto", stall=self.run.stall_limit)
        self._greet(range(count))

    def _greet(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._group.send(rank, dumps(self.changes))
            self._answers.pop(rank, None)
            if self._request:
                self._group.send(rank, dumps(self._request(rank)))

    def _share(self, values: Any, rank: int) -> Any:
        return values[self._bounds[rank] : self._bounds[rank + 1]] if isinstance(values, list | tuple) else values

    def train(self) -> Iterator[Report]:
        while self._group.channels or self._news:
            if not self._news:
                self._poll()
                continue
            self._news.sort(key=lambda news: news.report.ended)
            report, state = self._news.pop(0)
            self._state = (self._state if self._weights else {}) | from_bytes(state)
            self._steps = report.steps
            group = self._group
            yield report
            if not self._weights and group is self._group:
                for rank in group.channels:
                    group.send(rank, CARRY_ON)

    def _poll(self) -> None:
        try:
            self._group.poll(0.1)
            self._take_messages()
        except WorkerError as error:
            self.restarts.on_worker_error(error)
            if self._weights:
                self._group.start(error.rank or 0)
                self._greet([error.rank or 0])
            else:
                self._restart()
        except Diverged as error:
            print(f"asyncrl: {error}, so one learner carries on alone from step {self._steps:,}", file=sys.stderr)
            self._bounds = (0, self.run.num_envs)
            self._restart()

    def _restart(self) -> None:
        self._end(graceful=False)
        for rank in range(len(self._group.inbox)) if self.league.replays else ():
            if not self.replays.path(rank).exists():
                print(f"asyncrl: worker {rank} has taken its part of the replay memory with it", file=sys.stderr)
        self._start_all()

    def _take_messages(self) -> None:
        if not any(self._group.inbox):
            self._deadline.check()
            if time.monotonic() - self._heard_at > STOPPED_SECONDS:
                self._name_the_stopped()
        for rank, inbox in enumerate(self._group.inbox):
            while inbox:
                self._heard_at = time.monotonic()
                message = inbox.popleft()
                if isinstance(message, Exception):
                    raise message
                if isinstance(message, Answer):
                    self._answers[rank] = message
                elif isinstance(message, News):
                    self._news.append(message)
                elif message == STARTED:
                    self._deadline.start()

    def _name_the_stopped(self) -> None:
        for rank in self._group.channels:
            if (pid := int(self._group.status[rank, PID])) not in self._named and stopped(pid):
                self._named.add(pid)
                text = f"worker {rank} (process {pid}) has been stopped, and the run waits for it until stall_limit"
                print(f"asyncrl: {text}", file=sys.stderr)

    def _ask(self, request: Callable[[int], object]) -> list[Any]:
        """Call a method of each process's pool, between two of its rollouts. One that has ended gives nothing."""
        self._answers.clear()
        for rank in self._group.channels:
            self._group.send(rank, dumps(request(rank)))
        self._request = request
        while self._group.channels.keys() - self._answers.keys():
            self._poll()
        self._request = None
        answers = [answer for _, answer in sorted(self._answers.items())]
        if error := next((answer.error for answer in answers if answer.error), None):
            raise WorkerError(error)
        return [answer.result for answer in answers]

    def watched_call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[tuple[list[Any], Contents]]:
        return [part for parts in self._ask(lambda rank: ("watched_call", name, args, kwargs)) for part in parts]

    def set_attr(self, name: str, values: Any) -> None:
        if isinstance(values, list | tuple) and len(values) != self._bounds[-1]:
            raise ValueError(f"set_attr needs one value for each of the {self._bounds[-1]} envs, got {len(values)}")
        self._ask(lambda rank: ("set_attr", name, self._share(values, rank)))

    def state(self) -> AgentState:
        if not (self._weights and self.envs):
            return self._state
        for optimizer in self.league.first.context.optimizers:
            optimizer.pull()
        live = self.league.state()
        packed = {name: x for name, x in self._state["tallies"].items() if name.startswith(PACKED)}
        return live | {"tallies": live["tallies"] | packed}

    def _end(self, graceful: bool) -> None:
        """Each process writes its replay memory on its way out."""
        saves = self.replays.folder and self.replays.folder.exists()
        nbytes = sum(replay.most_bytes(self._steps) for replay in self.league.replays) if saves else 0
        self._group.close(graceful=graceful or bool(saves), more_seconds=nbytes / WRITE_RATE)

    def stop(self, graceful: bool) -> None:
        if self._scratch:
            self._scratch.rename(self._scratch.with_name("unwanted"))  # So no process takes the time to write.
        if self.envs:
            if self._scratch or not self.replays.folder:  # Otherwise they end after the checkpoint, which cannot wait.
                self._end(graceful)
            self._state = self.state()
            self.envs = None
