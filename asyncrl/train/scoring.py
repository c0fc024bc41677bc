"""Playing whole episodes with a policy: for `evaluate`, and beside a run."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.child import Worker
from asyncrl.core.group import Group
from asyncrl.core.store import Store
from asyncrl.nets.policy import Policy
from asyncrl.runs.metrics import episode_means
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.pool import Pool
from asyncrl.torch import publish, pull, state_arrays
from asyncrl.train.envs import Envs
from asyncrl.train.job import Job
from asyncrl.train.settings import RunConfig

MOST_ENVS = 8  # fixed, so that a seed gives the same episodes on any machine
MAX_EPISODE_STEPS = 50_000  # above Atari's own limit of 27,000


def envs_to_a_process(run: RunConfig, hogwild: bool) -> int:
    """As many as the run had, since a simulator may allow no more."""
    return run.num_envs if hogwild else -(-run.num_envs // max(run.workers, 1))


@torch.no_grad()
def play(
    policy: Policy,
    pool: Pool,
    episodes: int,
    seed: int,
    deterministic: bool,
    on_step: Callable[[list[list[dict[str, float]]], int], object] = lambda played, steps: None,
) -> dict[str, Any]:
    """Each slot plays a fixed quota. Taking the first episodes to end would favour short ones.

    Before each step, `on_step` gets each slot's episodes so far, and the steps that they have all taken.
    """
    quotas = [len(range(slot, episodes, pool.size)) for slot in range(pool.size)]
    played: list[list[dict[str, float]]] = [[] for _ in quotas]
    states = torch.zeros(pool.size, policy.state_size)
    torch.default_generator.manual_seed(seed)

    def act(obs: list[np.ndarray], columns: slice, first: np.ndarray, acting: np.ndarray | None, t: int) -> Any:
        state = states[columns] * torch.from_numpy(~first[:, None]) if policy.state_size else None
        outputs, state = policy.predict([torch.from_numpy(x) for x in obs], state)
        if state is not None:
            moved = torch.from_numpy(np.ones_like(first) if acting is None else acting)
            states[columns] = torch.where(moved[:, None], state, states[columns])
        raw = policy.distribution.mode(outputs) if deterministic else policy.distribution.sample(outputs)[0]
        leaves = zip(policy.decoder(raw), pool.action_space.leaves, strict=True)
        return [x.numpy().clip(leaf.low, leaf.high).astype(leaf.dtype) for x, leaf in leaves], {}

    collector = Collector(pool, 1, 1.0, record=False)
    collector.resume(seed)
    steps = 0
    while any(len(done) < quota for done, quota in zip(played, quotas, strict=True)):
        on_step(played, steps)
        steps += pool.size
        for episode in collector.rollout(act).episodes:
            slot = int(episode["env"])
            if len(played[slot]) < quotas[slot]:
                played[slot].append(episode)
            elif pool.can_be_absent and steps > pool.size * (pool.options.max_episode_steps or MAX_EPISODE_STEPS):
                # An agent that has never joined a game in all this time hands its quota on.
                for other in (other for other, done in enumerate(played) if not done):
                    quotas[slot], quotas[other] = quotas[slot] + quotas[other], 0
    kept = [episode for done in played for episode in done]
    returns = [episode["return"] for episode in kept]
    cut = sum(episode.get("cut") == 1 for episode in kept)
    return {
        "episodes": len(kept),
        **episode_means(kept),
        "std_return": float(np.std(returns)),
        "returns": returns,
        "cut": cut,
    }


def _keep_scoring(envs: Envs, count: int, run: RunConfig, policy: Policy, store: Store, worker: Worker) -> None:
    os.nice(10)
    version = 0
    with closing(envs.capped(MAX_EPISODE_STEPS).open(count, 0, inside=worker)) as pool:
        while True:
            version = pull(store, policy, newer_than=version)
            scores = play(policy, pool, run.eval_episodes, run.seed, deterministic=True)
            worker.send({"eval_return": scores["mean_return"]})
            time.sleep(run.log_seconds)


class BackgroundScorer:
    """A process that scores the newest weights, at low priority. The run never waits for it."""

    def __init__(self, job: Job, policy: Policy) -> None:
        run = job.config
        self.policy = policy
        self.store = Store(state_arrays(policy))
        count = min(run.eval_episodes, MOST_ENVS, envs_to_a_process(run, job.algorithm.hogwild))
        self.group = Group(partial(_keep_scoring, job.envs, count, run, policy, self.store), 1, seed=run.seed)

    def exchange(self, weights: dict[str, Tensor]) -> dict[str, float | None]:
        """Publishes the weights, and returns the newest score, if one has come."""
        self.policy.load_state_dict(weights)
        publish(self.store, self.policy)
        self.group.poll()
        return self.group.inbox[0].popleft() if self.group.inbox[0] else {}

    def close(self) -> None:
        self.group.close()
        self.store.close()
