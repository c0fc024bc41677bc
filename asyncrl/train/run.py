"""`asyncrl.run`: what the command line does."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asyncrl.algos.policy import Policy
from asyncrl.sampler.factories import EnvLike
from asyncrl.train import checkpoint
from asyncrl.train.agent import Model
from asyncrl.train.checkpoint import Checkpoint
from asyncrl.train.evaluator import Evaluator
from asyncrl.train.folder import LATEST, PathLike, RunFolder, checkpoint_path, holds_run
from asyncrl.train.guest import Signals, borrowed
from asyncrl.train.hogwild import hogwild
from asyncrl.train.job import Job, Report, Restarts
from asyncrl.train.plan import plan, stored_settings
from asyncrl.train.recorder import Recorder
from asyncrl.train.settings import HOGWILD, checked
from asyncrl.train.team import Team
from asyncrl.train.trainer import Trainer

Callback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Result:
    steps: int
    seconds: float  # from the first env step to the last
    steps_per_second: float
    episodes: int
    mean_return: float | None  # of the last 100 whole episodes, unclipped
    reached_target: bool
    metrics: dict[str, Any] = field(repr=False)  # the last row, with the above and more
    time_shares: dict[str, float] = field(repr=False)  # of "env", "inference", "learning" and "waiting"
    settings: Mapping[str, Any] = field(repr=False)
    policy: Policy = field(repr=False)


def run(
    env: EnvLike | None = None,
    *,
    algo: str | None = None,
    steps: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    seed: int | None = None,
    target_return: float | None = None,
    time_limit: float | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    model: Model | None = None,
    out: PathLike | None = None,
    resume: PathLike | bool = False,
    init: PathLike | None = None,
    callback: Callback | None = None,
) -> Result:
    """Trains an agent. SIGINT and SIGTERM save a checkpoint, then raise KeyboardInterrupt and SystemExit.

    Args:
        env: a gymnasium id, "module:Id-v0", "file.py:factory" or a factory. A resumed run remembers a named one.
        algo: "ppo" (the default), "impala" or "dqn"; or, in Hogwild mode, "a3c", "nstep-q", "one-step-q" or "sarsa".
        steps: the run's total, earlier attempts included.
        workers: processes; 0 runs everything in this one, repeatably.
        device: "auto", "cpu", "cuda" or "cuda:N", for the trainer.
        seed: random by default.
        target_return: stops once the last 100 episodes' mean reaches it.
        time_limit: stops this many seconds after this call's first env step.
        env_kwargs: passed to `gymnasium.make` or to the factory.
        settings: any key of docs/settings.md.
        model: `model(observation_space)` gives a module from a batch of observations to [batch, features].
        out: a folder for the settings, metrics and checkpoints. It must not hold another run.
        resume: a run folder to carry on in; or True, to carry on in `out` if it holds a run.
        init: a run folder or checkpoint whose weights a new run starts from.
        callback: gets each row of metrics, and stops the run by returning True.
    """
    named: dict[str, Any] = {"algo": algo, "steps": steps, "workers": workers, "device": device, "seed": seed}
    named |= {"target_return": target_return, "time_limit": time_limit, "env_kwargs": env_kwargs}
    given = checked({**(settings or {}), **{name: value for name, value in named.items() if value is not None}})
    team = Team()
    with Signals() as signals, borrowed(), ExitStack() as cleanup:
        folder, resumed = _open_folder(out, resume, team, cleanup)
        initial = checkpoint.read(checkpoint_path(init, "best")) if init and not resumed else None
        restarts = Restarts(0, resumed["restarts"] if resumed else 0)
        job, spaces = plan(env, given, model, resumed, initial, team, restarts)
        cleanup.callback(job.agent.close)
        header: Checkpoint = {
            "settings": stored_settings(job.settings),
            "spaces": spaces,
            "own_model": model is not None,
        }
        recorder = Recorder(job, header, resumed, folder, restarts)
        try:
            with ExitStack() as processes:
                try:
                    _train(job, recorder, team, restarts, callback, processes)
                finally:
                    signals.hold()
        finally:
            recorder.write_back = lambda: None  # the learner did so as it closed
            try:
                last = recorder.log(final=True)
            finally:
                recorder.save()
        if last and callback:
            callback(last)
        row = recorder.row()
        return Result(
            **{each.name: row[each.name] for each in fields(Result) if each.name in row},
            metrics=row,
            time_shares=recorder.monitor.time_shares(),
            settings=header["settings"],
            policy=job.agent.current_policy(),
        )


def _open_folder(
    out: PathLike | None, resume: PathLike | bool | None, team: Team, cleanup: ExitStack
) -> tuple[RunFolder | None, Checkpoint | None]:
    """Rank 0 alone writes the folder; every rank reads the checkpoint."""
    required = resume is not None and not isinstance(resume, bool)
    if required and out and Path(out).resolve() != Path(resume).resolve():  # type: ignore[arg-type]
        raise ValueError("a resumed run carries on in its own folder; to start a new one from its weights, use init")
    where: Any = resume if required else out
    if not where:
        if resume:
            raise ValueError("resuming needs the run's folder")
        return None, None
    path = Path(where)
    if required and not holds_run(path):
        raise FileNotFoundError(f"{path} holds no run to resume")
    folder = cleanup.enter_context(closing(RunFolder(path))) if team.rank == 0 else None
    if holds_run(path) and not (resume or team.restarts):
        raise FileExistsError(f"{path} holds another run: resume it, or choose another folder")
    return folder, checkpoint.read(path / LATEST) if holds_run(path) else None


def _train(
    job: Job, recorder: Recorder, team: Team, restarts: Restarts, callback: Callback | None, processes: ExitStack
) -> None:
    s, monitor = job.settings, recorder.monitor
    if monitor.reached_target or job.agent.steps >= s.steps:
        return
    evaluator = processes.enter_context(closing(Evaluator(job))) if s.eval_episodes and team.rank == 0 else None
    reports: Iterable[Report]
    if s.algo in HOGWILD:
        reports = hogwild(job, restarts, processes)
    else:
        reports = trainer = Trainer(job, team, restarts, processes)
        recorder.write_back = trainer.learner.write_back
        torch.set_num_threads(s.threads)
    for report in reports:
        monitor.add(report)
        stop = monitor.reached_target or time.monotonic() - monitor.began >= (s.time_limit or np.inf)
        if row := recorder.log():
            stop |= bool(callback and callback(row))
            if evaluator:
                recorder.write_back()
                monitor.gauges |= evaluator.exchange()
        if team.total(np.array(int(stop))):
            break
