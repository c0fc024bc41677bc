"""`asyncrl.run`: resolve the settings, build the agent, train, and record."""

import hashlib
import inspect
import logging
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.log import shown
from asyncrl.core.processes.signals import Signals
from asyncrl.devices import cuda
from asyncrl.devices.distributed import LostRank, launch_id, own_cores, peers_from_environment
from asyncrl.devices.peers import Peers
from asyncrl.nets.policy import Policy
from asyncrl.runs import toml
from asyncrl.runs.advice import warn_if_fruitless
from asyncrl.runs.folder import SETTINGS, PathLike, open_run
from asyncrl.runs.metrics import Games, Restarts, Row
from asyncrl.runs.plain import encode
from asyncrl.runs.recorder import Recorder
from asyncrl.runs.redaction import hidden_in_errors, redacted
from asyncrl.runs.tracking import wandb_record
from asyncrl.sampler.factories import EnvLike
from asyncrl.settings.fields import Settings
from asyncrl.settings.resolve import fields_for
from asyncrl.settings.schedules import scheduled
from asyncrl.train.agent import host_state_restored
from asyncrl.train.announcing import announce, unused_in
from asyncrl.train.envs import Tasks, as_tasks
from asyncrl.train.evaluate import BackgroundEvaluator
from asyncrl.train.games.players import PlayerLike
from asyncrl.train.layout import LEAST_GPU_WEIGHTS, Layout, Machine, choose_layout
from asyncrl.train.league import League, Place
from asyncrl.train.learner import PolicyChanged
from asyncrl.train.results import Result, Run, result_of
from asyncrl.train.resuming import replay_files
from asyncrl.train.saving import checkpoint_in
from asyncrl.train.setup import resolve_setup
from asyncrl.train.supervisor import Supervisor
from asyncrl.train.trainer import TimeUp, Trainer
from asyncrl.train.user_code import Model, name_of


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
    curriculum: bool | None = None,
    eval_env: EnvLike | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    verbose: bool = False,
) -> Result:
    """Train an agent.

    A signal to end the job saves a checkpoint, and then raises KeyboardInterrupt or SystemExit. Those, and any error
    once training has begun, carry the `Result` so far as their `result`.

    Args:
        env: A gymnasium id, "module:Id-v0", "module:factory", "FILE.py:factory" or a factory. A list of them trains on
            several tasks with the same spaces. A resumed run remembers the envs that have names.
        algo: A built-in algorithm's name ("ppo" by default), "FILE.py:Class", or a subclass of `Algorithm`.
        steps: Env steps in all, counting those before a resume.
        workers: Processes that step the envs. With 0, everything runs in this process, and a seed repeats it.
        device: The trainer's device: "auto", "cpu", "cuda" or "cuda:N".
        seed: Seed of the network, the actions and the envs. It is random by default.
        target_return: The mean return of the last 100 episodes, or with a pool the rating, at which the run stops.
            With no `steps` and no `time_limit`, it is the `reward_threshold` of an id with no arguments or wrappers.
        time_limit: Seconds from this call's first env step after which the run stops.
        env_kwargs: Arguments of `gymnasium.make` or of the factory.
        settings: Any keys of docs/settings.md, or of the algorithm's `Config`.
        model: A factory of your own encoder, or "FILE.py:factory". `model(observation_space)` returns a module from a
            batch of observations to [batch, features]. It may keep a state, as docs/networks.md describes.
        out: Folder for the settings, metrics and checkpoints, which must not hold another run. By default nothing is
            written.
        resume: A run folder or a checkpoint file to carry on from. A folder carries on in place, unless `out` is
            another. With True, the run in `out` carries on if there is one.
        init: A run folder, checkpoint or `Policy` whose weights a new run starts from.
        callback: A function of each row of metrics, and of a `Run` too if it needs two arguments. It stops the run by
            returning True, and any other value is ignored.
        players: The player of each team or agent that does not learn: "random", a run folder, a checkpoint, a
            `Policy`, or a function from an observation to an action, which may be "FILE.py:function".
        curriculum: Whether a resume repeats what the run's callback did to its envs. It does by default, but this must
            be given if the envs differ, a value could not be stored, or another user's run would call a method.
        eval_env: An env with the same spaces, which is played in the background, and by which `best.pt` goes.
        eval_env_kwargs: Arguments of that env, or without one, of a copy of the run's env, on top of its own.
        verbose: Whether to print the preset and the layout with their reasons. Otherwise only warnings are printed.
    """
    named: Settings = {"algo": algo, "steps": steps, "workers": workers, "device": device, "seed": seed}
    named |= {"target_return": target_return, "time_limit": time_limit, "env_kwargs": env_kwargs, "players": players}
    named |= {"eval_env": eval_env, "eval_env_kwargs": eval_env_kwargs}
    sources = settings.maps if isinstance(settings, ChainMap) else [dict(settings or {})]
    given = ChainMap({name: value for name, value in named.items() if value is not None}, *sources)
    tasks = as_tasks(env)
    peers = peers_from_environment()
    launch = _launch_mark(tasks, given, model, init)
    with ExitStack() as last, Signals() as signals, host_state_restored(), _memory_errors(), ExitStack() as cleanup:
        last.enter_context(hidden_in_errors(given))
        last.enter_context(shown(logging.DEBUG) if verbose else nullcontext())
        path, folder, resumed = open_run(out, resume, launch, cleanup, writes=peers.rank == 0)
        edits = toml.edits(path / SETTINGS, resumed["settings"], announce=bool(folder)) if path and resumed else {}
        initial = checkpoint_in(init, "latest") if init and not resumed else None
        setup = resolve_setup(
            tasks, dict(given), model, resumed, edits, initial, peers, curriculum, _takes_run(callback)
        )
        record = wandb_record(setup.settings, path)
        if folder and record:
            folder.record = cleanup.enter_context(closing(record))

        bounds = tuple(rank * setup.run.num_envs for rank in range(peers.size + 1))
        place = Place(peers, peers.rank, bounds, setup.steps, setup.env_seed(bounds[peers.rank], setup.steps))
        league = League(setup, place)
        layout = _layout_for(league)
        if peers.rank == 0:
            notes = announce(league, layout, [*given.maps, edits], path)
            if folder:
                folder.notes = notes

        restarts = Restarts(setup.run.max_restarts, setup.probe.restarts.earlier, setup.probe.restarts.count)
        keeps_replay = league.replays and setup.settings["save_replay"]
        replays = replay_files(path if keeps_replay else None, setup.resumed, setup.settings, setup.envs.frame_stack)
        training = (Supervisor if layout.processes else Trainer)(league, layout, restarts, replays)
        agents = setup.probe.agents
        games = Games(agents, sum(map(len, setup.lineup.learning.values())) if setup.lineup else agents)
        recorder = Recorder(league.header(layout, launch), training.state, setup.resumed, restarts, folder, games)
        handle = Run(training, recorder)
        last.push(lambda kind, error, _: _attach_result(error, handle, recorder))
        reason = "target_return" if recorder.metrics.reached_target else "steps"
        if not recorder.metrics.reached_target and setup.steps < setup.run.steps:
            first_state = training.state()
            reason = _train(training, recorder, handle, _with_run(callback, handle), signals, cleanup)
            if peers.rank == 0:
                replay_start = setup.settings["replay_start"] if league.replays else None
                warn_if_fruitless(first_state, training.state(), recorder.metrics, replay_start)

        advice = recorder.advisor.advice(recorder.row(), league.first.advise)
        return result_of(handle, recorder, reason, advice)


