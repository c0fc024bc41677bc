"""A run that starts from a policy keeps that policy's inputs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from parts import algorithm

import asyncrl

SMALL = {"num_envs": 2, "rollout": 32, "hidden": (16,)}


class Noise(gym.Env):
    """Its second number is always 0, unless there is an offset."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, offset=0.0):
        self.offset = offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([1, self.offset] * self.np_random.normal(self.offset, size=2)), {}

    def step(self, action):
        return self.reset()[0], float(action[0]), False, False, {}


def inputs(policy):
    return policy.inputs([torch.tensor([[0.0, 0.0], [1.0, 1.0], [-2.0, 0.5]])])


@pytest.fixture(scope="module")
def starts():
    return {
        algo: asyncrl.run(Noise, algo=algo, steps=64, workers=0, seed=1, settings=SMALL).policy
        for algo in ("sac", "ppo", "a3c")
    }


def continued(starts, algo, workers=0, **settings):
    options = {"steps": 512, "seed": 1, "settings": SMALL | settings, "env_kwargs": {"offset": 2.0}}
    return asyncrl.run(Noise, algo=algo, init=starts[algo], workers=workers, **options).policy


@pytest.mark.parametrize(
    ("algo", "settings"),
    [("sac", {}), ("ppo", {"lr": 0, "workers": 2, "learners": 2}), ("a3c", {"lr": 0, "workers": 1})],
)
def test_the_inputs_stand_still_until_an_update_changes_the_policy(starts, algo, settings):
    assert torch.equal(inputs(continued(starts, algo, **settings)), inputs(starts[algo]))


def test_they_then_follow_the_new_env_slowly(starts):
    moved = (inputs(continued(starts, "ppo")) - inputs(starts["ppo"])).abs()
    assert moved.min() > 0 and moved.max() < 0.02


def test_settled_statistics_give_an_images_shift_and_scale_again():
    (normalizer,) = algorithm("ppo", gym.spaces.Box(0, 255, (8, 8), np.uint8), normalize_obs=True).policy.encoder.inputs
    x = torch.randint(256, (9, 8, 8), dtype=torch.uint8).triu()
    normalizer.merge(normalizer.moments(x, None))
    before = normalizer(x)
    normalizer.settle()
    normalizer.refresh()
    torch.testing.assert_close(normalizer(x), before)
