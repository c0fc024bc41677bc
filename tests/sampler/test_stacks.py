"""A stack's frames are stored once only where that gives back exactly what the policy saw."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation

import asyncrl
from asyncrl.algos import DQN


class Film(gym.Env):
    """Every frame is new. Episodes take 2 to 7 steps, and the even ones terminate. With `reuses`, it has one array."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def __init__(self, reuses=False):
        self.reuses = reuses

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.t = self.np_random.integers(2, 8), 0
        self.frame = self.np_random.random(2, np.float32)
        return self.frame, {}

    def step(self, action):
        self.t += 1
        self.frame = self.np_random.random(2, np.float32, out=self.frame if self.reuses else None)
        over = self.t == self.length
        return self.frame, 0.0, over and self.t % 2 == 0, over and self.t % 2 == 1, {}


class Witness(gym.Wrapper):
    """Notes each transition as the learner gets it. The hook on `step` hides it from the search for a stack."""

    def __init__(self, env, seen):
        super().__init__(env)
        self.reset, self.step, self.seen = self.noted_reset, self.noted_step, seen

    def noted_reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def noted_step(self, action):
        obs, *others = self.env.step(action)
        self.seen[self.obs.tobytes()], self.obs = obs.tobytes(), obs
        return obs, *others


def stacked(**options):
    return FrameStackObservation(Film(), 3, **options)


ENVS = {
    "padded with the first": (stacked, 3),
    "padded with zeros": (lambda: stacked(padding_type="zero"), 3),
    "padded with a frame": (lambda: stacked(padding_type=np.float32([0.25, 0.5])), 3),
    "under passive wrappers": (lambda: wrappers.ClipReward(wrappers.TimeLimit(stacked(), 4), 0, 1), 3),
    "reused array": (lambda: FrameStackObservation(Film(reuses=True), 3), 1),
    "normalised outside": (lambda: wrappers.NormalizeObservation(stacked()), 1),
    "skipped outside": (lambda: wrappers.MaxAndSkipObservation(stacked(), 2), 1),
    "reversed outside": (lambda: wrappers.TransformObservation(stacked(), lambda x: x[::-1].copy(), None), 1),
}


@pytest.mark.parametrize(("name", "batched"), [*((name, False) for name in ENVS), ("padded with zeros", True)])
def test_replayed_stacks_are_those_that_the_env_gave(name, batched):
    class Checked(DQN):
        def learn(self, batch):
            stacks.add(self.context.placement.frame_stack)
            for sample in self.replay.batches():
                rows = zip(sample.obs[0].numpy(), sample.next_obs[0].numpy(), sample.discounts, strict=True)
                matches.extend(seen[obs.tobytes()] == after.tobytes() for obs, after, goes_on in rows if goes_on)

    def one():
        return Witness(make(), seen)

    (make, frames), seen, stacks, matches = ENVS[name], {}, set(), []
    env = (lambda num_envs: SyncVectorEnv([one] * num_envs)) if batched else one
    settings = {"batched": batched, "num_envs": 3, "n_step": 1, "replay_start": 40, "replay_size": 100}
    with pytest.warns(RuntimeWarning, match="no update"):
        asyncrl.run(env, algo=Checked, steps=300, seed=0, workers=0, settings=settings)
    assert stacks == {frames} and len(matches) > 500 and all(matches)
