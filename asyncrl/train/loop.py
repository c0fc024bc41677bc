"""The training loop. Every process that learns runs it, whatever the layout."""

import time
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from asyncrl.core.log import logger
from asyncrl.core.rollout import Rollout
from asyncrl.core.shared._coptim import increment
from asyncrl.runs.metrics import Episode, Report, merged, numbered_from
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.pacing import PacedCollector
from asyncrl.sampler.pool import Pool, Replaced
from asyncrl.settings.fields import Settings
from asyncrl.train import env_statistics
from asyncrl.train.actor import Actor, Table
from asyncrl.train.games.contest import Contest
from asyncrl.train.layout import Layout
from asyncrl.train.league import League
from asyncrl.train.learner import Learner

MOST_IDLE_STEPS = 50_000  # A run gives up if each game takes this many steps with no move by a team that learns.
# Envs that step together are freed once they have lost this share of their time and this long, beyond their waking up.
MOST_LOST_SHARE = 0.15
MOST_LOST_SECONDS = 0.5
WAKING_SECONDS = 1e-3


class Loop:
    """Collects rollouts from `pool`, and hands each team its own. Hogwild's workers share their `counters`.

    Where the layout overlaps, a rollout's updates are spread evenly over the env steps of the next. That schedule does
    not depend on timing. So the lag is under two rollouts' updates, a replay ratio holds whichever side is slower, and
    all peers reach each meeting together. One thread does both jobs, since two would fight for the GIL.
    """

    def __init__(
        self, league: League, layout: Layout, pool: Pool, counters: Mapping[str, np.ndarray] | None = None
    ) -> None:
        setup, place, first = league.setup, league.place, league.first
        self.run = setup.run
        self.layout = layout
        self.pool = pool
        self.place = place
        self.peers = place.peers
        self.steps = place.steps
        self.report_at = 0.0  # Its caller may put off the next report until this time.
        self._all_steps = counters["steps"] if counters else np.array(place.steps)
        self._league = league
        self._changes: Settings = {}
        with league.device.working():
            env_statistics.hand_out(first.policy, pool, freeze=False)
        collector = self._collector(layout.pace == "own", place.seed)
        self.table = (
            Contest(league, collector) if setup.lineup else Table(collector, {"": Actor(first, pool)}, league.device)
        )
        self.learners = {
            team: Learner(setup, layout, league.agents[team], actor, counters["updates"] if counters else np.array(0))
            for team, actor in self.table.actors.items()
        }
        # An update of the user's might be upset by acting, and a device's runs behind the host anyway.
        self._optimizers = [each for agent in league.agents.values() for each in agent.context.optimizers]
        if layout.pace != "together" and layout.overlaps and league.device.is_host and not setup.own_code:
            for optimizer in self._optimizers:
                optimizer.pause = self.table.serve
        self._episodes: list[Episode] = []
        self._waited_before = pool.waited
        self._busy_before = pool.buffers.busy_seconds()
        self._rollouts = 0
        self._began = 0.0

    def _collector(self, is_paced: bool, seed: int | None) -> Collector | PacedCollector:
        first, lineup = self._league.first, self._league.setup.lineup
        # In games against a pool a team has fewer seats, so its share of a rollout would vary with the envs in it.
        paced = partial(PacedCollector, in_turn=bool(lineup and lineup.pool), waits=not self.layout.overlaps)
        kind = paced if is_paced else Collector
        collector = kind(self.pool, self.run.rollout, first.context.rewards.gamma, next_obs=first.needs_next_obs)
        collector.resume(seed)
        return collector

    def train(self) -> Iterator[Report]:
        table, learners, run = self.table, self.learners.values(), self.run
        self._began = time.monotonic()
        idle = 0
        while self._all_steps < run.steps:
            if self.pool.needs_reset:
                table.collector.resume()
                for learner in learners:
                    learner.note_gap()
            try:
                for t in range(run.rollout):
                    table.step(t)
                    for learner in learners if self.layout.overlaps else ():
                        learner.update_during(t)
                rollout = table.finish()
            except Replaced:  # A worker failed, so the rollout under way is dropped.
                continue

            # The first rollout shows how many updates there are to spread, and gives the first row its diagnostics.
            is_first = self.steps == self.place.steps
            newest = self._start(rollout)
            if self.pool.traits.normalizers:
                env_statistics.share(self._league.first, self.pool, self.peers)
            idle = 0 if newest else idle + run.rollout
            if idle >= MOST_IDLE_STEPS:
                raise ValueError(f"no team that learns ({', '.join(self.learners)}) has moved in {idle:,} steps")
            at_an_end = is_first or self.steps >= run.steps
            if at_an_end or not self.layout.overlaps:
                for learner in learners:
                    learner.update()
            table.after_rollout(self.steps)
            if self.layout.pace == "watched":
                self._watch_pace()

            row_is_due = run.log_steps and self.steps // run.log_steps > (self.steps - newest) // run.log_steps
            if at_an_end or row_is_due or not self.report_at or self.peers.total(time.monotonic() >= self.report_at):
                yield self._report(wait=at_an_end)
        if self._episodes:  # Another of Hogwild's workers has taken the last step.
            yield self._report(wait=True)

    def _start(self, rollout: Rollout) -> int:
        """Count the rollout's steps, over all teams and peers, and give each team its part. Return that count."""
        parts = [learner.actor.part_of(rollout) for learner in self.learners.values()]
        counts = [self.peers.total(int(np.count_nonzero(part.present))) for part in parts]
        self.steps = increment(self._all_steps, sum(counts))
        self._episodes += rollout.episodes
        for learner, part, count in zip(self.learners.values(), parts, counts, strict=True):
            learner.start(part, count, self.steps, sum(counts))
        return sum(counts)

    def _watch_pace(self) -> None:
        """Let the envs go at their own pace from now on, if they have proved to hold each other up."""
        self._rollouts += 1
        busy = self.pool.buffers.busy_seconds() - self._busy_before
        lost = self.pool.waited - self._waited_before - busy - WAKING_SECONDS * self._rollouts * self.run.rollout
        if lost > MOST_LOST_SHARE * busy + MOST_LOST_SECONDS:
            why = f"stepping together has lost {lost:.1f} s"
            logger.info(f"each env goes at its own pace from step {self.steps:,} ({why})")
            self.layout = self.layout._replace(pace="own")
            self.table.collector = self._collector(True, None)
            self._changes = {"pace": "own"}

    def _report(self, wait: bool) -> Report:
        """Return what all the peers have to tell. With several teams, each one's diagnostics are named "TEAM/KEY"."""
        first_slot = self.place.envs.start * self.pool.traits.agents
        episodes = numbered_from(first_slot, self._episodes)
        self._episodes = []
        learning = sum(learner.seconds for learner in self.learners.values())
        seconds = {
            "env": self.pool.waited - self._waited_before,
            "inference": self.table.seconds,
            "learning": max(learning - self.peers.waited - self.table.paused, 0),
            "waiting": self.peers.waited,
        }
        own = Report(self.place.number, self.steps, self._began, time.monotonic(), False, episodes, seconds, {}, {}, {})
        if isinstance(collector := self.table.collector, PacedCollector) and collector.clocks.any():
            own = own._replace(clocks=dict(enumerate(collector.clocks.tolist(), first_slot)))
        own = own._replace(changes=self._changes)
        for team, learner in self.learners.items():
            own = learner.add_to(own, f"{team}/" if len(self.learners) > 1 else "", wait)
        return self.table.scored(merged(self.peers.gather(own)))

    def close(self) -> None:
        for optimizer in self._optimizers:
            optimizer.close()
        for learner in self.learners.values():
            learner.close()
