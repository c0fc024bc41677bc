"""Hindsight experience replay (Andrychowicz et al. 2017): DQN also learns from the goals that it reached by accident.

python examples/her.py
asyncrl run examples/her.py:BitFlip --algo examples/her.py:HER --env-arg bits=10 --target-return 0.9
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

import asyncrl
from asyncrl.algos import DQN, Batch, Context, setting


class Step(NamedTuple):
    action: Tensor
    obs: list[Tensor]
    next_obs: list[Tensor]


class BitFlip(gym.Env):
    """Each action flips one bit. Only the whole goal pays, so random play almost never sees a reward."""

    def __init__(self, bits: int = 15) -> None:
        self.bits = bits
        vector = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=vector, desired_goal=vector)
        self.action_space = spaces.Discrete(bits)

    def observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state[action] ^= 1
        self.steps += 1
        success = np.array_equal(self.state, self.goal)
        return self.observe(), float(success), success, self.steps == self.bits, {}


class HER(DQN):
    """It takes a Dict whose first keys are achieved_goal and desired_goal, as gymnasium sorts a goal env's."""

    @dataclass(frozen=True)
    class Config(DQN.Config):
        goals: int = setting(4, "Each step is added again with this many goals that its episode reached later.", 1)

    recurrent = False
    needs_next_obs = True
    presets: ClassVar = {
        "all": {
            "hidden": (256,),
            "gamma": 0.9,
            "n_step": 1,
            "normalize_returns": False,
            "replay_size": 300_000,
            "replay_ratio": 16.0,
        }
    }

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.episodes: dict[int, list[Step]] = defaultdict(list)  # Each env has its episode's steps so far.

    def outcome(self, achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rewards and the terminations that the env would give. Another env needs its own rule here."""
        success = (achieved == desired).all(1)
        return success.float(), success

    def add_relabelled(self, episode: list[Step]) -> None:
        actions = torch.stack([step.action for step in episode])
        obs = [torch.stack(leaf) for leaf in zip(*(step.obs for step in episode), strict=True)]
        next_obs = [torch.stack(leaf) for leaf in zip(*(step.next_obs for step in episode), strict=True)]
        now = torch.arange(len(episode)).repeat(self.config.goals)
        later = now + (torch.rand(len(now)) * (len(episode) - now)).long()
        goals = next_obs[0][later]
        obs, next_obs = ([leaves[0][now], goals, *(x[now] for x in leaves[2:])] for leaves in (obs, next_obs))
        rewards, terminated = self.outcome(next_obs[0], goals)
        self.replay.add(obs, actions[now], rewards, next_obs, terminated, env_units=False)

    def learn(self, rollout: Batch) -> Iterator[dict[str, Any]]:
        for t, flags in enumerate(rollout.first.tolist()):
            for env, first in enumerate(flags):
                if first and env in self.episodes:
                    self.add_relabelled(self.episodes.pop(env))
                obs, next_obs = ([x[t, env] for x in leaves] for leaves in (rollout.obs, rollout.next_obs))
                self.episodes[env].append(Step(rollout.actions[t, env], obs, next_obs))
        yield from super().learn(rollout)


if __name__ == "__main__":
    result = asyncrl.run(BitFlip, algo=HER, steps=300_000, target_return=0.95, workers=0)
    print(f"after {result.steps:,} steps, the share of episodes that reach their goal is {result.mean_return:.2f}")
