from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import wait_until
from toys import Counter, Quiz

from asyncrl import SharedArrays, collect, make_vec


@given(
    episodes=st.lists(
        st.tuples(st.integers(1, 6), st.sampled_from(["terminated", "truncated", "both"])), min_size=1, max_size=7
    ),
    workers=st.integers(0, 3),
    length=st.integers(1, 9),
    mode=st.sampled_from(["NextStep", "SameStep", "Disabled"]),
)
def test_rollouts_hold_every_transition_and_no_reset(episodes, workers, length, mode):
    def act(obs, env_ids, first):
        assert (first == (obs[:, 1] == 0)).all()
        return (obs[:, 1].astype(int) + env_ids) % 3, {"env": env_ids, "seen": obs}

    lengths, endings = map(np.array, zip(*episodes, strict=True))
    ids = np.arange(len(episodes))
    with make_vec(
        [partial(Counter, *each) for each in episodes], workers=workers, autoreset_mode=mode, copy=False
    ) as envs:
        envs.reset(seed=0)
        source = collect(envs, act, length=length, gamma=0.5, stateful=True)
        for index, rollout in enumerate([next(source) for _ in range(3)]):
            episode, step = divmod(index * length + np.arange(length + 1)[:, None], lengths)
            obs, over = np.stack([episode, step], -1), step[:-1] == lengths - 1
            np.testing.assert_array_equal(np.concatenate([rollout.obs, rollout.last_obs[None]]), obs)
            np.testing.assert_array_equal(rollout.extras["seen"], rollout.obs)
            assert (rollout.extras["env"] == ids).all()
            assert (rollout.actions == (step[:-1] + ids) % 3).all()
            assert (rollout.rewards == rollout.actions).all()
            assert (rollout.first == (step[:-1] == 0)).all()
            assert (rollout.terminated == over & (endings != "truncated")).all()
            assert (rollout.truncated == over & (endings == "truncated")).all()
            assert (rollout.discounts == np.where(rollout.terminated, 0, 0.5)).all()
            np.testing.assert_array_equal(rollout.final_obs, rollout.obs[rollout.truncated] + [0, 1])
            assert len(rollout.episodes) == over.sum()
            for ended in rollout.episodes:
                env = ended["env"]
                assert (ended["length"], ended["return"]) == (lengths[env], ((np.arange(lengths[env]) + env) % 3).sum())
        assert (envs.step(ids * 0)[1] == 0).all()


def test_one_group_steps_while_act_sees_the_other():
    class Reporting(Counter):
        def step(self, action):
            shared.add("steps", 1)
            return super().step(action)

    def act(obs):
        wait_until(lambda: shared["steps"] == sum(calls), 10)  # the other group, with no help from this process
        calls.append(len(obs))
        return np.zeros(len(obs), int), {}

    calls = []
    with SharedArrays({"steps": 0}) as shared, make_vec(Reporting, num_envs=4, workers=1) as envs:
        next(collect(envs, act, length=3))
    assert calls == [2] * 6


def test_nested_observations_and_a_wrong_act():
    with make_vec(partial(Quiz, "dict"), num_envs=4, workers=1) as envs:
        with pytest.raises(TypeError, match=r"\(actions, extras\)"):
            next(collect(envs, lambda obs: np.zeros(2, int)))
        with pytest.raises(ValueError, match=r"extras\['value'\]"):
            next(collect(envs, lambda obs: (np.zeros(2, int), {"value": 0.0})))
        rollout = next(collect(envs, lambda obs: (obs["more"]["cue"] - 1, {}), length=5, seed=1))
    assert rollout.obs["image"].shape == (5, 4, 1, 12, 12)
    assert (rollout.rewards == 1).all()
