"""gymnasium's NormalizeObservation and NormalizeReward in a run's envs."""

import os
import socket

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from layouts import SMALL, over_layouts
from toys import Faulty

import asyncrl

pytestmark = pytest.mark.filterwarnings("ignore:the setting")


class Prices(gym.Env):
    """Pays 100 a step for 5 steps. It keeps the prices that it has shown, whose level differs from env to env."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,), np.float64), spaces.Discrete(2)

    def __init__(self):
        self.shown, self.level = [], None

    def show(self):
        self.shown.append(self.level + self.np_random.random(2))
        return self.shown[-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.level = 0, self.level or self.np_random.uniform(1000, 1100)
        return self.show(), {}

    def step(self, action):
        self.t += 1
        return self.show(), 100.0, self.t == 5, False, {}


def as_in_cleanrl(env=Prices):
    env = wrappers.NormalizeObservation(env())
    env = wrappers.TransformObservation(env, lambda obs: obs.clip(-10, 10), env.observation_space)
    return wrappers.ClipReward(wrappers.NormalizeReward(env), -10, 10)


def restored(policy):
    return asyncrl.restore_wrappers(as_in_cleanrl(), policy).get_wrapper_attr("obs_rms")


def train(env=as_in_cleanrl, settings=None, **options):
    return asyncrl.run(env, settings=SMALL | {"workers": 0} | (settings or {}), **{"steps": 120, "seed": 0} | options)


@over_layouts()
def test_every_copy_has_the_statistics_of_all_and_returns_are_the_envs_own(layout):
    def callback(row, run):
        if row["steps"] >= 400:
            copies.extend(run.call("obs_rms"))
            shown.extend(price for prices in run.call("shown") for price in prices)
            return True

    copies, shown = [], []
    result = asyncrl.run(as_in_cleanrl, steps=10**9, seed=0, settings=layout, callback=callback)
    assert result.mean_return == 500
    for ours in [*copies, restored(result.policy)]:
        if layout["algo"] == "a3c":  # Hogwild's workers are each at their own step.
            assert ours.count > 200 and (np.min(shown) < ours.mean).all() and (ours.mean < np.max(shown)).all()
        else:
            assert ours.count == pytest.approx(len(shown), abs=1e-3)
            np.testing.assert_allclose([ours.mean, ours.var], [np.mean(shown, 0), np.var(shown, 0)], rtol=2e-3)


def test_ranks_share_their_statistics():
    def rank_of(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE="2")
        result = train(steps=80)
        return vars(restored(result.policy))

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    first, second = asyncrl.Workers(rank_of, count=2).join()
    np.testing.assert_equal(first, second)
    assert round(first["count"]) == 10 * (1 + 8 + 1)  # Each env has had two resets and eight steps.


def test_a_replaced_worker_gets_the_statistics(tmp_path):
    def make():
        env = wrappers.NormalizeObservation(Faulty("kill", after=30, once=tmp_path / "once"))

        def note(obs):
            with open(tmp_path / f"counts-{os.getpid()}", "a") as file:
                print(env.obs_rms.count, file=file)
            return obs

        return wrappers.TransformObservation(env, note, None)

    train(make, {"workers": 1, "max_restarts": 1}, steps=200)
    firsts = sorted(np.loadtxt(path).flat[0] for path in tmp_path.glob("counts-*"))
    assert firsts[-2] < 2 and firsts[-1] > 120


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_evaluation_is_frozen_and_a_resume_or_a_new_run_goes_on(algo, tmp_path):
    def watched():
        envs.append(as_in_cleanrl())
        return envs[-1]

    envs, settings = [], {"algo": algo, "replay_start": 40}
    trained = restored(train(settings=settings, out=tmp_path / "run").policy)
    asyncrl.save(asyncrl.load(tmp_path / "run", checkpoint="latest"), tmp_path / "policy.pt")
    assert asyncrl.evaluate(tmp_path / "policy.pt", env=watched, episodes=3)["returns"] == [500] * 3
    for env in envs:
        np.testing.assert_equal(vars(env.get_wrapper_attr("obs_rms")), vars(trained))

    resumed = asyncrl.run(as_in_cleanrl, resume=tmp_path / "run", steps=160)
    started = train(settings=settings, init=tmp_path / "policy.pt", seed=1)
    assert restored(resumed.policy).count == pytest.approx(trained.count + 5 * (1 + 8 + 1))
    np.testing.assert_allclose(restored(started.policy).mean, trained.mean, atol=0.01)
    with pytest.raises(ValueError, match="NormalizeObservation wrapper, which this env lacks"):
        asyncrl.evaluate(tmp_path / "run", env=Prices)
    with pytest.raises(ValueError, match="NormalizeObservation wrapper, which this env lacks"):
        train(Prices, settings, init=tmp_path / "run")


class Holder(gym.Env):
    """It is no wrapper, but it plays a wrapped env."""

    def __init__(self):
        self.simulator = as_in_cleanrl()
        self.observation_space, self.action_space = self.simulator.observation_space, self.simulator.action_space

    def reset(self, **options):
        return self.simulator.reset(**options)

    def step(self, action):
        return self.simulator.step(action)


def vector_wrappers(num_envs):
    envs = wrappers.vector.NormalizeObservation(SyncVectorEnv([Prices] * num_envs))
    return wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(envs), -1, 1)


PLACES = {
    "held": (Holder, False),
    "twice": (lambda: wrappers.NormalizeReward(as_in_cleanrl()), False),
    "under a repeat": (lambda: wrappers.MaxAndSkipObservation(as_in_cleanrl(), 2), False),
    "vector": (vector_wrappers, True),
    "in each copy": (lambda num_envs: SyncVectorEnv([as_in_cleanrl] * num_envs, autoreset_mode="SameStep"), True),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_wrappers_are_found_wherever_they_are(place):
    env, batched = PLACES[place]
    result = train(env, {"batched": batched})
    assert result.mean_return == asyncrl.evaluate(result.policy, env=env, episodes=2)["mean_return"] == 500
    assert restored(result.policy).count >= 100 and (restored(result.policy).mean > 1000).all()


def test_statistics_that_the_factory_has_fixed_stay_as_they_are():
    def make():
        env = wrappers.NormalizeObservation(Prices())
        env.obs_rms.mean[:], env.obs_rms.count, env.update_running_mean = len(envs), 50, False
        envs.append(env)
        return env

    envs = []
    train(make)
    assert [env.obs_rms.mean[0] for env in envs] == list(range(6))


def test_wrappers_in_other_processes_are_refused():
    with pytest.raises(asyncrl.WorkerError, match="inside an AsyncVectorEnv"):
        train(lambda num_envs: AsyncVectorEnv([as_in_cleanrl] * num_envs), {"batched": True})
