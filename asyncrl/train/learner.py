"""Learning, the same in both modes: from a collected rollout to `Algorithm.learn`, and from its scalars to a report."""

import math
import time
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm, Stats
from asyncrl.algos.batch import Batch, Ends
from asyncrl.algos.returns import discounted_sums
from asyncrl.core._coptim import increment
from asyncrl.core.arrays import SharedArrays
from asyncrl.nets.encoders import Obs
from asyncrl.nets.normalizers import Normalizer, ObsNormalizer
from asyncrl.runs.metrics import Report
from asyncrl.sampler.collect import Rollout
from asyncrl.sampler.pool import Pool
from asyncrl.train.actor import ACTIONS, NEXT_STATE, STATE, Acted, Actor
from asyncrl.train.backends.cpu import Device
from asyncrl.train.distributed import Distributed
from asyncrl.train.job import Job
from asyncrl.train.stats import StatsBuffer

FAILURES = " failures"
LEAST_GAMMA = 0.9  # that `horizon` may lead to


def start(algorithm: Algorithm, device: Device, distributed: Distributed) -> None:
    """Moves an algorithm to where it will run."""
    context = algorithm.context
    algorithm.to(device.place)
    context.device = device
    context.average_in_place = distributed.average
    for optimizer in context.optimizers:
        optimizer.start(device, distributed.average)


