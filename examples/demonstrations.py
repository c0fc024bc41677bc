"""SAC with demonstrations in its replay memory, on a task whose only reward is hard to find by chance.

asyncrl run examples/demonstrations.py:Maze --algo examples/demonstrations.py:Shown --target-return 0.9 --steps 300000
"""

from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl.algos import SAC, Context

CORNERS = np.float32([[0.85, -0.6], [0.85, 0.6], [-0.8, 0.6]])  # The way round the wall, which ends at the goal.


class Maze(gym.Env):
    """A point must go round a wall to a goal within 100 steps. It earns 1 there, and nothing anywhere else."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place, self.steps = np.float32(self.np_random.uniform(-0.9, -0.5, 2)), 0
        return self.place, {}

    def step(self, action: np.ndarray) -> Any:
        ahead = (self.place + 0.1 * action).clip(-1, 1)
        if ahead[0] > 0.6 or abs(ahead[1]) > 0.1:
            self.place = ahead
        self.steps += 1
        arrived = bool(np.linalg.norm(self.place - CORNERS[-1]) < 0.2)
        return self.place, float(arrived), arrived, self.steps == 100, {}


def record(seed: int) -> list[np.ndarray]:
    """Return one episode's observations, actions, rewards, next observations and terminations, from a shaky hand."""
    env, steps, corner, ended = Maze(), [], 0, False
    obs, _ = env.reset(seed=seed)
    while not ended:
        corner += corner < 2 and np.linalg.norm(CORNERS[corner] - obs) < 0.2
        action = np.float32(5 * (CORNERS[corner] - obs)).clip(-0.8, 0.8) + env.np_random.normal(0, 0.2, 2)
        following, reward, terminated, truncated, _ = env.step(action := np.float32(action).clip(-1, 1))
        steps.append((obs, action, reward, following, terminated))
        obs, ended = following, terminated or truncated
    return [np.array(column) for column in zip(*steps, strict=True)]


class Shown(SAC):
    """What the constructor adds stays in the memory, and makes up a quarter of each batch."""

    def __init__(self, config: SAC.Config, context: Context) -> None:
        super().__init__(config, context)
        for obs, actions, rewards, next_obs, terminated in map(record, range(20)):
            self.replay.add([obs], actions, rewards, [next_obs], terminated, env_units=True)
