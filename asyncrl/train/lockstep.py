"""Several learners: each process steps its share of the envs, acts and learns, and all make every update together."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.checks import ceil_div
from asyncrl.core.processes.child import Worker, seed_globals
from asyncrl.core.processes.group import Group
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.devices import cuda
from asyncrl.devices.distributed import own_cores
from asyncrl.devices.peers import Peers
from asyncrl.devices.shared_peers import SharedPeers, meeting_place
from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import NO_NEWS, Episode, Report, Restarts, numbered_from
from asyncrl.train.learner import Learner
from asyncrl.train.setup import Setup
from asyncrl.train.state import restore, snapshot
from asyncrl.train.supervisor import CARRY_ON, Supervisor, open_own_envs, serve_request

LEAST_STEPS = 512  # A shorter rollout of a network without convolutions is learnt from no faster in parts.
SPIN_SECONDS = 2e-3  # Waking a core that has gone to sleep would cost a good part of a small update.
REPORT_SHARE = 0.02  # Reports are spaced to take this share of the time,
REPORT_SECONDS = (0.05, 1.0)  # within these limits.

# Pickling a tensor takes ten times as long as pickling its bytes.
StateBytes: TypeAlias = dict[str, dict[str, tuple[np.ndarray, torch.dtype, torch.Size]]]


def _to_bytes(state: AgentState) -> StateBytes:
    return {
        key: {name: (x.contiguous().view(-1).view(torch.uint8).numpy(), x.dtype, x.shape) for name, x in part.items()}
        for key, part in state.items()
    }


def _from_bytes(state: StateBytes) -> AgentState:
    return {
        key: {name: torch.from_numpy(data).view(dtype).view(shape) for name, (data, dtype, shape) in part.items()}
        for key, part in state.items()
    }


def with_faster_layout(setup: Setup, agent: Algorithm) -> tuple[Setup, str]:
    """Returns the setup with the number of learners that should be the fastest, and the reason for that number.

    Learners divide the envs and the arithmetic, but each of them pays in full for every call of torch. The choice
    goes by sizes and not by a timing, so that a seed gives the same run again on the same machine.
    """
    run, cores = setup.run, own_cores()
    if not setup.may_choose_learners:
        return setup, "as the settings say"
    weights = sum(param.numel() for param in agent.parameters())
    network = agent.context.networks.config
    is_mostly_calls = run.rollout * run.num_envs * setup.probe.agents < LEAST_STEPS or network.lstm
    reasons_for_one = {
        "there is only one core or one env": min(cores, run.num_envs) == 1,
        "code of your own gets several learners only with --set learners=N": setup.own_code,
        "a replay memory's batches are too small to divide": agent.context.replays,
        "this network's updates are too small to divide": is_mostly_calls and not agent.policy.encoder.cnns,
    }
    if reason := next((reason for reason, holds in reasons_for_one.items() if holds), ""):
        return setup, reason
    if setup.settings["device"] == "auto" and weights >= cuda.LEAST_GPU_WEIGHTS and cuda.gpu_in_sight():
        return setup, "there is a GPU"
    learners = ceil_div(run.num_envs, ceil_div(run.num_envs, cores))  # More would not shrink the largest share.
    return replace(setup, settings=setup.settings | {"learners": learners}), "which should be faster than one trainer"


def _share_of(setup: Setup, agent: Algorithm, learners: int, num_envs: int) -> Setup:
    """Divides the envs, the replay memory and its batches, so that the learners together learn as one would."""
    settings = setup.settings | {"num_envs": num_envs}
    if agent.context.replays:
        settings |= {key: ceil_div(settings[key], learners) for key in ("batch_size", "replay_size", "replay_start")}
        # All must start to learn at the same rollout, however uneven their shares are.
        most_slots = ceil_div(setup.run.num_envs, learners) * setup.probe.agents
        settings["replay_start"] = max(settings["replay_start"], (settings["n_step"] + 1) * most_slots)
    return replace(setup, settings=settings, resumed=None, initial=None)


def _check_same_weights(agent: Algorithm, peers: Peers) -> None:
    totals = peers.gather_tensor(torch.tensor([each.weights.sum() for each in agent.context.optimizers] or [0.0]))
    if not all(torch.equal(total, totals[0]) for total in totals):
        raise ValueError(
            "the learners' weights have come to differ. Whatever an algorithm writes into them must be the same in "
            "every learner, so pass random values through context.average, or set learners=1."
        )


def _work(
    shares: list[Setup], state: AgentState, steps: int, place: SharedArrays, spin: float, attempt: int, worker: Worker
) -> None:
    setup = shares[worker.rank]
    run = setup.run
    first = sum(share.run.num_envs for share in shares[: worker.rank])
    pool = open_own_envs(setup, worker, first, run.num_envs)
    peers = SharedPeers(place, worker.rank, spin)
    # The seeds also move with each restart, so that a replacement does not repeat its forerunner's fate.
    seed_slot = (first + attempt * sum(share.run.num_envs for share in shares)) * setup.probe.agents
    agent = setup.build_agent(peers, first_slot=seed_slot, steps=steps, again=True)
    restore(agent, state)
    seed_globals(run.seed, steps, attempt, worker.rank)
    counters = worker.cleanup.enter_context(SharedArrays({"steps": steps, "updates": 0}))
    learner = Learner(setup, agent, pool, counters, has_lag=False)
    actor, context = learner.actor, agent.context
    peers.meet()
    learner.start_clock()

    episodes: list[Episode] = []
    report_at = 0.0
    try:
        while True:  # The supervisor ends this process after its last report.
            for t in range(run.rollout):
                actor.step(t)
            rollout = actor.finish()
            learner.start(rollout)
            learner.update()
            episodes += numbered_from(first * setup.probe.agents, rollout.episodes)
            row_due = run.log_steps and context.every(run.log_steps)
            if peers.total(time.monotonic() >= report_at) or row_due or context.steps >= run.steps:
                paused_at = time.monotonic()
                if setup.own_code:
                    _check_same_weights(agent, peers)
                for optimizer in context.optimizers:
                    optimizer.gather_state()
                report = learner.report(episodes)
                worker.send((report, None if worker.rank else _to_bytes(snapshot(agent))))
                while serve_request(pool, worker):
                    pass
                episodes = []
                pause = np.clip((time.monotonic() - paused_at) / REPORT_SHARE, *REPORT_SECONDS)
                report_at = report.ended + min(pause, math.inf if run.log_steps else run.log_seconds)
    except FloatingPointError as error:  # All of them meet the same gradient, and a restart would not mend it.
        worker.send((error, None))
        serve_request(pool, worker)


class Lockstep:
    """This process only supervises. The learners wait while it takes each report, which comes with all that they have
    learnt, so a row, its checkpoint and a callback's changes all belong to the same step.

    `processes` ends the learners.
    """

    def __init__(
        self, setup: Setup, agent: Algorithm, restarts: Restarts, processes: ExitStack, cleanup: ExitStack
    ) -> None:
        self.run = setup.run
        self.restarts = restarts
        self._state = snapshot(agent)
        self._steps = setup.steps
        count = setup.learners
        bounds = [ceil_div(self.run.num_envs * rank, count) for rank in range(count + 1)]
        self._shares = [_share_of(setup, agent, count, int(size)) for size in np.diff(bounds)]
        self.envs = Supervisor(self._start, bounds, restarts, setup.attributes, together=True)
        processes.push(lambda kind, *_: self.envs.close(graceful=kind is None))

    def _start(self) -> Group:
        """Starts the learners from the last report."""
        count = len(self._shares)
        spin = SPIN_SECONDS if count <= own_cores() else 0.0
        with meeting_place(count) as place:
            task = partial(_work, self._shares, self._state, self._steps, place, spin, self.restarts.count)
            return Group(task, count, seed=self.run.seed, start="auto", stall=self.run.stall_limit)

    def train(self) -> Iterator[Report]:
        supervisor = self.envs
        while self._steps < self.run.steps:
            supervisor.poll()
            if not all(supervisor.messages):
                yield NO_NEWS
                continue
            reports, states = zip(*(each.popleft() for each in supervisor.messages), strict=True)
            if isinstance(reports[0], FloatingPointError):
                raise reports[0]
            self._state = _from_bytes(states[0])
            self._steps = reports[0].steps
            group = supervisor.group
            yield _merged(reports)
            if supervisor.group is group and self._steps < self.run.steps:
                for rank in group.channels:
                    group.send(rank, CARRY_ON)

    def state(self) -> AgentState:
        return self._state


def _merged(reports: tuple[Report, ...]) -> Report:
    """The learners' episodes are interleaved, so that the last 100 are not all from one of them."""
    first = reports[0]
    ordered = sorted(
        ((index + 1) / len(report.episodes), report.learner, index)
        for report in reports
        for index in range(len(report.episodes))
    )
    episodes = [reports[learner].episodes[index] for _, learner, index in ordered]
    seconds = {phase: sum(report.seconds[phase] for report in reports) for phase in first.seconds}
    sums = {}
    for name in first.sums:
        totals, counts = zip(*(report.sums[name] for report in reports if name in report.sums), strict=True)
        sums[name] = sum(totals), sum(counts)
    return first._replace(episodes=episodes, seconds=seconds, sums=sums, rewarded=any(x.rewarded for x in reports))
