"""`asyncrl.run`: resolve the settings, build the agent, train, and record."""

import hashlib
import inspect
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.processes.signals import Signals
from asyncrl.devices import cuda
from asyncrl.devices.distributed import LostRank, launch_id, own_cores, peers_from_environment
from asyncrl.nets.copies import copy_of, plain_copy
from asyncrl.nets.policy import Policy
from asyncrl.runs import toml
from asyncrl.runs.advice import warn_if_fruitless
from asyncrl.runs.checkpoint import Checkpoint
from asyncrl.runs.folder import SETTINGS, PathLike, open_run
from asyncrl.runs.metrics import Restarts, Row
from asyncrl.runs.plain import encode
from asyncrl.runs.recorder import Recorder
from asyncrl.runs.teams import selected, split
from asyncrl.runs.tracking import wandb_record
from asyncrl.sampler.factories import EnvLike
from asyncrl.settings.fields import Settings
from asyncrl.train.agent import host_state_restored
from asyncrl.train.announcing import announce
from asyncrl.train.envs import Tasks, as_tasks
from asyncrl.train.evaluate import BackgroundEvaluator
from asyncrl.train.games.players import PlayerLike
from asyncrl.train.layout import LEAST_GPU_WEIGHTS, Layout, Machine, choose_layout
from asyncrl.train.league import League, Place
from asyncrl.train.resuming import replay_files
from asyncrl.train.saving import checkpoint_in, remember_origin
from asyncrl.train.setup import resolve_setup
from asyncrl.train.state import restore_policy
from asyncrl.train.supervisor import Supervisor
from asyncrl.train.trainer import TimeUp, Trainer
from asyncrl.train.user_code import Model, name_of


