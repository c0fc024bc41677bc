"""Launching runs: a folder for them, and on this machine the ranks of one agent or independent seeds."""

import hashlib
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import asyncrl.train.run  # noqa: F401 (imported once here, and not again in every child)
from asyncrl.core.checks import WorkerError
from asyncrl.core.processes.child import Worker
from asyncrl.core.processes.group import Group
from asyncrl.core.processes.signals import Signals
from asyncrl.devices.distributed import LostRank, launch_id, local_share
from asyncrl.settings.fields import checked
from asyncrl.settings.schema import SHARED

Train = Callable[[dict[str, Any], bool], Any]  # (the options of `run`, whether to show progress) -> a result
EXPECTED = (ValueError, OSError, FloatingPointError, MemoryError, WorkerError)
RUNS = Path("runs")


@contextmanager
def new_folder(env: str, command: str) -> Iterator[Path]:
    """Name a folder under `runs/` that no other run has. The restarts of a torchrun job get the same one."""
    if job := launch_id():
        is_spread = int(os.environ["WORLD_SIZE"]) > local_share().size
        if is_spread and os.environ["TORCHELASTIC_RUN_ID"] == "none" and os.environ["TORCHELASTIC_MAX_RESTARTS"] != "0":
            raise ValueError("after a restart, ranks on several machines could not find their folder: give --out")
        mark = hashlib.sha256(f"{job} {command}".encode()).hexdigest()[:8]
    else:
        mark = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    name = re.sub(r"\W+", "-", env.rpartition("/")[2].replace(".py:", ":")).strip("-")
    path = RUNS / f"{name:.60}-{mark}"
    if not os.access(RUNS if RUNS.exists() else ".", os.W_OK):
        raise ValueError(f"{RUNS.absolute()} cannot be written to: give --out a folder for the run")
    made = [each for each in (path, RUNS) if not each.exists()]
    try:
        yield path
    finally:
        for each in made:
            with suppress(OSError):  # Only a run that could not start leaves them empty.
                each.rmdir()


def _child(train: Train, options: list[dict[str, Any]], variables: dict[str, str], worker: Worker) -> None:
    rank, count = worker.rank, len(options)
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(count))
    try:
        worker.send(train(options[rank], rank == 0))
    except EXPECTED as error:
        vars(error).pop("result", None)  # The run folder has it.
        worker.send(error)  # as it is, so that it gets the message and exit status of a lone run


def _run_all(train: Train, options: list[dict[str, Any]], variables: dict[str, str]) -> list[Any]:
    with Signals() as signals:
        group = Group(partial(_child, train, options, variables), len(options), seed=None, start="auto")
        try:
            while group.channels:
                group.poll(0.1)
                errors = [inbox[0] for inbox in group.inbox if inbox and isinstance(inbox[0], EXPECTED)]
                for error in sorted(errors, key=lambda error: isinstance(error, LostRank)):
                    if not (isinstance(error, LostRank) and group.channels):
                        raise error
            return [inbox[0] for inbox in group.inbox]
        finally:
            signals.hold()
            group.close(graceful=True, more_seconds=60)  # On SIGTERM each child saves its checkpoint and its replay.


def as_ranks(train: Train, options: dict[str, Any], count: int) -> Any:
    """Do what torchrun would, on a free port. Return rank 0's result."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    return _run_all(train, [options] * count, {"GLOO_SOCKET_IFNAME": "lo", **variables})[0]


def side_by_side(train: Train, options: dict[str, Any], seeds: Any) -> list[Any]:
    """Make one run for each seed, in the folder seed-N, each with its share of the cores and a GPU in turn."""
    field = SHARED["seed"]
    seeds = [checked("seed", seed, field) for seed in (seeds if isinstance(seeds, list | tuple) else [seeds])]
    if len(set(seeds)) < len(seeds):
        raise ValueError(f"the seeds must differ, got {seeds}")

    def own(seed: int) -> dict[str, Any]:
        folders = {name: path / f"seed-{seed}" for name in ("out", "resume") if isinstance(path := options[name], Path)}
        return {**options, **folders, "seed": seed}

    return _run_all(train, [own(seed) for seed in seeds], {"WORLD_SIZE": "1"})
