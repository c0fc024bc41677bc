"""Learning in every layout: from a rollout to `Algorithm.learn`, and from its scalars to a report."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace

import numpy as np
import torch

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.rollout import Rollout
from asyncrl.core.shared._coptim import increment
from asyncrl.learning.batch import Batch, with_portion
from asyncrl.learning.stats import Stats, StatsBuffer
from asyncrl.nets.native._cwatch import Watch
from asyncrl.runs.metrics import Report
from asyncrl.settings.schedules import scheduled, value_at
from asyncrl.train.actor import Actor
from asyncrl.train.layout import Layout
from asyncrl.train.setup import Setup

FAILURES = "asyncrl/failures"  # The count of gradients that were not finite comes back from a device under this name.


class PolicyChanged(ValueError):
    """The policy no longer has the tensors that it was built with, so it must not be saved."""


class Learner:
    """Learns from the rollouts of one team's `actor`. Hogwild's workers share the count of `updates`."""

    def __init__(self, setup: Setup, layout: Layout, agent: Algorithm, actor: Actor, updates: np.ndarray) -> None:
        self.algorithm = agent
        self.actor = actor
        self.context = agent.context
        self.name = setup.run.algo
        self.device = self.context.device
        self.share = self.context.placement.share
        self.stats = StatsBuffer(self.device)
        self.seconds = 0.0
        # With no lag, the normalisers wait until a rollout's updates are over, so those start from the policy that
        # acted. A move in a game may be from long before, and the user's code could change that policy in other ways.
        has_lag = layout.overlaps or layout.shares == "weights"
        self._can_wait = not (has_lag or self.context.replays or actor.pool.traits.holds)
        self._own_code = setup.own_code
        self._schedules = scheduled({each.name: getattr(agent.config, each.name) for each in fields(agent.config)})
        for replay in self.context.replays:
            replay.begin()
        self._all_updates = updates
        self._updates: Iterator[Stats] = iter(())
        self._length = setup.run.rollout
        actor.version = int(updates)
        self._made = 0  # This process has made this many updates,
        self._done = 0  # and this many from the present rollout.
        self._expected = 0  # It made this many from the rollout before.
        self._unseen_steps = 0  # The run has taken this many steps since the last rollout that it learnt from.
        self._peaks: dict[str, int] = {}
        self._follows = False
        self._rewarded = False
        self._policy_names = set(agent.policy.state_dict())
        self._watch = Watch([agent], ())
        # Having freed one block this large, glibc keeps a batch's memory instead of faulting it in at every update.
        np.empty(31 << 20, np.uint8)

    def note_gap(self) -> None:
        """Some envs have been reset, so the next rollout does not go on from the last one."""
        self._follows = False
        self.actor.forget()

    def start(self, rollout: Rollout, count: int, steps: int, newest: int) -> None:
        """Make a rollout the one to learn from. The last one's updates must be over.

        The team has `count` steps in it, over all the peers. The run has now taken `steps`, of which `newest` are new.
        """
        began, context = time.perf_counter(), self.context
        self._unseen_steps += newest
        if not count:  # Even a gradient of 0 would let momentum move the weights.
            return
        newest, self._unseen_steps = self._unseen_steps, 0
        waits = self._can_wait and self._made > 0  # The first rollout must set the normalisers before any update.
        context.advance(steps, newest, waits and not self._own_code)
        if self._schedules:
            values = {
                key: value_at(each, (steps - newest) / context.total_steps) for key, each in self._schedules.items()
            }
            self.algorithm.config = replace(self.algorithm.config, **values)
            self.stats.add({**values})
        self._rewarded = self._rewarded or bool(rollout.rewards.any())
        batch = self.actor.on_device(rollout)
        with self.device.working(), torch.no_grad():
            if self.share.peers.size > 1:
                batch = with_portion(batch, self.share)
            if not waits:
                self._update_normalizers(batch)
            batch = context.rewards.prepare(batch, rollout)
            for replay in context.replays:
                replay.record(batch, rollout, self.actor.states, self._follows)
                replay.count(count, min(steps / context.total_steps, 1))
            for optimizer in context.optimizers:
                optimizer.refresh(self._made)
            rates = [optimizer.schedule(steps, context.total_steps, newest) for optimizer in context.optimizers]
        if rates:
            self.stats.add({"lr": rates[0]})
        if not context.replays:  # The lag is the number of updates between an action and its rollout's first update.
            lags = int(self._all_updates) - self.actor.versions
            self.stats.add({"lag": lags.mean()})
            self._peaks["max_lag"] = max(int(lags.max()), self._peaks.get("max_lag", 0))
        context.undisturbed = False  # A callback may run before the first update.
        self._updates = self._learn(batch, waits)
        self._follows = True
        self._expected = self._done
        self._done = 0
        self.seconds += time.perf_counter() - began

    @torch.no_grad()
    def _update_normalizers(self, batch: Batch) -> None:
        if self.context.networks.adapts():
            self.device.call(self.context.networks.update_normalizers, self.share.peers, batch.obs, batch.present)

    def _learn(self, batch: Batch, normalizers_wait: bool) -> Iterator[Stats]:
        context, result = self.context, self.algorithm.learn(batch)
        yield from [result or {}] if result is None or isinstance(result, Mapping) else result
        self._check_policy()
        if normalizers_wait:
            self._update_normalizers(batch)
        if context.replays:
            self.stats.add({"replay_ratio": context.replays[0].ratio()})

    def _check_policy(self) -> None:
        if self._watch.changed():
            self._watch = Watch([self.algorithm], ())
            if strays := self._policy_names ^ set(self.algorithm.policy.state_dict()):
                raise PolicyChanged(
                    f"the policy's {min(strays)} was added or removed during training, so no checkpoint could be "
                    "loaded again. Prune, parametrize or add layers in the constructor."
                )

    def update_during(self, t: int) -> None:
        """Make the share of the updates that is due while the envs take step t of the next rollout."""
        length = self._length
        due = math.inf if t == length - 1 else max(self._expected, 1) * (t + 1) / length
        if self._done < due:
            self.update(due)

    def update(self, due: float = math.inf) -> None:
        """Run `Algorithm.learn` until it has made `due` updates from its rollout, or by default to its end."""
        began = time.perf_counter()
        if self._own_code:
            self.actor.look_again()
        try:
            with self.device.working(), torch.enable_grad():
                for stats in self._updates:
                    self.stats.add(stats or {})
                    self._made += 1
                    self._done += 1
                    self.context.undisturbed = not self._own_code
                    self.actor.version = increment(self._all_updates)
                    if self._done >= due:
                        break
        except FloatingPointError:
            raise self._not_finite() from None
        self.seconds += time.perf_counter() - began

    def _not_finite(self) -> FloatingPointError:
        return FloatingPointError(
            f"the {self.name} loss or its gradient is not finite at step {self.context.steps:,}, and was not "
            "applied. Lower lr, scale the rewards, or look for the cause in the model."
        )

    def add_to(self, report: Report, prefix: str, wait: bool) -> Report:
        """Without `wait`, the scalars that a device has not sent back yet go into the next report."""
        with self.device.working():
            if not self.device.is_host:
                self.stats.add({FAILURES: sum(optimizer.failures for optimizer in self.context.optimizers)})
            sums = self.stats.take(wait)
        if sums.pop(FAILURES, (0, 0))[0]:
            raise self._not_finite()
        weight = self.share.fraction
        report.sums.update({prefix + name: (weight * total, weight * count) for name, (total, count) in sums.items()})
        report.gauges.update({prefix + name: value for name, value in self.stats.gauges.items()})
        report.peaks.update({prefix + name: value for name, value in self._peaks.items()})
        return report._replace(rewarded=report.rewarded or self._rewarded)

    def close(self) -> None:
        self._updates = iter(())
        self.context.undisturbed = False
        for replay in self.context.replays:
            replay.close()
