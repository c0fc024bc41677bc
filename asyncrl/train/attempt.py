"""One call's training, in either mode: from a plan to a `Result`, with a last checkpoint however it ends."""

import copy
import inspect
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from asyncrl.core.fields import pick
from asyncrl.nets.policy import Policy
from asyncrl.runs.folder import replay_path
from asyncrl.runs.metrics import Row
from asyncrl.train.diagnosis import Diagnosis
from asyncrl.train.distributed import Distributed, LostRank
from asyncrl.train.guest import Signals
from asyncrl.train.hogwild import Hogwild
from asyncrl.train.job import Mode
from asyncrl.train.plan import Plan
from asyncrl.train.saver import Saver
from asyncrl.train.scoring import BackgroundScorer
from asyncrl.train.settings import TrainerConfig, built_in_fields
from asyncrl.train.trainer import TimeUp, Trainer


@dataclass(frozen=True)
class Result:
    """What `run` returns.

    Attributes:
        steps: agent actions, earlier attempts included.
        seconds: from the first env step to the last.
        steps_per_second: the one over the other.
        episodes: whole ones that have ended.
        mean_return: of the last 100 of them, unclipped; None before the first.
        reached_target: whether that mean is at least `target_return`.
        metrics: the last row, with the above and more.
        time_shares: of "env" (stepping envs, or waiting for them), "inference", "learning" and "waiting" (for ranks).
        settings: every key's value.
        policy: the trained network, on the CPU.
        advice: if the run stalled or collapsed, what the diagnostics show and what to try.
    """

    steps: int
    seconds: float
    steps_per_second: float
    episodes: int
    mean_return: float | None
    reached_target: bool
    metrics: dict[str, Any] = field(repr=False)
    time_shares: dict[str, float] = field(repr=False)
    settings: Mapping[str, Any] = field(repr=False)
    policy: Policy = field(repr=False)
    advice: Sequence[str] = field(default=(), repr=False)


class Run:
    """What a callback of two arguments gets after the row. Once the envs have closed, there are none to reach."""

    def __init__(self, policy: Policy, saver: Saver) -> None:
        self._policy = copy.deepcopy(policy).eval()
        self._saver = saver
        self._mode: Mode | None = None

    @property
    def policy(self) -> Policy:
        """A copy of the newest weights, on the CPU."""
        self._policy.load_state_dict(self._saver.state()["policy"])
        return self._policy

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of a method, or its value of an attribute.

        Args:
            name: the method or the attribute.
            args: for the method.
            kwargs: likewise.
        """
        return self._mode.call(name, *args, **kwargs) if self._mode else ()

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of every env.

        Args:
            name: the attribute.
            values: a list or a tuple gives each env its own; anything else goes to them all.
        """
        if self._mode:
            self._mode.set_attr(name, values)


def _takes_run(callback: Callable[..., object]) -> bool:
    """Whether the callback cannot do without a second argument."""
    try:
        inspect.signature(callback).bind(None)
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)  # a ValueError is a built-in with no signature
    return False


class Attempt:
    """`path` is the run's folder, which every rank knows, though only the first has it open."""

    def __init__(
        self,
        plan: Plan,
        saver: Saver,
        path: Path | None,
        distributed: Distributed,
        callback: Callable[..., object] | None,
    ) -> None:
        self.plan = plan
        self.saver = saver
        self.metrics = saver.metrics
        self.distributed = distributed
        self.callback = callback
        self.handle = Run(plan.job.algorithm.policy, saver)
        self.arguments = [self.handle] if callback and _takes_run(callback) else []
        self.diagnosis = Diagnosis(self.metrics, plan.settings, plan.probe.info_keys)
        self.replay_path = replay_path(path, distributed.rank) if path and plan.settings.get("save_replay") else None
        self.trainer: Trainer | None = None

    def train(self, signals: Signals, cleanup: ExitStack) -> Result:
        job, failed = self.plan.job, True
        try:
            with ExitStack() as processes:
                try:
                    if not self.metrics.reached_target and job.steps < job.config.steps:
                        self._loop(processes, cleanup)
                finally:
                    signals.hold()
                    self.handle._mode = None
            failed = False
        except (TimeUp, LostRank) as error:
            # A rank whose envs stand still leaves when the time is up, which is no failure for the others either.
            if isinstance(error, LostRank) and not self._time_is_up():
                raise
            failed = False
        finally:
            last = self.saver.finish(failed)
            if self.replay_path and self.trainer and self.metrics.steps > job.steps:
                self.trainer.save_replay(self.replay_path)
        if last:
            self._on_row(last)
        return self._result()

    def _loop(self, processes: ExitStack, cleanup: ExitStack) -> None:
        job, saver, distributed = self.plan.job, self.saver, self.distributed
        scorer = None
        if job.config.eval_episodes and distributed.rank == 0:
            scorer = processes.enter_context(closing(BackgroundScorer(job, self.handle.policy)))
        mode: Mode
        if job.algorithm.hogwild:
            mode = Hogwild(job, saver.restarts, processes, cleanup)
        else:
            config = pick(TrainerConfig, self.plan.settings)
            mode = self.trainer = Trainer(job, config, distributed, saver.restarts, processes, cleanup)
            if job.steps and self.replay_path and self.replay_path.exists():
                self.trainer.restore_replay(self.replay_path)
        saver.state = mode.state
        self.handle._mode = mode
        for report in mode:
            self.metrics.add(report)
            stop = self.metrics.reached_target or self._time_is_up()
            if row := saver.log():
                stop |= self._on_row(row)
                if scorer:
                    self.metrics.gauges |= scorer.exchange(mode.state()["policy"])
            if distributed.total(int(stop)):
                break

    def _time_is_up(self) -> bool:
        return time.monotonic() - self.metrics.began >= (self.plan.job.config.time_limit or math.inf)

    def _on_row(self, row: Row) -> bool:
        self.diagnosis.add(row)
        return bool(self.callback and self.callback(row, *self.arguments))

    def _result(self) -> Result:
        if unseen := self.diagnosis.unseen_keys():
            warnings.warn(
                f"no episode's info has had {', '.join(map(repr, unseen))}, so it is not logged", stacklevel=2
            )
        final = self.saver.state()
        self.saver.state = lambda: final  # a callback may have kept its Run, which must not hold the device
        row = self.saver.row()
        return Result(
            **{each.name: row[each.name] for each in fields(Result)[:6]},
            metrics=row,
            time_shares=self.metrics.time_shares(),
            settings={name: each.default for name, each in built_in_fields().items()} | self.plan.settings,
            policy=self.handle.policy,
            advice=self.diagnosis.advice(row),
        )