@dataclass(frozen=True)
class Result:
    """What a run has learnt, and how it went.

    Attributes:
        steps: The agent took this many actions, counting those before a resume.
        seconds: This much time passed from the first env step to the last.
        steps_per_second: This is `steps` divided by `seconds`.
        episodes: This many whole episodes ended.
        mean_return: This is the mean unclipped return of the last 100 of them, or None if there were none.
        reached_target: This tells whether that mean, or with a pool the rating, is at least `target_return`.
        metrics: This is the last row of metrics, which has the figures above and the algorithm's own.
        time_shares: These fractions of the time went on "env" (stepping envs, or waiting for them), "inference",
            "learning" and "waiting" (for other ranks or learners).
        settings: This holds the value of every setting.
        policy: This is the trained network, on the CPU. If several teams learn, it is the first one's.
        advice: If the run stalled or collapsed, these sentences say what the diagnostics show and what to try.
        stop_reason: The run ended by its "steps", its "target_return", its "time_limit" or its "callback".
        policies: In a run with teams, this has the network of each team that learns, by name.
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
    """A callback that takes two arguments gets this as its second, to reach the policy, the envs and the settings.

    The envs are closed by the time of the last row. From then on `call` returns nothing, and `set_attr` does nothing.
    """

    def __init__(self, training: Trainer | Supervisor, recorder: Recorder) -> None:
        self._training = training
        self._recorder = recorder
        self._policies = {team: plain_copy(agent.policy) for team, agent in training.league.agents.items()}
        saved = cast(Checkpoint, recorder.header.entries() | {"agent": training.state()})
        for team, policy in self._policies.items():
            remember_origin(policy, selected(saved, team) if team else saved)

    @property
    def settings(self) -> dict[str, Any]:
        """This is a copy of the value of every setting."""
        return dict(self._recorder.header.settings)

    def log(self, name: str, value: float) -> None:
        """Adds a metric to the row that the callback has been given, in the run folder and its trackers too.

        Args:
            name: The metric has this name, which none of the run's own may have.
            value: This is a number, or a tensor or an array that holds one.
        """
        if not isinstance(name, str):
            raise TypeError(f"log takes a metric's name and then its value, got {name!r:.80}")
        self._recorder.add_to_row(name, float(value))

    @property
    def policy(self) -> Policy:
        """This is a new copy of the policy with the newest weights, on the CPU."""
        return next(iter(self._newest().values()))

    @property
    def policies(self) -> dict[str, Policy]:
        """In a run with teams, this has such a copy for each team that learns, by name."""
        return {team: policy for team, policy in self._newest().items() if team}

    def _newest(self) -> dict[str, Policy]:
        policies = {team: copy_of(policy) for team, policy in self._policies.items()}
        for team, state in split(self._training.state(), policies).items():
            restore_policy(policies[team], state)
        return policies

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every env, or reads an attribute of each, and returns the results.

        Args:
            name: This is the name of the method or the attribute.
            args: The method gets these positional arguments.
            kwargs: The method gets these keyword arguments.
        """
        if not (envs := self._training.envs):
            return ()
        results = envs.call(name, *args, **kwargs)
        if (args or kwargs) and all(result is None for result in results):
            self._recorder.note_setter(name, (args, kwargs))
        return results

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of every env. It is set again after a resume, and in a worker that is replaced.

        Args:
            name: This is the name of the attribute.
            values: A list or a tuple gives each env its own value. Anything else is given to all of them.
        """
        if envs := self._training.envs:
            envs.set_attr(name, values)
            self._recorder.note_attribute(name, values)


def run(
    env: EnvLike | Sequence[EnvLike] | None = None,
    *,
    algo: str | type[Algorithm] | None = None,
    steps: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    seed: int | None = None,
    target_return: float | None = None,
    time_limit: float | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    model: Model | str | None = None,
    out: PathLike | None = None,
    resume: PathLike | bool = False,
    init: PathLike | Policy | None = None,
    callback: Callable[..., object] | None = None,
    players: Mapping[str, PlayerLike] | None = None,
) -> Result:
    """Trains an agent. A signal to end the job saves a checkpoint, and then raises KeyboardInterrupt or SystemExit.

    Args:
        env: This is a gymnasium id, "module:Id-v0", "module:factory", "FILE.py:factory" or a factory. A list of them
            trains on several tasks with the same spaces. A resumed run remembers the envs that have names.
        algo: This is a built-in algorithm's name ("ppo" by default), "FILE.py:Class", or a subclass of `Algorithm`.
        steps: The run ends after this many env steps in all, counting those before a resume.
        workers: This many processes step the envs. With 0, everything runs in this process, and a seed repeats it.
        device: The trainer runs on "auto", "cpu", "cuda" or "cuda:N".
        seed: This seeds the network, the actions and the envs. It is random by default.
        target_return: The run stops once the mean return of the last 100 episodes, or with a pool the rating, reaches
            this.
        time_limit: The run stops this many seconds after this call's first env step.
        env_kwargs: These are passed to `gymnasium.make` or to the factory.
        settings: This may hold any key of docs/settings.md, or of the algorithm's `Config`.
        model: `model(observation_space)` builds your own encoder, from a batch of observations to [batch, features].
            It may be named as "FILE.py:factory".
        out: The settings, metrics and checkpoints go into this folder, which must not hold another run.
        resume: The run in this folder carries on. With True, the run in `out` carries on if there is one.
        init: A new run starts from the weights of this run folder, checkpoint or `Policy`.
        callback: It gets each row of metrics, and a `Run` too if it needs two arguments. Returning True stops the run.
        players: Each of these teams or agents of a game does not learn, and is played by "random", a run folder, a
            checkpoint, a `Policy`, or a function from an observation to an action, which may be "FILE.py:function".
    """
    named: Settings = {"algo": algo, "steps": steps, "workers": workers, "device": device, "seed": seed}
    named |= {"target_return": target_return, "time_limit": time_limit, "env_kwargs": env_kwargs, "players": players}
    sources = settings.maps if isinstance(settings, ChainMap) else [dict(settings or {})]
    given = ChainMap({name: value for name, value in named.items() if value is not None}, *sources)
    tasks = as_tasks(env)
    peers = peers_from_environment()
    launch = _launch_mark(tasks, given, model, init)
    with Signals() as signals, host_state_restored(), _memory_errors(), ExitStack() as cleanup:
        path, folder, resumed = open_run(out, resume, launch, cleanup, writes=peers.rank == 0)
        edits = toml.edits(path / SETTINGS, resumed["settings"], announce=bool(folder)) if path and resumed else {}
        initial = checkpoint_in(init, "best") if init and not resumed else None
        setup = resolve_setup(tasks, dict(given), model, resumed, edits, initial, peers)
        record = wandb_record(setup.settings, path)
        if folder and record:
            folder.record = cleanup.enter_context(closing(record))

        bounds = tuple(rank * setup.run.num_envs for rank in range(peers.size + 1))
        place = Place(peers, peers.rank, bounds, setup.steps, setup.env_seed(bounds[peers.rank], setup.steps))
        league = League(setup, place)
        layout = _layout_for(league)
        if peers.rank == 0:
            announce(league, layout, [*given.maps, edits])

        restarts = Restarts(setup.run.max_restarts, setup.probe.restarts.earlier, setup.probe.restarts.count)
        keeps_replay = league.replays and setup.settings["save_replay"]
        replays = replay_files(path if keeps_replay else None, setup.resumed, setup.settings, setup.envs.frame_stack)
        training = (Supervisor if layout.processes else Trainer)(league, layout, restarts, replays)
        recorder = Recorder(league.header(layout, launch), training.state, setup.resumed, restarts, folder)
        handle = Run(training, recorder)
        reason = "target_return" if recorder.metrics.reached_target else "steps"
        if not recorder.metrics.reached_target and setup.steps < setup.run.steps:
            first_state = training.state()
            reason = _train(training, recorder, handle, _with_run(callback, handle), signals, cleanup)
            if peers.rank == 0:
                replay_start = setup.settings["replay_start"] if league.replays else None
                warn_if_fruitless(first_state, training.state(), recorder.metrics, replay_start)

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
            settings=handle.settings,
            policy=handle.policy,
            advice=recorder.advisor.advice(row, league.first.advise) + setup.probe.advice,
            stop_reason=reason,
            policies=handle.policies,
        )


def _layout_for(league: League) -> Layout:
    setup, work = league.setup, league.workload()
    could_pay = setup.settings["device"] == "auto" and work.weights >= LEAST_GPU_WEIGHTS and not work.hogwild
    machine = Machine(own_cores(), league.place.peers.size, could_pay and cuda.gpu_in_sight())
    return choose_layout(setup.settings, setup.chosen, work, machine)


def _train(
    training: Trainer | Supervisor,
    recorder: Recorder,
    handle: Run,
    callback: Callable[[Row], object],
    signals: Signals,
    cleanup: ExitStack,
) -> str:
    """Return why the run stopped. It leaves a last row and a last checkpoint however it ends."""
    setup, peers = training.league.setup, training.league.place.peers
    failed = True
    reason = "steps"
    try:
        with ExitStack() as processes:
            evaluator = None
            if setup.run.eval_episodes and peers.rank == 0:
                evaluator = BackgroundEvaluator(setup, recorder.header.settings, handle.policies or {"": handle.policy})
                processes.callback(evaluator.close)
            processes.push(lambda kind, *_: training.stop(graceful=kind is None))
            processes.callback(signals.hold)
            training.start(cleanup)
            for report in training.train():
                row = recorder.record(report)
                stop = "callback" if row and _asks_to_stop(callback(row)) else recorder.limit_reached()
                if row and evaluator:
                    recorder.metrics.set_gauges(evaluator.exchange(training.state))
                if peers.total(int(bool(stop))):
                    reason = next(filter(None, peers.gather(stop)))
                    break
        failed = False
    except (TimeUp, LostRank) as error:
        # A rank whose envs stand still leaves when the time is up, which is no failure for the others either.
        if isinstance(error, LostRank) and not recorder.time_is_up():
            raise
        failed = False
        reason = "time_limit"
    finally:
        last_row = recorder.finish(failed)
    if last_row:
        callback(last_row)
    return reason


def _asks_to_stop(answer: object) -> bool:
    if answer and not isinstance(answer, bool | np.bool_ | torch.Tensor):
        warnings.warn(f"the callback returned {answer!r:.80}, which counts as true and stops the run", stacklevel=2)
    return bool(answer)


def _with_run(callback: Callable[..., object] | None, handle: Run) -> Callable[[Row], object]:
    """Passes the `Run` to a callback that cannot do without a second argument."""
    if callback is None:
        return lambda row: None
    try:
        inspect.signature(callback).bind(None)
    except TypeError:
        return lambda row: callback(row, handle)
    except ValueError:  # A built-in function may have no signature to read.
        pass
    return callback


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error).partition("\n")[0] for words in ("can't allocate memory", "out of memory.")):
            raise
        remedy = "Lower hidden, convs, image_features, num_envs, rollout or batch_size, or raise minibatches"
        raise MemoryError(f"the network or its batch is too large. {remedy}. {str(error).splitlines()[0]}") from None


def _launch_mark(tasks: Tasks, given: Mapping[str, object], model: object, init: object) -> str:
    """Marks a folder as one torchrun job's own, which that job's restarts may resume unasked."""
    if not (job := launch_id()):
        return ""
    code = [name_of(each) for each in (*tasks, given.get("algo"), model)]
    settings = sorted((key, repr(encode(value))) for key, value in given.items() if key != "steps")
    return hashlib.sha256(repr((job, code, settings, str(init))).encode()).hexdigest()
