from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from support import wait_until
from toys import Counter, Quiz

from asyncrl import SharedArrays, collect, make_vec


@given(
    episodes=st.lists(
        st.tuples(st.integers(1, 6), st.sampled_from(["terminated", "truncated", "both"])), min_size=1, max_size=7
    ),
    workers=st.sampled_from([0, 0, 1, 2, 3]),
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
        source = collect(envs, act, length=length, gamma=0.5, stateful=True, next_obs=length % 2)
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
            assert rollout.present.all()
            assert (rollout.next_obs == np.add(obs[:-1], [0, 1])).all() if length % 2 else rollout.next_obs is None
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


def test_records_lose_nothing_and_are_never_broadcast():
    def rollout(env, *results):
        with make_vec(env, num_envs=2, workers=0) as envs:
            source = iter(results)
            return next(collect(envs, lambda obs: next(source), length=len(results)))

    whole, part = np.zeros((2, 1), int), np.full((2, 1), 0.75)
    got = rollout("Pendulum-v1", (whole, {"value": whole}), (part, {"value": part}))
    assert (got.actions.dtype, got.actions[1, 0], got.extras["value"][1, 0]) == (np.float32, 0.75, 0.75)
    with pytest.raises(ValueError, match=r"'h' had shape \(3,\), and now have \(1,\)"):
        rollout("Pendulum-v1", (part, {"h": np.zeros((2, 3))}), (part, {"h": part}))
    with pytest.raises(ValueError, match="do not fit its declared int64"):
        rollout(Counter, (part[:, 0], {}))
    with pytest.raises(ValueError, match="beyond float32"):
        rollout(lambda: gym.wrappers.TransformReward(Counter(), lambda reward: 1e300), (whole[:, 0], {}))


class Narrated(gym.Wrapper):
    """Counter, with its step as text too. Its info has a cost on odd steps, whole at first."""

    def __init__(self):
        super().__init__(Counter(3, "truncated"))
        self.observation_space = spaces.Tuple((spaces.Text(9), self.env.observation_space))

    def reset(self, **kwargs):
        return ("step0", self.env.reset(**kwargs)[0]), {"cost": -1}

    def step(self, action):
        obs, *outcome, _ = self.env.step(action)
        return (f"step{obs[1]:.0f}", obs), *outcome, {1: {"cost": 1}, 2: {}, 3: {"cost": 1.5}}[int(obs[1])]


def test_a_rollout_carries_text_and_chosen_infos():
    def act(obs):
        assert obs[0] == tuple(f"step{step:.0f}" for step in obs[1][:, 1])
        return np.zeros(len(obs[0]), int), {}

    with make_vec(Narrated, num_envs=3, workers=2) as envs:
        envs.reset(seed=0)
        envs.send([0] * 3)
        rollout = next(collect(envs, act, length=4, info_keys=["cost"]))
    assert rollout.obs[0].T.tolist() == [["step1", "step2", "step0", "step1"]] * 3
    assert (rollout.final_obs[0].tolist(), rollout.last_obs[0].tolist()) == (["step3"] * 3, ["step2"] * 3)
    assert rollout.infos["cost"].T.tolist() == [[0, 1.5, 1, 0]] * 3
    assert rollout.infos["_cost"].T.tolist() == [[False, True, True, False]] * 3


@pytest.mark.parametrize(
    "inner", [lambda: make_vec(Counter, num_envs=2, workers=0), lambda: SyncVectorEnv([Counter] * 2)]
)
@pytest.mark.parametrize("between", ["nothing", "reset", "step", "collect"])
def test_a_wrapped_env_that_was_used_between_two_rollouts_gives_only_real_transitions(inner, between):
    def rollouts():
        return collect(envs, lambda obs: (np.zeros(len(obs), int), {}), length=3, next_obs=True)

    envs = gym.wrappers.vector.ClipReward(inner(), -1, 1)
    first = rollouts()
    next(first)
    uses = {"reset": envs.reset, "step": lambda: envs.step(np.zeros(2, int)), "collect": lambda: next(rollouts())}
    uses.get(between, list)()
    rollout = next(first)
    assert ((rollout.next_obs - rollout.obs)[rollout.present] == [0, 1]).all()
    assert rollout.first[0].tolist() == [between != "nothing"] * 2
