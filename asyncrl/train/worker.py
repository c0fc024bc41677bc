"""Inside a process that steps its own envs, acts and learns: one of several learners, or a Hogwild worker."""

import math
import pickle
import time
import zlib
from typing import Any, NamedTuple

import numpy as np

from asyncrl.core.host import bind
from asyncrl.core.processes.child import Worker, describe
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.devices.peers import Peers
from asyncrl.devices.shared_peers import Diverged, SharedPeers
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import Report
from asyncrl.runs.replay_files import ReplayFiles
from asyncrl.sampler.pool import Pool
from asyncrl.train.agent import host_state_restored
from asyncrl.train.layout import Layout
from asyncrl.train.league import League, Place
from asyncrl.train.loop import Loop
from asyncrl.train.setup import Setup
from asyncrl.train.shared_weights import SharedWeights
from asyncrl.train.state import PACKED, StateBytes, packed_objects, to_bytes

STARTED = "started"
CARRY_ON = b""
REPORT_SHARE = 0.02  # Reports are spaced to take this share of the time,
REPORT_SECONDS = (0.05, 1.0)  # within these limits.
# A trainer would raise these too, and a restart would not mend them. So they reach the user as they are.
FINAL_ERRORS = (ValueError, FloatingPointError, MemoryError)


class News(NamedTuple):
    report: Report
    state: StateBytes  # All that the learners have learnt, or what Hogwild's shared memory cannot hold.


class Answer(NamedTuple):
    result: Any = ()
    error: str = ""


class Job(NamedTuple):
    """What every process of a group starts from."""

    setup: Setup
    layout: Layout
    replays: ReplayFiles
    bounds: tuple[int, ...]
    shared: SharedWeights | SharedArrays  # Hogwild's weights, or the place where learners meet.
    state: AgentState
    steps: int
    attempt: int  # The seeds move with each restart, so that a replacement does not repeat its forerunner's fate.
    spin: float


def work(job: Job, worker: Worker) -> None:
    setup, envs = job.setup, range(*job.bounds[worker.rank : worker.rank + 2])
    if setup.run.pin:
        bind(worker.rank)
    pool = setup.envs.open(len(envs), 0, first=envs.start, inside=worker, first_number=envs.start)
    worker.cleanup.callback(pool.close)
    pool.redo(pickle.loads(worker.channel.recv_bytes()))
    try:
        _learn(job, worker, pool)
    except (*FINAL_ERRORS, Diverged) as error:
        kind = next(kind for kind in (*FINAL_ERRORS, Diverged) if isinstance(error, kind))
        plain = kind(str(error))
        plain.add_note(describe(f"worker {worker.rank}", error))
        worker.send(plain)


def _learn(job: Job, worker: Worker, pool: Pool) -> None:
    setup, run = job.setup, job.setup.run
    weights = job.shared if isinstance(job.shared, SharedWeights) else None
    peers = Peers() if isinstance(job.shared, SharedWeights) else SharedPeers(job.shared, worker.rank, job.spin)
    steps = int(weights.counters["steps"]) if weights else job.steps
    seed = setup.env_seed(job.bounds[worker.rank] + job.attempt * job.bounds[-1], steps)
    with host_state_restored():  # Every process builds the same agents, and then explores with a seed of its own.
        league = League(setup, Place(peers, worker.rank, job.bounds, steps, seed), again=True)
    if weights:
        weights.attach(league.first, setup.own_code)
    else:
        league.restore(job.state)
    league.restore_replays(job.replays)
    loop = Loop(league, job.layout, pool, weights.counters if weights else None)
    worker.cleanup.callback(league.save_replays, job.replays)
    peers.meet()
    worker.send(STARTED)

    for report in loop.train():
        if weights:
            worker.send(News(report, _unshared_state(league, weights)))
            while worker.channel.poll():
                _serve_request(pool, worker)
        else:
            # Learners wait while their report is taken, so a row, its checkpoint and a callback's changes all belong
            # to the same step.
            state = _common_state(league)
            if worker.rank == 0:
                worker.send(News(report, state))
            while _serve_request(pool, worker):
                pass
        pause = np.clip((time.monotonic() - report.ended) / REPORT_SHARE, *REPORT_SECONDS)
        loop.report_at = report.ended + min(pause, math.inf if run.log_steps else run.log_seconds)


def _unshared_state(league: League, weights: SharedWeights) -> StateBytes:
    """Return the state of torch's optimizers and the like, which each Hogwild worker has for itself."""
    if not league.setup.own_code:
        return {}
    weights.push(league.first)
    return to_bytes({"tallies": packed_objects(league.first)})


def _common_state(league: League) -> StateBytes:
    """Return what the learners have learnt. Code of the user's may have made that differ from one to the next."""
    for agent in league.agents.values():
        for optimizer in agent.context.optimizers:
            optimizer.gather_state()
    if league.place.number and not league.setup.own_code:
        return {}
    state = to_bytes(league.state())
    if league.setup.own_code:
        sums = {name: zlib.crc32(x[0].data) for part in state.values() for name, x in part.items()}
        for others in league.place.peers.gather(sums):
            if strays := [name for name in sums if sums[name] != others.get(name)]:
                raise Diverged(f"{strays[0].removeprefix(PACKED)} has come to differ between the learners")
    return state


def _serve_request(pool: Pool, worker: Worker) -> bool:
    """Answer one request for the worker's envs. Return False instead if the message was to carry on."""
    if (request := worker.channel.recv_bytes()) == CARRY_ON:
        return False
    try:
        method, *args = pickle.loads(request)
        worker.send(Answer(getattr(pool, method)(*args)))
    except Exception as error:
        worker.send(Answer(error=describe(f"worker {worker.rank}", error)))
    return True