def settings_for(env: EnvLike | None, given: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """Return the value and the help of each setting that would bear on a run. It builds one env, and trains nothing."""
    with hidden_in_errors(given), host_state_restored():
        setup = resolve_setup(as_tasks(env), dict(given), None, None, {}, None, Peers(), None)
        league = League(setup, Place(Peers(), 0, (0, setup.run.num_envs), 0, 0))
        layout = _layout_for(league)
    values, unused = redacted(league.header(layout, "").settings), unused_in(league, layout)
    values |= scheduled(values)
    fields = fields_for(setup.algorithm).items()
    return {key: (values[key], field.help) for key, field in fields if not (field.constant or key in unused)}


def _attach_result(error: Any, handle: Run, recorder: Recorder) -> None:
    if error is not None and recorder.metrics.began < math.inf:
        with suppress(Exception):  # What has gone wrong may have spoilt the policy too, and the first error says more.
            error.result = result_of(handle, recorder, "error" if isinstance(error, Exception) else "signal")
            if not recorder.folder:
                error.add_note("Nothing was saved, but this exception's `result` has the policy as it was.")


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
    failed, can_save = True, True
    reason = "steps"
    evaluator = None
    if setup.run.eval_episodes and peers.rank == 0:
        policies = handle.policies or {"": handle.policy}
        evaluator = cleanup.enter_context(closing(BackgroundEvaluator(setup, recorder, policies)))
    try:
        with ExitStack() as processes:
            processes.push(lambda kind, *_: training.stop(graceful=kind is None))
            processes.callback(signals.hold)
            training.start(cleanup)
            for report in training.train():
                row = recorder.record(report)
                if row and evaluator:
                    evaluator.exchange()
                stop = "callback" if row and _is_true(callback(row)) else recorder.limit_reached()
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
    except PolicyChanged:
        can_save = False
        raise
    finally:
        last_row = recorder.finish(failed) if can_save else None
    if evaluator and recorder.metrics.steps > setup.steps:
        evaluator.score_last(lambda: signals.received is None)
    if last_row:
        callback(last_row)
    return reason


def _is_true(answer: object) -> bool:
    """A comparison of numpy's or torch's numbers gives their own True."""
    return (
        answer.item()
        if isinstance(answer, np.bool_ | np.ndarray | torch.Tensor) and np.prod(answer.shape) == 1
        else answer
    ) is True


def _takes_run(callback: Callable[..., object] | None) -> bool:
    """Tell whether a callback cannot do without a second argument."""
    try:
        if callback:
            inspect.signature(callback).bind(None)
    except TypeError:
        return True
    except ValueError:  # A built-in function may have no signature to read.
        pass
    return False


def _with_run(callback: Callable[..., object] | None, handle: Run) -> Callable[[Row], object]:
    if callback is None:
        return lambda row: None
    return (lambda row: callback(row, handle)) if _takes_run(callback) else callback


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
    """Mark a folder as one torchrun job's own, which that job's restarts may resume unasked."""
    if not (job := launch_id()):
        return ""
    code = [name_of(each) for each in (*tasks, given.get("algo"), model)]
    settings = sorted((key, repr(encode(value))) for key, value in given.items() if key != "steps")
    return hashlib.sha256(repr((job, code, settings, str(init))).encode()).hexdigest()
