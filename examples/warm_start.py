"""A warm start: clone a demonstrator's actions, and then let PPO carry on from those weights.

python examples/warm_start.py
"""

import tempfile
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

import asyncrl
from asyncrl.algos import Batch, Context

ENV = "MountainCar-v0"  # Random actions never reach the flag, so PPO alone has nothing to learn from.


def demonstrator(obs: np.ndarray) -> tuple[np.ndarray, dict]:
    """Pushes the way that the car is moving, except for a third of its actions, which are random."""
    careless = rng.random(len(obs)) < 1 / 3
    return np.where(careless, rng.integers(3, size=len(obs)), 2 * (obs[:, 1] > 0)), {}


rng = np.random.default_rng(1)
with asyncrl.make_vec(ENV, num_envs=16, workers=0) as envs:
    demonstrations = next(asyncrl.collect(envs, demonstrator, length=200, seed=1))
OBS = torch.tensor(demonstrations.obs).flatten(0, 1)
ACTIONS = torch.tensor(demonstrations.actions).view(-1, 1)  # For a Box, raw actions run from -1 to 1 across it.


class Cloning(asyncrl.Algorithm):
    """It learns from the demonstrations alone. Its own rollouts only set the normalisers, and measure its score."""

    recurrent = False
    presets: ClassVar = {"all": {"optimizer": "adam", "lr": 3e-3}}

    def __init__(self, config: asyncrl.Algorithm.Config, context: Context) -> None:
        super().__init__(config, context)
        self.policy = context.policy("actor-critic")
        self.optimizer = context.optimizer(self.policy)

    def learn(self, rollout: Batch) -> Iterator[dict[str, Tensor]]:
        for index in torch.randint(len(OBS), (2, 256)):
            outputs, _ = self.policy.predict([OBS[index]])
            log_probs, _ = self.policy.distribution.log_prob_and_entropy(outputs, ACTIONS[index])
            loss = -log_probs.mean()
            self.optimizer.step(loss)
            yield {"cloning_loss": loss}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        cloned = asyncrl.run(ENV, algo=Cloning, steps=8_000, workers=0, device="cpu", seed=1, out=folder)
        print(f"The clone scores {cloned.mean_return:.1f}")
        result = asyncrl.run(ENV, algo="ppo", steps=30_000, workers=0, seed=1, init=folder)
    print(f"PPO raises that to {result.mean_return:.1f}")