class Learner:
    """Its algorithm has started. `counters` holds the run's "steps" and "updates", which Hogwild's learners share."""

    def __init__(
        self, job: Job, pool: Pool, device: Device, distributed: Distributed, counters: SharedArrays, seed: int
    ) -> None:
        self.algorithm = job.algorithm
        self.context = context = job.algorithm.context
        self.config = job.config
        self.pool = pool
        self.device = device
        self.distributed = distributed
        self.counters = counters
        self.actor = Actor(self.algorithm, device)
        self.actor.version = int(counters["updates"])
        self.stats = StatsBuffer(device)
        self.seconds = 0.0
        self._returns = torch.zeros(pool.size, dtype=torch.float64, device=device.place)  # discounted, so far
        self._updates: Iterator[Stats] = iter(())
        self._lately = np.zeros(2)  # endings and steps, the newest counting most
        self._rewarded = False
        self._made = 0  # updates, by this process
        self._done = 0  # of this rollout's updates
        self._expected = 0  # as many as the last rollout had
        for replay in context.replays:
            replay.start(device, pool.size, job.config.rollout, seed)
        device.speed_up(self.algorithm, pool.obs)
        # Having freed one block this large, glibc keeps a batch's memory instead of faulting it in at every update.
        np.empty(31 << 20, np.uint8)

    def take(self, rollout: Rollout) -> None:
        """Counts a finished rollout and makes it the one to learn from. The last one's updates must be over."""
        start, context = time.perf_counter(), self.context
        steps = self.distributed.total(int(np.count_nonzero(rollout.present)))
        self.counters.add("steps", steps)
        context.previous_steps, context.steps = context.steps, int(self.counters["steps"])
        self._rewarded = self._rewarded or bool(rollout.rewards.any())
        if context.rewards.clip_rewards:
            rollout.rewards = rollout.rewards.clip(-1, 1)
        if context.rewards.horizon:
            rollout.discounts = np.float32(self._discount(rollout)) * ~rollout.terminated
        with self.device.working(), torch.no_grad():
            acted = self.actor.finish(self.config.rollout)
            batch = self._batch(rollout, acted)
            for replay in context.replays:
                replay.add(batch, rollout, acted.follows)
                replay.count(steps / self.distributed.size, min(context.steps / context.total_steps, 1))
            for optimizer in context.optimizers:
                optimizer.refresh(self._made)
            rates = [optimizer.schedule(context.steps, context.total_steps) for optimizer in context.optimizers]
        if rates:
            self.stats.gauges["lr"] = rates[0]
        self._updates = self._learn(batch, acted)
        self._expected, self._done = self._done, 0
        self.seconds += time.perf_counter() - start

    def _discount(self, rollout: Rollout) -> float:
        """Far beyond an episode's length, a discount hides the gain of finishing sooner in the noise of the returns."""
        counts = np.count_nonzero(rollout.terminated | rollout.truncated), np.count_nonzero(rollout.present)
        self._lately = 0.9 * self._lately + counts
        ends, steps = self._lately
        rewards = self.context.rewards
        gamma = min(max(float(1 - ends / max(steps, 1) / rewards.horizon), LEAST_GAMMA), rewards.gamma)
        self.stats.gauges["gamma"] = gamma
        return gamma

    def _batch(self, rollout: Rollout, acted: Acted) -> Batch:
        ends = [np.concatenate(pair) for pair in zip(rollout.last_obs, rollout.final_obs, strict=True)]
        arrays = rollout.rewards, rollout.discounts, rollout.first, rollout.present, np.flatnonzero(rollout.truncated)
        rewards, discounts, first, flags, truncated, *end_obs = self.device.upload([*arrays, *ends])
        present = flags if self.pool.can_be_absent else None
        if self.context.network.normalize_obs or self.context.rewards.normalize_returns:
            rewards = self.device.call(self._normalize, acted.obs, rewards, first, present)
        extras = dict(acted.record)
        actions = extras.pop(ACTIONS)
        state = end_state = None
        if STATE in extras:
            before, after = extras.pop(STATE), extras.pop(NEXT_STATE)
            state = before[0]
            last = torch.where(flags[-1, :, None], after[-1], before[-1])
            end_state = torch.cat([last, after.flatten(0, 1)[truncated]])
        return Batch(
            acted.obs, actions, rewards, discounts, first, present, state, extras, Ends(end_obs, end_state, truncated)
        )

    def _normalize(self, obs: Obs, rewards: Tensor, first: Tensor, present: Tensor | None) -> Tensor:
        """Shows the normalisers every step of the rollout, and returns the normalised rewards."""
        for part, x in zip(self.context.inputs, obs, strict=False):
            if isinstance(part, ObsNormalizer) and part.adaptive:
                self._merge(part, x, present)
        normalizer = self.context.reward_normalizer
        if not normalizer.adaptive:
            return rewards
        keep = (~first).double().mul_(self.context.rewards.gamma)
        if present is not None:
            keep = torch.where(present, keep, 1)
        sums = rewards.double()
        sums[0].addcmul_(keep[0], self._returns)
        returns = discounted_sums(sums.flip(0), keep.flip(0))  # the newest first
        self._returns.copy_(returns[0])
        self._merge(normalizer, returns, None if present is None else present.flip(0))
        return normalizer(rewards)

    def _merge(self, normalizer: Normalizer, x: Tensor, present: Tensor | None) -> None:
        for moments in self.distributed.gather_tensor(normalizer.moments(x, present)):
            normalizer.merge(moments)

    def _learn(self, batch: Batch, acted: Acted) -> Iterator[Stats]:
        result = self.algorithm.learn(batch)
        yield from [result or {}] if result is None or isinstance(result, Mapping) else result
        gauges, last = self.stats.gauges, self.actor.version - 1
        if self.context.replays:
            gauges["replay_ratio"] = self.context.replays[0].ratio()
        else:  # the updates made between an action and the last update that learnt from it
            gauges["lag"] = last - acted.version
            gauges["max_lag"] = max(gauges.get("max_lag", 0), last - acted.oldest)

    def keep_pace(self, t: int) -> None:
        """Makes the share of the rollout's updates that is due while the envs take step t of the next."""
        length = self.config.rollout
        due = math.inf if t == length - 1 else max(self._expected, 1) * (t + 1) / length
        if self._done < due:
            self.learn(due)

    def learn(self, due: float = math.inf) -> None:
        start = time.perf_counter()
        try:
            with self.device.working(), torch.enable_grad():
                for stats in self._updates:
                    self.stats.add(stats or {})
                    self._made += 1
                    self._done += 1
                    self.actor.version = increment(self.counters["updates"])
                    if self._done >= due:
                        break
        except FloatingPointError:
            raise self._not_finite() from None
        self.seconds += time.perf_counter() - start

    def _not_finite(self) -> FloatingPointError:
        return FloatingPointError(
            f"the {self.config.algo} loss or its gradient is not finite at step {self.context.steps:,}, and was not "
            "applied. Lower lr, scale the rewards, or look for the cause in the model."
        )

    def fill(self, report: Report, *, wait: bool = False) -> Report:
        """Without `wait`, what a device has not sent back yet goes into the next report."""
        with self.device.working():
            if not self.device.is_host:
                self.stats.add({FAILURES: sum(optimizer.failures for optimizer in self.context.optimizers)})
            report.sums = self.stats.take(wait)
        if report.sums.pop(FAILURES, (0, 0))[0]:
            raise self._not_finite()
        report.steps = self.context.steps
        report.rewarded = self._rewarded
        report.ended = time.monotonic()
        report.gauges = dict(self.stats.gauges)
        report.seconds = {
            "env": self.pool.waited,
            "inference": self.actor.seconds,
            "learning": self.seconds,
            "waiting": self.distributed.waited,
        }
        return report

    def close(self) -> None:
        self._updates = iter(())
        for replay in self.context.replays:
            replay.close()
