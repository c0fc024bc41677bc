"""Envs that wait, as simulators behind a socket do, and that show in each observation where they are."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Clock(gym.Env):
    """Observes (its life, its episode, its step, its last action), and pays a number that follows from those.

    Each instance has a `life` of its own. Even episodes terminate and odd ones are truncated, after 3 to 7 steps.
    """

    observation_space = spaces.Box(0, 2**23, (4,))
    action_space = spaces.Discrete(3)
    pid = staticmethod(os.getpid)

    def __init__(self, seconds=0.0005, spread=1.0, reset_seconds=0.0):
        self.seconds, self.spread, self.reset_seconds = seconds, spread, reset_seconds
        self.life, self.episode = int.from_bytes(os.urandom(3)) % 2**23, -1
        self.stall = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(self.reset_seconds)
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.life, self.episode, 0, 0], np.float32), {}

    def step(self, action):
        time.sleep(self.seconds * self.np_random.lognormal(0, self.spread) + self.stall)
        self.stall, self.t = 0.0, self.t + 1
        obs, over = np.array([self.life, self.episode, self.t, action], np.float32), self.t == length_of(self.episode)
        info = {"pair": [self.episode, self.t]} if over else {}
        return obs, 10.0 * self.t + action, over and self.episode % 2 == 0, over and self.episode % 2 == 1, info


def length_of(episode):
    return 3 + episode % 5


def assert_transitions(obs, actions, rewards, next_obs, terminated):
    """Takes flat arrays of a `Clock`'s steps, and returns their (life, episode, step)."""
    life, episode, t, _ = obs.T
    over = t + 1 == length_of(episode)
    assert np.array_equal(rewards, 10 * (t + 1) + actions) and np.array_equal(terminated, over & (episode % 2 == 0))
    assert np.array_equal(next_obs[~terminated], np.stack([life, episode, t + 1, actions], 1)[~terminated])
    return list(map(tuple, obs[:, :3].tolist()))


def assert_consecutive(steps):
    """Each life's steps, in the order in which they came, are its first ones: none is missing, and none is twice."""
    expected = {}
    for life, episode, t in steps:
        assert (episode, t) == expected.get(life, (episode, 0))
        expected[life] = (episode + 1, 0) if t + 1 == length_of(episode) else (episode, t + 1)


class Paid(gym.Env):
    """Takes `seconds` for a step, and pays `wage` for it. An episode is one step."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, seconds, wage=0.0):
        self.seconds, self.wage = seconds, wage

    def reset(self, *, seed=None, options=None):
        return np.array([self.wage], np.float32), {}

    def step(self, action):
        time.sleep(self.seconds)
        return np.array([self.wage], np.float32), self.wage, True, False, {}
