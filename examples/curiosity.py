"""PPO with a curiosity bonus: random network distillation (Burda et al. 2019), on a task that chance does not solve.

python examples/curiosity.py
asyncrl run MountainCar-v0 --algo examples/curiosity.py:CuriousPPO --set curiosity=0.05
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from torch import nn

import asyncrl
from asyncrl.algos import PPO, Batch, Context, setting


class CuriousPPO(PPO):
    """A predictor learns to imitate a fixed random network. Where it still fails, an observation is new."""

    @dataclass(frozen=True)
    class Config(PPO.Config):
        curiosity: float = setting(0.02, "Mean of the bonus in each rollout, in units of normalised reward.", 0)

    needs_next_obs = True

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)

        def network() -> nn.Module:
            encoder = context.encoder()
            return nn.Sequential(encoder, context.mlp(encoder.size, 16))

        self.random_network = network().requires_grad_(False)
        self.predictor = network()
        self.predictor_optimizer = context.optimizer(self.predictor, lr=3e-3)

    def learn(self, rollout: Batch) -> Iterator[dict[str, Any]]:
        errors = (self.predictor(rollout.next_obs) - self.random_network(rollout.next_obs)).square().mean(1)
        loss = rollout.mean(errors)
        self.predictor_optimizer.step(loss)
        bonus = self.config.curiosity * (errors / (loss + 1e-8)).detach().view_as(rollout.rewards)
        for stats in super().learn(rollout._replace(rewards=rollout.rewards + bonus)):
            yield stats | {"prediction_error": loss}


class Lock(gym.Env):
    """Ten right digits in a row open the lock, which pays 1. A wrong digit starts the code again."""

    CODE = (2, 0, 3, 1, 1, 2, 0, 3, 2, 1)
    observation_space = gym.spaces.Discrete(len(CODE) + 1)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.entered = 0
        return self.entered, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self.entered = self.entered + 1 if action == self.CODE[self.entered] else 0
        is_open = self.entered == len(self.CODE)
        return self.entered, float(is_open), is_open, False, {}


def make() -> gym.Env:
    return gym.wrappers.TimeLimit(Lock(), 30)


if __name__ == "__main__":
    result = asyncrl.run(make, algo=CuriousPPO, steps=100_000, target_return=0.9, workers=0, seed=1)
    print(f"After {result.steps:,} steps, the share of episodes that open the lock is {result.mean_return}")
