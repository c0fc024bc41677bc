"""make_vec against SyncVectorEnv."""

import collections
import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stepping import assert_same
from toys import Counter

from asyncrl import make_vec
from asyncrl.sampler.layout import describe, to_gymnasium

DTYPES = ["bool", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
leaves = st.one_of(
    st.builds(
        lambda shape, kind: spaces.Box(0, 1 if kind == "bool" else 100, shape, kind), shapes, st.sampled_from(DTYPES)
    ),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-5, 5), dtype=st.sampled_from(["i2", "i8"])),
    st.builds(lambda shape: spaces.MultiDiscrete(np.full(shape, 4), start=np.full(shape, -1)), shapes.filter(len)),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | shapes.filter(lambda shape: len(shape) > 1)),
)


def nested(leaves):
    return st.recursive(
        leaves,
        lambda parts: (
            st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
            | st.dictionaries(st.sampled_from("cab"), parts, min_size=1).map(lambda d: spaces.Dict(list(d.items())))
        ),
        max_leaves=5,
    )


any_space = nested(leaves)
variable_size = st.sampled_from(
    [
        spaces.Text(5),
        spaces.Sequence(spaces.Discrete(3)),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
        spaces.Graph(spaces.Discrete(3), None),
    ]
)
Point = collections.namedtuple("Point", "x y")


class Chatty(gym.Env):
    """Random in everything. Its info has keys that come, go and change type, and it echoes the action."""

    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012
    render_mode = "ansi"
    level = 0

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space

    def info(self):
        roll = self.np_random.random()
        offers = {
            "either": 1 if roll < 0.5 else 1.5,
            "small": np.float32(roll),
            "flag": np.bool_(roll < 0.3),
            "array": np.full((2, 3), roll)[:, ::2],
            "large": np.full(30_000, roll),
            "nested": {"deep": {"n": 3}, "empty": {}} if roll < 0.5 else {"ok": True},
            "other": ["é\ud800", None, Point(1, roll), [1, (2, 3)], {4}][int(roll * 5)],
            7: np.int8(1),
        }
        return {key: value for key, value in offers.items() if self.np_random.random() < 0.3}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {**self.info(), **(options or {})}

    def step(self, action):
        reward, terminated, truncated = self.np_random.random(3)
        info = {**self.info(), "action": [action]}
        return self.observation_space.sample(), reward, terminated < 0.2, truncated < 0.2, info

    def render(self):
        return f"level {self.level}"

    def plus(self, n, *, times):
        return (self.level + n) * times


@settings(max_examples=100)
@given(
    observations=any_space | nested(leaves | variable_size),
    actions=any_space,
    mode=st.sampled_from(AutoresetMode),
    count=st.integers(1, 5),
    workers=st.sampled_from([0, 0, 0, 0, 1, 2, 3]),  # processes are slow to start
    seed=st.integers(0, 1000),
    copied=st.booleans(),
)
def test_equal_to_sync_vector_env(observations, actions, mode, count, workers, seed, copied):
    factories = [partial(Chatty, observations, actions)] * count
    theirs = SyncVectorEnv(factories, autoreset_mode=mode)
    with make_vec(factories, workers=workers, autoreset_mode=mode, copy=copied) as ours:
        for name in ("single_observation_space", "observation_space", "action_space", "metadata", "render_mode"):
            assert getattr(ours, name) == getattr(theirs, name)
        ours.reset_async(seed, {"hint": 1})
        assert_same(ours.reset_wait(), theirs.reset(seed=seed, options={"hint": 1}))
        theirs.action_space.seed(seed)
        for t in range(12):
            action = theirs.action_space.sample()
            expected = theirs.step(action)
            if t % 4 == 1:
                ours.send(action)
                assert_same(ours.recv()[:5], expected)
            elif t % 4 == 2:
                ours.step_async(action)
                assert_same(ours.step_wait(), expected)
            else:
                assert_same(ours.step(action), expected)
            mask = expected[2] | expected[3] if mode is AutoresetMode.DISABLED else np.arange(count) == t % 8
            if mask.any():
                seeds, options = [None if env % 2 else t for env in range(count)], {"reset_mask": mask}
                assert_same(ours.reset(seed=seeds, options=options), theirs.reset(seed=seeds, options=options))


