"""`collect` with envs that each go at their own pace."""

from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from slow_envs import Clock, Paid, assert_consecutive, assert_transitions
from toy_games import Counters

import asyncrl


def act(obs, slots, first):
    assert np.array_equal(first, obs[:, 2] == 0)
    return (obs[:, 1] + obs[:, 2]).astype(int) % 3, {"slot": slots}


@pytest.mark.parametrize("workers", [0, 2, 5])
def test_every_transition_comes_once_and_in_order_with_its_slot(workers):
    makers = [partial(Clock, seconds) for seconds in (0.0001, 0.0001, 0.0005, 0.001, 0.003)]
    with asyncrl.make_vec(makers, workers=workers) as envs:
        options = {"stateful": True, "next_obs": True, "info_keys": ["pair"]}
        rollouts = list(islice(asyncrl.collect(envs, act, length=4, pace="own", **options), 30))
        lives = np.array(envs.call("life"))
    steps = []
    for each in rollouts:
        assert each.obs.shape == (4, 5, 4) and (each.extras["slot"] == each.slots).all()
        assert (each.obs[..., 0] == lives[each.slots]).all()
        by_column = (each.obs, each.actions, each.rewards, each.next_obs, each.terminated)
        steps += assert_transitions(*(np.concatenate(x.swapaxes(0, 1)) for x in by_column))
        ended = each.terminated | each.truncated
        assert np.array_equal(each.final_obs, each.next_obs[each.truncated]) and len(each.episodes) == ended.sum()
        assert np.array_equal(each.last_obs[~ended[-1]], each.next_obs[-1, ~ended[-1]])
        assert np.array_equal(each.infos["_pair"], ended)
        assert each.infos["pair"][ended].tolist() == each.next_obs[ended][:, 1:3].tolist()
    assert_consecutive(steps)
    assert any(len(set(each.slots)) < 5 for each in rollouts) == (workers > 0)


def test_the_others_go_on_while_one_env_stalls():
    with asyncrl.make_vec(partial(Clock, 0.0001), num_envs=3, workers=3) as envs:
        envs.set_attr("stall", [0, 1000, 0])
        rollouts = list(islice(asyncrl.collect(envs, act, length=4, stateful=True, pace="own"), 10))
        assert {slot for each in rollouts for slot in each.slots} == {0, 2}


def test_fast_envs_give_no_more_of_the_steps_than_a_lead_that_grows_ever_more_slowly():
    with asyncrl.make_vec([partial(Paid, 0), partial(Paid, 0.0005)], workers=2) as envs:
        rollouts = asyncrl.collect(envs, lambda obs: (np.zeros(len(obs), int), {}), length=16, pace="own")
        fast, slow = 16 * np.bincount(np.concatenate([each.slots for each in islice(rollouts, 128)]))
    assert 0 < (fast - slow) / 2 < 160 + 3 * 2048**0.5 + 5 * 16


def test_the_envs_can_be_reset_and_stepped_in_between():
    with asyncrl.make_vec(Clock, num_envs=3, workers=3) as envs:
        rollouts = asyncrl.collect(envs, act, length=4, stateful=True, next_obs=True, pace="own")
        next(rollouts)
        with pytest.raises(gym.error.ResetNeeded):
            envs.step([0, 0, 0])
        envs.reset()
        assert envs.step([1, 1, 1])[1].tolist() == [11] * 3
        for each in islice(rollouts, 5):
            parts = each.obs, each.actions, each.rewards, each.next_obs, each.terminated
            assert_transitions(*map(np.concatenate, parts))


def test_batches_of_unequal_sizes_give_one_part_each():
    with asyncrl.make_vec(Counters, num_envs=5, workers=2, batched=True) as envs:
        rollouts = asyncrl.collect(envs, lambda obs: (np.zeros(len(obs), int), {}), length=3, pace="own")
        assert [each.slots.tolist() for each in islice(rollouts, 4)] == [[0, 1, 2, 3, 4]] * 4


def test_a_pace_that_cannot_be_kept_is_refused():
    envs = gym.make_vec("CartPole-v1", 2)
    with pytest.raises(TypeError, match="only the envs of make_vec"):
        asyncrl.collect(envs, act, pace="own")
    with pytest.raises(ValueError, match="Did you mean 'own'"):
        asyncrl.collect(envs, act, pace="onw")
