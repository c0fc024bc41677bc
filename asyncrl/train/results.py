"""What a run gives its caller: a `Run` while it trains, and a `Result` at its end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from asyncrl.nets.copies import copy_of, plain_copy
from asyncrl.nets.policy import Policy
from asyncrl.runs.checkpoint import Checkpoint
from asyncrl.runs.metrics import Row, finite
from asyncrl.runs.recorder import Recorder
from asyncrl.runs.teams import selected, split
from asyncrl.sampler.pool import Pool
from asyncrl.train.saving import remember_origin
from asyncrl.train.state import restore_policy
from asyncrl.train.supervisor import Supervisor
from asyncrl.train.trainer import Trainer


@dataclass(frozen=True)
class Result:
    """What a run has learnt, and how it went. An error or an interrupt in training has one as its `result`.

    Attributes:
        steps: Actions taken, counting those before a resume.
        seconds: Time from the first env step to the last.
        steps_per_second: `steps` divided by `seconds`.
        episodes: Whole episodes that have ended. A game counts as one, however many agents it has.
        mean_return: Mean unclipped return of the last 100 of them, or None if there were none.
        reached_target: Whether that mean, or with a pool the rating, is at least `target_return`.
        metrics: The last row of metrics, with the figures above and the algorithm's own.
        time_shares: Fractions of the time spent on "env" (stepping envs, or waiting for them), "inference",
            "learning" and "waiting" (for other ranks or learners).
        settings: The value of every setting.
        policy: The trained network, on the CPU. If several teams learn, the first one's.
        advice: If the run stalled or collapsed, what the diagnostics show and what to try.
        stop_reason: "steps", "target_return", "time_limit", "callback", "error" or "signal".
        policies: In a run with teams, the network of each team that learns, by name.
    """

    steps: int
    seconds: float
    steps_per_second: float
    episodes: int
    mean_return: float | None
    reached_target: bool
    metrics: Row = field(repr=False)
    time_shares: dict[str, float] = field(repr=False)
    settings: Mapping[str, Any] = field(repr=False)
    policy: Policy = field(repr=False)
    advice: Sequence[str] = field(default=(), repr=False)
    stop_reason: str = "steps"
    policies: Mapping[str, Policy] = field(default_factory=dict, repr=False)


class Run:
    """The second argument of a callback that takes two: the run's policy, envs and settings.

    The envs are closed by the time of the last row. From then on `call` returns nothing, and `set_attr` does nothing.
    """

    def __init__(self, training: Trainer | Supervisor, recorder: Recorder) -> None:
        self._training = training
        self._recorder = recorder
        self._policies = {team: plain_copy(agent.policy) for team, agent in training.league.agents.items()}

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of the value of every setting."""
        return dict(self._recorder.header.settings)

    def log(self, name: str, value: float) -> None:
        """Add a metric to the row that the callback has been given, in the run folder and its trackers too.

        Args:
            name: The metric's name, which none of the run's own may have.
            value: A number, or a tensor or an array that holds one.
        """
        if not isinstance(name, str):
            raise TypeError(f"log takes a metric's name and then its value, got {name!r:.80}")
        self._recorder.add_to_row({name: finite(float(value))})

    @property
    def policy(self) -> Policy:
        """A new copy of the policy with the newest weights, on the CPU."""
        return next(iter(self._newest().values()))

    @property
    def policies(self) -> dict[str, Policy]:
        """In a run with teams, such a copy for each team that learns, by name."""
        return {team: policy for team, policy in self._newest().items() if team}

    def _newest(self) -> dict[str, Policy]:
        policies = {team: copy_of(policy) for team, policy in self._policies.items()}
        now = {"agent": self._training.state(), "attributes": self._recorder.curriculum.state()}
        saved = cast(Checkpoint, self._recorder.header.entries() | now)
        for team, state in split(saved["agent"], policies).items():
            restore_policy(policies[team], state)
            remember_origin(policies[team], selected(saved, team) if team else saved)
        return policies

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute of each, and return the results.

        A call that changes the envs is made again in those of an evaluation, a resume and a worker that is replaced.

        Args:
            name: The name of the method or the attribute.
            args: The method's positional arguments.
            kwargs: The method's keyword arguments.
        """
        if not (envs := self._training.envs):
            return ()
        parts = envs.watched_call(name, args, kwargs)
        results = tuple(result for own, _ in parts for result in own)
        effects = {path: value for _, own in parts for path, value in own.items()}
        if results and name != "render":
            self._noted(envs, self._recorder.curriculum.note_call(name, (args, kwargs), results, effects))
        return results

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env. It is set again in those of an evaluation, a resume and a replaced worker.

        Args:
            name: The name of the attribute.
            values: A list or a tuple with a value for each env, or any other value for all of them.
        """
        if envs := self._training.envs:
            envs.set_attr(name, values)
            self._noted(envs, self._recorder.curriculum.note_attribute(name, values))

    def _noted(self, envs: Pool | Supervisor, is_new_task: bool) -> None:
        envs.changes = self._recorder.curriculum.changes
        if is_new_task:
            self._recorder.change_task()


def result_of(run: Run, recorder: Recorder, stop_reason: str, advice: Sequence[str] = ()) -> Result:
    row = recorder.row()
    return Result(
        steps=row["steps"],
        seconds=row["seconds"],
        steps_per_second=row["steps_per_second"],
        episodes=row["episodes"],
        mean_return=row["mean_return"],
        reached_target=row["reached_target"],
        metrics=row,
        time_shares=recorder.metrics.time_shares(),
        settings=run.settings,
        policy=run.policy,
        advice=advice,
        stop_reason=stop_reason,
        policies=run.policies,
    )