@given(any_space)
def test_a_described_space_can_be_rebuilt(space):
    described = describe(space)
    assert to_gymnasium(described) == space
    assert all(leaf.low.ndim == leaf.high.ndim == 0 for leaf in described.leaves)
    sample = space.sample()
    assert_same(described.nest(described.split(sample, "")), sample)


def test_bounds_that_differ_are_kept():
    for space in (spaces.Box(np.float32([0, -1]), np.inf), spaces.MultiDiscrete([[2, 3]], "u1", start=[[0, 253]])):
        assert to_gymnasium(describe(space)) == space


@pytest.mark.parametrize("workers", [0, 2])
def test_call_get_attr_set_attr_and_render(workers):
    with make_vec(partial(Chatty, spaces.Discrete(2), spaces.Discrete(2)), num_envs=3, workers=workers) as envs:
        envs.reset(seed=4)
        envs.set_attr("level", [1, 2, 3])
        assert envs.call("plus", 1, times=2) == (4, 6, 8)
        assert envs.np_random_seed == (4, 5, 6)
        envs.set_attr("level", "x" * 10**6)
        assert envs.render() == ("level " + "x" * 10**6,) * 3
        with pytest.raises(AttributeError, match="missing"):
            envs.get_attr("missing")
        with pytest.raises(ValueError, match="each of the 3"):
            envs.set_attr("level", [1])
        assert envs.step([0, 0, 0])[0].shape == (3,)


def test_under_vector_wrappers_with_actions_of_another_dtype():
    def wrapped(envs):
        wrappers = gym.wrappers.vector
        return wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(wrappers.NormalizeObservation(envs)))

    ours = wrapped(make_vec("Pendulum-v1", num_envs=5, workers=2))
    theirs = wrapped(gym.make_vec("Pendulum-v1", 5, vectorization_mode="sync"))
    assert_same(ours.reset(seed=1), theirs.reset(seed=1))
    for action in np.random.default_rng(0).normal(size=(210, 5, 1)):
        assert_same(ours.step(action)[:4], theirs.step(action)[:4])
    assert list(ours.return_queue) == list(theirs.return_queue) != []
    ours.close()


def test_a_final_observation_is_copied_before_the_reset():
    with make_vec(partial(Counter, 1), num_envs=2, autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        obs, *_, info = envs.step([0, 0])
        assert (obs[0].tolist(), info["final_obs"][0].tolist()) == ([1, 0], [0, 1])


def refuse(*args, **kwargs):
    raise AssertionError("pickled")


class Unpicklable(gym.Wrapper):
    """Has numeric infos, and makes pickling raise in its process from its first step."""

    def step(self, action):
        pickle.dumps = pickle.loads = refuse
        *result, _ = self.env.step(action)
        return *result, {"n": 1, "nested": {"x": np.float32(2)}, "array": np.ones(50_000)}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_stepping_needs_no_pickle_and_no_pipe(monkeypatch, mode):
    with make_vec(lambda: Unpicklable(Counter(2)), num_envs=4, workers=2, autoreset_mode=mode) as envs:
        envs.reset(seed=0)
        with monkeypatch.context() as patch:
            for name in ("pickle.dumps", "pickle.loads", "multiprocessing.connection.Connection._send"):
                patch.setattr(name, refuse)
            for _ in range(7):
                *_, terminated, _, info = envs.step([1] * 4)
                if mode == "Disabled" and terminated.any():
                    envs.reset(options={"reset_mask": terminated})
        assert info["nested"]["x"].tolist() == [2] * 4
        assert info["array"].sum() == 200_000
