"""Trainer mode: workers step envs, and this process does all the inference and the learning."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

from asyncrl.sampler.collect import Collector
from asyncrl.sampler.pool import Pool
from asyncrl.train.device import open_device
from asyncrl.train.job import Job, Report, Restarts
from asyncrl.train.learner import Learner, PPOLearner
from asyncrl.train.replay import DQNLearner
from asyncrl.train.team import Team

LEARNERS = {"impala": Learner, "ppo": PPOLearner, "dqn": DQNLearner}


class Trainer:
    """Learns from one rollout while it collects the next, spreading the updates evenly over the env steps.

    The schedule does not depend on timing. So the lag is under two rollouts' updates, a replay ratio holds
    whichever side is slower, and all ranks reach each all-reduce together. One thread does both jobs, since two
    would fight for the GIL; on CUDA they go to separate streams and overlap.
    """

    def __init__(self, job: Job, team: Team, restarts: Restarts, cleanup: ExitStack) -> None:
        s, self.job, self.team = job.settings, job, team
        self.pool = Pool(
            [job.factory] * s.num_envs,
            s.workers,
            s.num_envs,
            seed=job.seed(team.rank),
            pin=s.pin,
            strict=True,
            stall_limit=s.stall_limit,
            forgive=restarts.forgive,
        )
        cleanup.push(lambda kind, *_: self.pool.close(patient=kind is None))
        # Only now that the template has forked may CUDA and gloo start.
        self.device = open_device(s.device, bf16=s.bf16, index=team.local_rank)
        cleanup.callback(self.device.close)
        self.device.pin(self.pool.obs)
        team.join(self.device.place, 2 * s.stall_limit)
        cleanup.callback(team.close)
        if team.size > 1:
            job.agent.restore(team.gather(None if team.rank else job.agent.state())[0])
        self.learner = LEARNERS[s.algo](job.agent, s, self.device, team, team.rank, job.seed(team.rank))
        cleanup.callback(self.learner.close)
        if isinstance(self.learner, DQNLearner):
            self.learner.open_memory(self.pool.obs, job.stack)
        self.device.synchronize()
        self._updates: Iterator[float] = iter(())
        self._done = self._learning = 0.0

    def _learn_up_to(self, t: int) -> None:
        start = time.perf_counter()
        with self.device.learning():
            while self._done < (t + 1) / self.job.settings.rollout:
                self._done = next(self._updates, 1.0)
        self._learning += time.perf_counter() - start

    def __iter__(self) -> Iterator[Report]:
        s, agent, learner, pool = self.job.settings, self.job.agent, self.learner, self.pool
        collector = Collector(pool, s.rollout, s.gamma, keep_obs=not self.device.staged or s.algo == "dqn")
        collector.resume(self.job.seed(self.team.rank))
        pool.waited = 0.0
        while agent.steps < s.steps:
            report = Report(learner=self.team.rank)
            rollout = collector.rollout(learner.actor, self._learn_up_to)
            learner.take(rollout)
            self._updates, self._done = learner.learn(rollout), 0.0
            report.add(rollout, agent.steps)
            if agent.steps >= s.steps:
                self._learn_up_to(s.rollout - 1)
            envs = "waiting" if s.workers else "env"
            report.seconds = {envs: pool.waited, "inference": learner.actor.seconds, "learning": self._learning}
            report.gauges = learner.gauges
            report.episodes = [episode for episodes in self.team.gather(report.episodes) for episode in episodes]
            yield report
