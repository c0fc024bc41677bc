"""`asyncrl.run`: what the command line does."""

import hashlib
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from asyncrl.algos.algorithm import Algorithm
from asyncrl.runs import checkpoint, toml
from asyncrl.runs.checkpoint import Checkpoint
from asyncrl.runs.folder import LATEST, SETTINGS, PathLike, RunFolder, checkpoint_path, holds_run
from asyncrl.sampler.factories import EnvLike
from asyncrl.train.attempt import Attempt, Result
from asyncrl.train.distributed import Distributed, launch_id
from asyncrl.train.envs import as_tasks
from asyncrl.train.guest import Signals, borrowed
from asyncrl.train.job import Restarts
from asyncrl.train.plan import Request, plan
from asyncrl.train.saver import Saver
from asyncrl.train.user_code import Model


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
    init: PathLike | None = None,
    callback: Callable[..., object] | None = None,
) -> Result:
    """Trains an agent. A signal to end the job saves a checkpoint, and then raises KeyboardInterrupt or SystemExit.

    Args:
        env: a gymnasium id, "module:Id-v0", "module:factory", "FILE.py:factory" or a factory; or a list of them, for
            several tasks with the same spaces. A resumed run remembers named ones.
        algo: a built-in algorithm's name ("ppo" by default), "FILE.py:Class", or a subclass of `Algorithm`.
        steps: the run's total, earlier attempts included.
        workers: processes; 0 runs everything in this one, repeatably.
        device: "auto", "cpu", "cuda" or "cuda:N", for the trainer.
        seed: random by default.
        target_return: stops once the last 100 episodes' mean reaches it.
        time_limit: stops this many seconds after this call's first env step.
        env_kwargs: passed to `gymnasium.make` or to the factory.
        settings: any key of docs/settings.md, or of the algorithm's `Config`.
        model: `model(observation_space)` gives a module from a batch of observations to [batch, features]. It may be
            named as "FILE.py:factory".
        out: a folder for the settings, metrics and checkpoints. It must not hold another run.
        resume: a run folder to carry on in; or True, to carry on in `out` if it holds a run.
        init: a run folder or checkpoint whose weights a new run starts from.
        callback: gets each row of metrics, and a `Run` too if it needs two arguments. True from it stops the run.
    """
    named: dict[str, Any] = {"algo": algo, "steps": steps, "workers": workers, "device": device, "seed": seed}
    named |= {"target_return": target_return, "time_limit": time_limit, "env_kwargs": env_kwargs}
    layers = settings.maps if isinstance(settings, ChainMap) else [dict(settings or {})]
    given = ChainMap({name: value for name, value in named.items() if value is not None}, *layers)
    request = Request(as_tasks(env), given, model)
    distributed, launch = Distributed(), _launch(request)
    with Signals() as signals, borrowed(), _memory_errors(), ExitStack() as cleanup:
        path, folder, resumed = _open_folder(out, resume, launch, distributed, cleanup)
        edits = toml.edits(path / SETTINGS, resumed["settings"]) if path and resumed else {}
        if edits and folder:
            print(f"asyncrl: {SETTINGS} has been edited; taking its {', '.join(edits)}", file=sys.stderr)
        initial = checkpoint.read(checkpoint_path(init, "best")) if init and not resumed else None
        restarts = Restarts(0, resumed["restarts"] if resumed else 0)
        planned = plan(request, resumed, edits, initial, distributed, restarts)
        saver = Saver(planned, resumed, folder, restarts, launch)
        return Attempt(planned, saver, path, distributed, callback).train(signals, cleanup)


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error).partition("\n")[0] for words in ("can't allocate memory", "out of memory.")):
            raise
        remedy = "Lower hidden, convs, image_features, num_envs, rollout or batch_size, or raise minibatches"
        raise MemoryError(f"the network or its batch is too large. {remedy}. {str(error).splitlines()[0]}") from None


def _launch(request: Request) -> str:
    """Marks a folder as one torchrun job's own, which its restarts may resume unasked."""
    plain = {key: value for key, value in request.settings.items() if isinstance(value, str | float | int)}
    command = [task for task in request.tasks if isinstance(task, str)], sorted({**plain, "steps": 0}.items())
    return (job := launch_id()) and hashlib.sha256(repr((job, command)).encode()).hexdigest()


def _open_folder(
    out: PathLike | None, resume: PathLike | bool | None, launch: str, distributed: Distributed, cleanup: ExitStack
) -> tuple[Path | None, RunFolder | None, Checkpoint | None]:
    """Rank 0 alone writes the folder, and decides whether it may; every rank reads the checkpoint."""
    required = resume is not None and not isinstance(resume, bool)
    if required and out and Path(out).resolve() != Path(resume).resolve():  # type: ignore[arg-type]
        raise ValueError("a resumed run carries on in its own folder; to start a new one from its weights, use init")
    where: Any = resume if required else out
    if not where:
        if resume:
            raise ValueError("resuming needs the run's folder")
        return None, None, None
    path = Path(where)
    if required and not holds_run(path):
        raise FileNotFoundError(f"{path} holds no run to resume")
    folder = cleanup.enter_context(closing(RunFolder(path))) if distributed.rank == 0 else None
    if not holds_run(path):
        return path, folder, None
    saved = checkpoint.read(path / LATEST) if resume or launch else None
    if not resume and (not saved or (folder and saved["launch"] != launch)):
        raise FileExistsError(f"{path} holds another run: resume it, or choose another folder")
    return path, folder, saved
