"""Asynchronous advantage actor-critic (Mnih et al. 2016)."""

from typing import ClassVar

from asyncrl.algos.actor_critic import ActorCritic
from asyncrl.algos.algorithm import Presets, Stats
from asyncrl.algos.batch import Batch


class A3C(ActorCritic):
    """Each worker makes one update from each of its rollouts."""

    hogwild = True
    presets: ClassVar[Presets] = {
        # With one update a rollout the critic stays noisy, so λ is high. ReLU fails on Acrobot, where tanh does not.
        "vector": {
            "steps": 4_000_000,
            "num_envs": 32,
            "rollout": 64,
            "gamma": 0.998,
            "horizon": 2.0,
            "lam": 0.98,
            "lr": 4e-3,
            "lr_halving_steps": 2_000_000,
            "normalize_advantages": True,
            "scale_one_hot": True,
        },
        "continuous": {"num_envs": 32, "rollout": 8, "activation": "relu", "gamma": 0.95, "lam": 0.9},
        "atari": {"optimizer": "rmsprop", "lr_halving_steps": 400_000},
    }

    def learn(self, rollout: Batch) -> Stats:
        batch, last_values = rollout.bootstrap(self.values)
        log_probs, values, entropies, outputs = self.evaluate(batch)
        targets, advantages, stats = self.targets(batch, values, last_values, None)
        return stats | self.step(batch, -log_probs * advantages, values - targets, entropies, outputs)
