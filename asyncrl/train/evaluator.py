"""Scoring the newest weights beside a run."""

import os
import time
from contextlib import closing
from functools import partial

from asyncrl.core.child import Worker
from asyncrl.core.group import Group
from asyncrl.core.store import Store
from asyncrl.sampler.pool import Pool
from asyncrl.torch import pull, state_arrays
from asyncrl.train.evaluate import MAX_ENVS, play
from asyncrl.train.job import Job


def _keep_scoring(job: Job, store: Store, worker: Worker) -> None:
    os.nice(10)
    s, policy, version = job.settings, job.agent.policy, 0
    count = min(s.eval_episodes, MAX_ENVS)
    with closing(Pool([job.factory] * count, 0, count, strict=True, inside=worker)) as pool:
        while True:
            version = pull(store, policy, newer_than=version)
            scores = play(policy, pool, s.eval_episodes, s.seed, deterministic=True)
            worker.send({"eval_return": scores["mean_return"]})
            time.sleep(s.log_seconds)


class Evaluator:
    """A process that scores the newest weights, at low priority. The run never waits for it."""

    def __init__(self, job: Job) -> None:
        self.agent = job.agent
        self.store = Store(state_arrays(self.agent.policy))
        self.group = Group(partial(_keep_scoring, job, self.store), 1, seed=job.settings.seed)

    def exchange(self) -> dict[str, float]:
        """Publishes the weights, and returns the newest score, if one has come."""
        self.store.publish(state_arrays(self.agent.current_policy()))
        self.group.poll()
        return self.group.inbox[0].popleft() if self.group.inbox[0] else {}

    def close(self) -> None:
        self.group.close()
        self.store.close()
