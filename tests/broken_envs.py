"""Envs that each break one part of their contract."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toy_games import Counters, Nim, Relay


class Walk(gym.Env):
    """It is sound unless it is given a fault."""

    observation_space = spaces.Dict(place=spaces.Box(-5, 5, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, fault=""):
        self.fault = fault
        self.place = np.zeros(1, np.float32)

    def observe(self):
        return {"place": self.place if self.fault == "reuse" else self.place.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:] = (np.random if self.fault == "seeding" else self.np_random).uniform(-1, 1)
        return self.observe(), {}

    def step(self, action):
        self.place[:] = np.clip(self.place + 2 * action - 1, -4, 4)
        over = bool(abs(self.place[0]) > 3) and self.fault != "ending"
        if over and self.fault in ("bounds", "nan"):  # Only an episode's last observation shows these.
            self.place *= 2 if self.fault == "bounds" else np.nan
        reward = float(over)
        return self.observe(), *((over, reward) if self.fault == "swapped" else (reward, over)), False, {}


class Closing(Walk):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def close(self):
        with open(self.log, "a") as file:
            file.write("x")


def walks(num_envs, mode, declared=None, fault=""):
    envs = gym.vector.SyncVectorEnv([lambda: Walk(fault)] * num_envs, autoreset_mode=mode)
    envs.metadata = {"autoreset_mode": declared or mode}
    return envs


class Hasty(Counters):
    """It declares NextStep and resets at once, and no reward or info gives that away."""

    def __init__(self, num_envs):
        super().__init__(num_envs, "SameStep")
        self.metadata = {"autoreset_mode": "NextStep"}

    def step(self, actions):
        obs, rewards, terminated, truncated, _ = super().step(actions)
        return obs + actions[:, None], 0 * rewards, terminated, truncated, {}


class SwappedRelay(Relay):
    def step(self, actions):
        obs, rewards, terminations, truncations, infos = super().step(actions)
        return obs, terminations, dict.fromkeys(rewards, 0.0), truncations, infos


class ForgetfulNim(Nim):
    """It never adds a reward to what `last` gives."""

    def observe(self, agent):
        return {"heap": np.int64(self.heap), "action_mask": self.legal()}

    def _accumulate_rewards(self):
        pass
