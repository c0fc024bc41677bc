"""examples/stable_baselines.py against Stable-Baselines3's own DummyVecEnv."""

import runpy
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from support import ROOT

AsyncrlVecEnv = runpy.run_path(ROOT / "examples" / "stable_baselines.py")["AsyncrlVecEnv"]


class Walker(gym.Env):
    """Its infos differ in their keys and types from one env to the next, and it reuses its observation."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"
    observation_space, action_space = spaces.Dict(at=spaces.Box(-99, 99, (1,))), spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.total, self.obs = length, 0, {"at": np.zeros(1, np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.obs["at"][0] = 0, self.np_random.random() + (options or {}).get("start", 0)
        return self.obs, {"options": options}

    def step(self, action):
        self.t += 1
        self.obs["at"] += action
        info = {"mixed": 1 if self.length == 2 else 1.5, f"own_{self.length}": "text"}
        return self.obs, 0.5, self.t == self.length != 3, self.t == self.length != 2, info

    def add(self, amount, *, times=1):
        self.total += amount * times
        return self.total

    def render(self):
        return np.full((4, 4, 3), self.length, np.uint8)


def monitored():
    return Monitor(Walker(3))


def use(envs):
    yield envs.seed(5), envs.set_options([{"start": 10}, {}, {"start": 30}]), envs.reset(), list(envs.reset_infos)
    for _ in range(7):
        obs, rewards, dones, infos = envs.step(np.array([1, 0, 1]))
        for info in infos:
            info.get("episode", {}).pop("t", None)
            info.get("terminal_observation", {}).update(at=None)  # DummyVecEnv lets the reset overwrite it.
        yield obs, rewards, rewards.dtype, dones, list(infos), list(envs.reset_infos)
    yield envs.reset(), list(envs.reset_infos)
    yield envs.env_is_wrapped(Monitor), envs.env_is_wrapped(Monitor, 1), envs.has_attr("add"), envs.has_attr("nothing")
    yield envs.env_method("add", 2, times=3, indices=[2, 0]), envs.get_attr("total"), envs.get_attr("length", -1)
    yield envs.set_attr("tag", [1, 2, 3]), envs.set_attr("tag", "own", indices=1), envs.get_attr("tag")
    yield [callable(each) for each in envs.get_attr("add")], envs.get_attr("total")
    yield envs.render_mode, envs.metadata["render_modes"][-1], envs.get_images(), envs.render()
    with pytest.raises(AttributeError):
        envs.get_attr("nothing")


@pytest.mark.parametrize("workers", [0, 2])
def test_every_call_gives_what_dummy_vec_env_gives(workers):
    factories = [partial(Walker, 2), monitored, partial(Walker, 4)]
    with closing(AsyncrlVecEnv(factories, workers=workers)) as ours:
        for got, expected in zip(use(ours), use(DummyVecEnv(factories)), strict=True):
            np.testing.assert_equal(got, expected)
        ours.set_options({"start": 50})
        first = ours.reset()["at"][0]
        infos = [ours.step(np.ones(3, int))[3] for _ in range(2)][-1]
        assert infos[0]["terminal_observation"]["at"] == pytest.approx(first + 2)
