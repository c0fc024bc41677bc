"""Batched envs that write straight into the shared memory, as the example in C does."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from support import ROOT

import asyncrl
from asyncrl.sampler.factories import load_object


@pytest.fixture(scope="module")
def kinds():
    """The second is the same env behind a wrapper, whose results are therefore copied."""
    in_place = partial(load_object(f"{ROOT}/examples/c_cartpole.py:CartPoles"), time_limit=15)
    return in_place, lambda num_envs: gym.vector.VectorWrapper(in_place(num_envs))


def leaning(obs):
    return (obs[:, 2] > 0).astype(np.int32)


def test_the_example_moves_as_gymnasiums_cartpole_does(kinds):
    envs, reference = kinds[0](1, time_limit=500), gym.make("CartPole-v1").unwrapped
    obs, _ = envs.reset(seed=0)
    reference.reset()
    reference.state, over = obs[0].astype(float), False
    while not over:
        expected, _, over, *_ = reference.step(1)
        obs, _, terminated, _, info = envs.step([1])
        np.testing.assert_allclose(info["final_obs"][0] if over else obs[0], expected, atol=1e-4)
        assert terminated[0] == over


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rollout_is_that_of_an_env_that_is_copied(kinds, workers):
    def rollouts(kind):
        with asyncrl.make_vec(kind, num_envs=6, workers=workers, batched=True) as envs:
            source = asyncrl.collect(envs, lambda obs: (leaning(obs), {}), length=20, seed=1, next_obs=True)
            return [vars(next(source)) for _ in range(2)]

    found, expected = map(rollouts, kinds)
    assert expected[0]["truncated"].any()
    np.testing.assert_equal(found, expected)


def test_steps_partial_resets_and_half_batches_are_those_of_an_env_that_is_copied(kinds):
    def history(kind, batch_size):
        with asyncrl.make_vec(kind, num_envs=6, workers=2, batched=True, batch_size=batch_size) as envs:
            if batch_size == 6:
                seen = [envs.reset(seed=1)]
                for t in range(20):
                    seen.append(envs.step(leaning(seen[-1][0]))[:4])
                    if t == 7:
                        seen.append(envs.reset(options={"reset_mask": np.arange(6) % 2 == 0}))
                return seen
            envs.async_reset(seed=1)
            halves = {0: [], 3: []}
            while min(map(len, halves.values())) < 20:
                *results, _, ids = envs.recv()
                halves[ids[0]].append(results)
                envs.send(leaning(results[0]), ids)
            return [half[:20] for half in halves.values()]

    for batch_size in (6, 3):
        np.testing.assert_equal(history(kinds[0], batch_size), history(kinds[1], batch_size))


def test_the_env_is_given_the_memory_that_the_caller_reads(kinds):
    with asyncrl.make_vec(kinds[0], num_envs=4, workers=0, batched=True, copy=False) as envs:
        envs.reset(seed=1)
        obs = envs.step(np.zeros(4, int))[0]
        assert np.shares_memory(obs, envs.get_attr("obs")[0])
