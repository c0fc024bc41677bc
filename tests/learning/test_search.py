"""`sac` searches for a sparse reward with strong noise, and then goes on with its ordinary noise."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from parts import BOX

import asyncrl
from asyncrl.algos import SAC
from asyncrl.learning.search import LONGEST, STRENGTH, Search

SPELLS = LONGEST ** np.linspace(0, 1, 10**5, endpoint=False) // 1
REPEATS = 1 - 1 / SPELLS.mean()  # The share of steps that keep the function of the step before.


def test_a_step_of_the_noise_is_normal_and_its_function_is_kept_for_log_uniform_spells():
    search, slots, rng = Search(300, [5], 2, 100, seed=0), np.arange(300), np.random.default_rng(0)
    draws = np.stack([search.draw(slots, [rng.normal(50, 9, (300, 5))]) for _ in range(300)])
    assert abs(draws.mean()) < 0.1 and draws.std() == pytest.approx(STRENGTH, rel=0.03)
    blind = Search(300, [10_000], 1, 100, seed=0)  # It does not look at so large a leaf.
    draws = np.stack([blind.draw(slots[::-1], [rng.random((300, 1))])[::-1, 0] for _ in range(LONGEST + 1)])
    first_spells = (np.diff(draws, axis=0) != 0).argmax(0) + 1
    assert np.log(first_spells).mean() == pytest.approx(np.log(SPELLS).mean(), abs=0.3)


def test_the_noise_swings_a_pendulum_up_where_white_noise_of_the_same_strength_does_not():
    def share_at_the_top(changes):
        search, angle, speed, top = Search(200, [3], 1, changes, seed=0), np.zeros(200), np.zeros(200), False
        for _ in range(500):
            torque = np.tanh(STRENGTH ** (not changes) * search.draw(np.arange(200), [obs(angle, speed)])[:, 0])
            speed += 0.04 * (4 * torque - 20 * np.sin(angle) - 0.4 * speed)
            angle += 0.04 * speed
            top |= abs(angle) > 3
        return top.mean()

    def obs(angle, speed):
        return np.stack([np.cos(angle), np.sin(angle), speed], 1)

    assert share_at_the_top(100) > 0.05 and share_at_the_top(0) == 0


class Still(gym.Env):
    """It always shows the same, and reports the share of its actions that repeated the one before."""

    observation_space = action_space = BOX

    def __init__(self, reward=lambda action: 0.0, terminates=False, length=100):
        self.reward, self.terminates, self.length = reward, terminates, length
        self.last = np.zeros(3)

    def reset(self, *, seed=None, options=None):
        self.repeats = []
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.repeats.append(abs(action - self.last).max() < 0.02)
        self.last, ends = action, len(self.repeats) == self.length
        flags = ends and self.terminates, ends and not self.terminates
        return np.zeros(3, np.float32), self.reward(action), *flags, {"repeats": np.mean(self.repeats)}


def searches(env=Still, settings=None, steps=1600, **options):
    """Tell whether the envs' last episodes came from the search."""
    settings = {"workers": 0, "num_envs": 4, "replay_start": 10**4, "hidden": 8, **(settings or {})}
    rows, settings = [], settings | {"info_last": "repeats", "log_steps": 800}
    asyncrl.run(env, steps=steps, seed=1, settings=settings, callback=rows.append, **{"algo": "sac"} | options)
    repeats = rows[-1]["info/repeats"]
    assert repeats < 0.15 or repeats == pytest.approx(REPEATS, abs=0.03)
    return repeats > 0.5


def guided():
    return Still(lambda action: float(action[0]) + np.random.default_rng().random())


@pytest.mark.parametrize("settings", [{}, {"native": False}, {"lstm": 4}, {"pace": "own", "workers": 2}], ids=str)
def test_each_env_keeps_its_own_noise_on_every_path(settings):
    assert searches(settings=settings)


@pytest.mark.parametrize("settings", [{}, {"rollout": 1}, {"learners": 2, "workers": 2}], ids=str)
def test_rewards_that_change_end_the_search(settings):
    assert not searches(guided, settings)


@pytest.mark.parametrize(("reward", "terminates", "goes_on"), [(-1, True, False), (-1, False, True), (0, True, True)])
def test_a_termination_is_a_change_of_reward_to_0(reward, terminates, goes_on):
    assert searches(partial(Still, lambda action: reward, terminates, 4), steps=3200) == goes_on


def test_a_resume_goes_on_as_the_run_was_and_a_warm_start_does_not_search(tmp_path):
    assert searches(out=tmp_path / "lost") and not searches(guided, out=tmp_path / "found")
    assert searches(steps=3200, resume=True, out=tmp_path / "lost")
    assert not searches(steps=3200, resume=True, out=tmp_path / "found")
    assert not searches(init=tmp_path / "lost")


def test_demonstrations_make_a_search_needless():
    class Shown(SAC):
        def __init__(self, config, context):
            super().__init__(config, context)
            obs = [np.zeros((1, 3), np.float32)]
            self.replay.add(obs, obs[0], [1], obs, [True], env_units=False)

    assert not searches(algo=Shown)
