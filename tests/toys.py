"""Small envs with known answers, and envs that go wrong."""

import ctypes
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes (episode, step), in one array that it reuses. Pays the action. Episodes take `length` steps."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=5, ending="terminated"):
        self.length, self.ending, self.obs = length, ending, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0 if seed is not None else self.obs[0] + 1, 0
        return self.obs, {}

    def step(self, action):
        self.obs[1] += 1
        over = self.obs[1] == self.length
        return self.obs, float(action), over and self.ending != "truncated", over and self.ending != "terminated", {}


class Endless(gym.Env):
    """Pays 1 a step for ever, and is cut every 5 steps. At discount 0.9 every state is worth 10."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, reuse=False, terminates=False):
        self.reuse, self.terminates, self.obs = reuse, terminates, np.zeros(1, np.float32)

    def observe(self):
        self.obs[0] = self.np_random.uniform(-1, 1) if not self.terminates else self.t / 5
        return self.obs if self.reuse else self.obs.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == 5 and self.terminates, self.t == 5 and not self.terminates, {}


class Doorway(gym.Env):
    """Starts outside (-1) and pays nothing; then stays inside (1) and pays 1 a step. It is cut after about 5 steps.

    At discount 0.9 the inside is worth 10, and only the true last observation says so: a reset one would give less.
    The cuts come at random, since a memory would never be trained on the step after a fixed one.
    """

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.obs = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.obs[0] = 0, -1
        return self.obs, {}

    def step(self, action):
        self.t, self.obs[0] = self.t + 1, 1
        return self.obs, float(self.t > 1), False, self.t > 1 and self.np_random.random() < 0.25, {}


CUES = {
    "box": (spaces.Box(-1, 1, (3,)), lambda cue: np.eye(3, dtype=np.float32)[cue]),
    "offset": (spaces.Box(-np.inf, np.inf, (3,), np.float64), lambda cue: 5000 + 0.01 * np.eye(3)[cue]),
    "discrete": (spaces.Discrete(3, start=5), lambda cue: cue + 5),
    "tuple": (spaces.Tuple((spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3]))), lambda cue: ([0, 1], [1, cue])),
    "channels-last": (
        spaces.Box(0, 255, (12, 14, 3), np.uint8),
        lambda cue: np.tile(np.eye(3)[cue] * 255, (12, 14, 1)),
    ),
    "dict": (
        spaces.Dict(image=spaces.Box(0, 255, (1, 12, 12), np.uint8), more=spaces.Dict(cue=spaces.Discrete(3))),
        lambda cue: {"more": {"cue": cue}, "image": np.zeros((1, 12, 12), np.uint8)},
    ),
}
ANSWERS = {
    "discrete": (spaces.Discrete(3, start=-1), lambda cue: cue - 1),
    "multi-discrete": (spaces.MultiDiscrete([3, 2], start=[1, 0]), lambda cue: [cue + 1, cue % 2]),
    "multi-binary": (spaces.MultiBinary(2), lambda cue: [cue // 2, cue % 2]),
    "box": (spaces.Box(10, 14, (2,)), lambda cue: [11 + cue, 13 - cue]),
}


class Quiz(gym.Env):
    """One step: sees one of three cues, and is paid up to 1 for the matching answer."""

    def __init__(self, cue="box", answer="discrete"):
        (self.observation_space, self.show), (self.action_space, self.answer) = CUES[cue], ANSWERS[answer]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(3))
        return self.show(self.cue), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.show(self.cue), 1 - np.abs(action - np.array(self.answer(self.cue))).mean(), True, False, {}


class Recall(gym.Env):
    """Shows a sign once, and pays 1 or -1 for naming it four steps later. Without memory the mean is 0."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.t = int(self.np_random.integers(2)), 0
        return np.array([2 * self.sign - 1, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        reward = (1.0 if action == self.sign else -1.0) if self.t == 5 else 0.0
        return np.array([0, self.t == 4], np.float32), reward, self.t == 5, False, {}


class Auction(gym.Env):
    """Pays the action's number, but a random half of them are illegal and raise. The mask is offered three ways."""

    observation_space = spaces.Dict(noise=spaces.Box(0, 1, (1,)), legal=spaces.Box(0, 1, (4,)))
    action_space = spaces.Discrete(4)

    def __init__(self, none_legal=False):
        self.none_legal = none_legal

    def deal(self, last=False):
        self.legal = self.np_random.permutation([1, 1, 0, 0]).astype(np.float32) * (not (self.none_legal or last))
        return {"noise": self.np_random.random(1), "legal": self.legal}, {"legal": self.legal > 0}

    def action_masks(self):
        return list(self.legal > 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.deal()

    def step(self, action):
        assert self.legal[action], "illegal action"
        reward, self.t = float(action == np.flatnonzero(self.legal).max()), self.t + 1
        obs, info = self.deal(last=self.t == 4)
        return obs, reward / 4, self.t == 4, False, info


class Faulty(Endless):
    """Goes wrong in one way, at one place. With `once`, a file's name, only the env that creates the file does."""

    def __init__(self, fault="raise", place="step", after=20, once=None):
        super().__init__()
        self.fault, self.place, self.left, self.once = fault, place, after, once
        self.visit("init")

    def visit(self, place):
        self.left -= place == self.place
        if place != self.place or (self.left > 0 and place != "init"):
            return False
        if self.once:
            try:
                Path(self.once).touch(exist_ok=False)
            except FileExistsError:
                return False
        if self.fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang":
            stuck_in_the_simulator()
        return True

    def reset(self, **kwargs):
        self.visit("reset")
        return super().reset(**kwargs)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.visit("step"):
            return obs * np.nan if self.fault == "nan" else obs, np.inf if self.fault == "inf" else reward, *rest
        return obs, reward, *rest


def stuck_in_the_simulator():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1000)


class Slow(Counter):
    def __init__(self, seconds=0.0):
        super().__init__(length=1000)
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 100


class Lone(Counter):
    """Allows one instance to a process."""

    taken = False

    def __init__(self):
        assert not Lone.taken, "a second instance in this process"
        Lone.taken = True
        super().__init__()


class Echo(Counter):
    """Keeps whatever arguments it is given."""

    given = None

    def __init__(self, **kwargs):
        super().__init__()
        Echo.given = kwargs


class Barren(Counter):
    def step(self, action):
        return super().step(0)
