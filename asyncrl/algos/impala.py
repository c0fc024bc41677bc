"""IMPALA (Espeholt et al. 2018)."""

from typing import ClassVar

from torch import Tensor

from asyncrl.algos.actor_critic import ActorCritic, approx_kl
from asyncrl.algos.algorithm import Presets, Stats, captured
from asyncrl.algos.batch import Batch


class IMPALA(ActorCritic):
    """One update for each rollout. V-trace corrects for the lag of the weights that acted."""

    presets: ClassVar[Presets] = {
        "vector": {"num_envs": 32, "lr": 3e-3},
        "continuous": {"num_envs": 32, "rollout": 8, "activation": "relu", "gamma": 0.95, "lam": 0.9},
        "grid": {"num_envs": 16},
        "image": {"num_envs": 16},
        "atari": {"num_envs": 16},
        "atari-large": {"rollout": 8, "lr": 5e-4},
    }

    def learn(self, rollout: Batch) -> Stats:
        return self.update(*rollout.bootstrap(self.values))

    @captured
    def update(self, batch: Batch, last_values: Tensor) -> Stats:
        log_probs, values, entropies, outputs = self.evaluate(batch)
        log_ratios = log_probs.detach() - batch.extras["log_probs"]
        targets, advantages, stats = self.targets(batch, values, last_values, log_ratios)
        stats["approx_kl"] = approx_kl(batch, log_ratios)
        stats["clip_fraction"] = batch.mean((log_ratios > 1e-4).float())
        return stats | self.step(batch, -log_probs * advantages, values - targets, entropies, outputs)
