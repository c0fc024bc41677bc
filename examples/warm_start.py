"""A warm start: clone a policy from recorded episodes, and then let PPO or SAC carry on from those weights.

python examples/warm_start.py [ppo | sac]
"""

import sys
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

import asyncrl
from asyncrl.algos import PPO, SAC, Batch

ENV = "Pendulum-v1"


def demonstrator(obs: np.ndarray) -> tuple[np.ndarray, dict]:
    """Swing the pendulum until it has the energy to stand, and then balance it."""
    cosine, sine, speed = obs.T
    lacking = 15 * (1 - cosine) - speed**2 / 2
    torque = np.where(cosine > 0.85, -10 * sine - 2 * speed, lacking * speed / 4 + 0.1)
    return np.float32(torque.clip(-2, 2)[:, None] + rng.normal(0, 0.2, (len(obs), 1))).clip(-2, 2), {}


rng = np.random.default_rng(1)
with asyncrl.make_vec(ENV, num_envs=32, workers=0) as envs:
    episodes = next(asyncrl.collect(envs, demonstrator, length=200, seed=1))
OBS = torch.tensor(episodes.obs).flatten(0, 1)
ACTIONS = torch.tensor(episodes.actions).flatten(0, 1) / 2  # Raw actions run from -1 to 1 across the Box.


class Cloning(asyncrl.Algorithm):
    """Learns from the episodes alone. Its own rollouts only set the normalisers, and measure its score.

    A run that starts from a policy keeps its head, its layers and its noise.
    """

    recurrent = False
    head: ClassVar = "actor-critic"
    presets: ClassVar = {
        "all": {
            "optimizer": "soap",
            "lr": 3e-3,
            "lr_decay": True,
            "hidden": (128, 128),
            "layer_norm": True,
            "activation": "relu",
        }
    }

    def __init__(self, config: asyncrl.Algorithm.Config, context: asyncrl.algos.Context) -> None:
        super().__init__(config, context)
        self.policy = context.policy(self.head)
        self.optimizer = context.optimizer(self.policy)

    def learn(self, rollout: Batch) -> Iterator[dict[str, Tensor]]:
        for index in torch.randint(len(OBS), (20, 256)):
            actions, _ = self.policy.distribution.sample(self.policy.predict([OBS[index]])[0])
            loss = (actions - ACTIONS[index]).square().mean()  # Fitting samples also brings their noise down.
            self.optimizer.step(loss)
            yield {"cloning_loss": loss}


class SquashedCloning(Cloning):
    head: ClassVar = "squashed"


if __name__ == "__main__":
    algo, cloning = (SAC, SquashedCloning) if sys.argv[1:] == ["sac"] else (PPO, Cloning)
    clone = asyncrl.run(ENV, algo=cloning, steps=12_000, workers=0, device="cpu", seed=1).policy
    print(f"The clone scores {asyncrl.evaluate(clone, episodes=64, workers=0)['mean_return']:.1f}")
    rows: list[dict] = []
    asyncrl.run(
        ENV, algo=algo, steps=48_000, workers=0, seed=1, init=clone, settings={"log_steps": 4000}, callback=rows.append
    )
    least = min(row["mean_return"] for row in rows)
    print(f"With its noise, its mean return in further training is never below {least:.1f}")
