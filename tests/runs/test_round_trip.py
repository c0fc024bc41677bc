"""Whatever trains can be saved, resumed and scored as it was trained."""

import copy
import enum
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stepping import assert_same
from support import TOYS
from toys import Counter, Echo

import asyncrl
from asyncrl.runs.toml import read_settings
from asyncrl.sampler.factories import load_object

TINY = {"num_envs": 2, "rollout": 4, "hidden": 4}
Sensor, Level = enum.StrEnum("Sensor", "heat flow"), enum.IntEnum("Level", "low high", start=7)
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
BOUNDS = [(0, 1, "bool"), (0, 255, "u1"), (-5, 5, "i2"), (0, 2**40, "u8"), (-1, 1, "f2"), (2e6, 5e6, "f4")]
BOUNDS += [(20, np.inf, "f4"), (-np.inf, np.inf, "f8"), (0.1, 0.1 + 1e-9, "f8")]
leaves = st.one_of(
    st.builds(lambda shape, box: spaces.Box(*box[:2], shape, box[2]), shapes, st.sampled_from(BOUNDS)),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(0, 5), dtype=st.sampled_from(["i1", "u4", "u8"])),
    st.builds(lambda shape: spaces.MultiDiscrete(np.full(shape, 3), start=np.full(shape, -1)), shapes.filter(len)),
    st.builds(spaces.MultiBinary, shapes.filter(len)),
)
keys = st.sampled_from(["b", "a.b", np.str_("c"), np.int64(3), Sensor.heat, Level.low])


def nested(parts):
    pairs = st.lists(st.tuples(keys, parts), min_size=1, max_size=3, unique_by=lambda pair: repr(pair[0]))
    return parts | st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple) | pairs.map(spaces.Dict)


any_space = nested(nested(leaves))


class Anything(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = copy.deepcopy(observations), actions

    def reset(self, *, seed=None, options=None):
        self.t = 0
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return self.observation_space.sample(), 1.0, False, self.t == 3, {}


@settings(max_examples=60)
@given(observations=any_space, actions=any_space, algo=st.sampled_from(["ppo", "a3c"]), lstm=st.sampled_from([0, 2]))
def test_any_spaces_train_load_evaluate_and_resume(observations, actions, algo, lstm):
    make = partial(Anything, observations, actions)
    with tempfile.TemporaryDirectory() as out:
        result = asyncrl.run(make, algo=algo, steps=16, workers=0, settings={**TINY, "lstm": lstm}, out=out)
        obs = make().reset()[0]
        action = asyncrl.load(out, checkpoint="latest").act(obs, deterministic=True)[0]
        assert actions.contains(action)
        np.testing.assert_equal(action, result.policy.act(obs, deterministic=True)[0])
        assert asyncrl.evaluate(out, env=make, episodes=2, deterministic=False)["returns"] == [3, 3]
        assert asyncrl.run(make, resume=out, steps=24).steps == 24


def test_a_key_that_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    observations = spaces.Dict([(enum.Enum("Plain", "one").one, spaces.Discrete(2))])
    with pytest.raises(ValueError, match=r"Plain\.one.*cannot be saved"):
        asyncrl.run(partial(Anything, observations, spaces.Discrete(2)), workers=0, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_env_arguments_come_back_exactly_from_the_checkpoint_and_from_the_settings(tmp_path):
    kwargs = {
        "plain": [None, True, -(2**70), float("inf"), 'é\n"\x7f\ud800', b"\0", 1j, (1, [2, ()]), {3}, range(4)],
        "numpy": [np.float32(0.1), np.bool_(True), np.str_("a"), np.eye(2, dtype="i1"), np.zeros((0, 2)), np.uint8],
        "tables": {"$tuple": 1, "nested": {4: None, "a b": {}}},
        "path": Path("a/b"),
    }
    name = f"{TOYS}:Echo"
    asyncrl.run(name, steps=1, workers=0, env_kwargs=kwargs, settings=TINY, out=tmp_path)
    for again in (
        lambda: asyncrl.evaluate(tmp_path, episodes=1),
        lambda: asyncrl.run(resume=tmp_path, steps=9),
        lambda: asyncrl.run(settings=read_settings(tmp_path / "settings.toml")),
    ):
        load_object(name).given = None
        again()
        assert_same(load_object(name).given, kwargs)


def test_an_env_argument_that_cannot_be_kept_is_named_and_never_dropped(tmp_path):
    asyncrl.run(f"{TOYS}:Echo", steps=1, workers=0, env_kwargs={"hook": [print], "n": 2}, out=tmp_path)
    for again in (partial(asyncrl.evaluate, tmp_path), partial(asyncrl.run, resume=tmp_path)):
        for env in (None, Echo, lambda **kwargs: Echo(**kwargs)):
            with pytest.raises(ValueError, match="did not keep its env's hook"):
                again(env=env)
    with pytest.raises(ValueError, match="did not keep its env's hook"):
        asyncrl.run(settings=read_settings(tmp_path / "settings.toml"))
    asyncrl.evaluate(tmp_path, env=Echo, episodes=1, env_kwargs={"hook": len})
    assert Echo.given == {"hook": len, "n": 2}


def test_an_edit_to_the_settings_is_taken_by_a_resume_or_refused(tmp_path, told):
    def edit(old, new):
        path.write_text(path.read_text().replace(old, new))

    path = tmp_path / "settings.toml"
    asyncrl.run(f"{TOYS}:Counter", steps=8, workers=0, env_kwargs={"length": 2}, settings=TINY, out=tmp_path)
    for old, new in (("steps = 8\n", "steps = 800\n"), ('"length" = 2', '"length" = 4'), ("clip = 0.2", "clip = 0.1")):
        edit(old, new)
    result = asyncrl.run(resume=tmp_path, settings={"clip": 0.3})
    assert (result.steps, result.metrics["mean_length"], result.settings["clip"]) == (800, 4, 0.3)
    assert "has been edited; taking its steps, env_kwargs, clip" in told.text
    edit("hidden = [4]", "hidden = [5]")
    with pytest.raises(ValueError, match=r"hidden is \(4,\) in the checkpoint"):
        asyncrl.run(resume=tmp_path)


@pytest.mark.parametrize(("algo", "num_envs"), [("ppo", 2), ("a3c", 1)])
def test_evaluation_puts_no_more_envs_in_a_process_than_training_did(tmp_path, algo, num_envs):
    options = {"settings": {"num_envs": num_envs, "eval_episodes": 4, "log_seconds": 0.05}, "out": tmp_path}
    asyncrl.run(f"{TOYS}:Lone", algo=algo, workers=2, steps=10**9, callback=lambda row: "eval_return" in row, **options)
    assert asyncrl.evaluate(tmp_path, episodes=5)["episodes"] == 5


def test_an_endless_episode_is_cut_and_counted(tmp_path):
    asyncrl.run(Counter, steps=1, workers=0, out=tmp_path)
    seen, envs = [], [partial(Counter, 10**9), partial(Counter, 3)]
    scores = asyncrl.evaluate(tmp_path, env=envs, episodes=4, max_episode_steps=50, callback=seen.append)
    assert (scores["cut"], scores["mean_length"], seen[-1]) == (2, 26.5, {"episodes": 2, "steps": 4 * 49})


@pytest.mark.parametrize(
    ("observations", "actions", "which"),
    [
        (spaces.Discrete(3, start=1), spaces.Box(0, 1, (1,)), "observations"),
        (spaces.Discrete(3), spaces.Box(0, 2, (1,)), "actions"),
        (spaces.Discrete(3), spaces.Box(0, 1, (1,), int), "actions"),
    ],
)
def test_evaluation_refuses_spaces_that_mean_something_else(tmp_path, observations, actions, which):
    asyncrl.run(partial(Anything, spaces.Discrete(3), spaces.Box(0, 1, (1,))), steps=1, workers=0, out=tmp_path)
    with pytest.raises(ValueError, match=f"the env's {which} are"):
        asyncrl.evaluate(tmp_path, env=partial(Anything, observations, actions))
    with pytest.raises(ValueError, match="whole numbers from 0 to 2"):
        asyncrl.load(tmp_path).act(3)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(("env", "algo"), [("CartPole-v1", "dqn"), ("Pendulum-v1", "sac")])
def test_a_replay_memory_can_be_kept_for_a_resume(tmp_path, env, algo, keep):
    replay = {"save_replay": keep, "replay_start": 400, "replay_ratio": 4, "batch_size": 8, "replay_size": 600}
    asyncrl.run(env, algo=algo, steps=800, workers=0, settings=TINY | replay, out=tmp_path)
    assert (tmp_path / "replay.pt").exists() == keep
    assert (asyncrl.run(resume=tmp_path, steps=816).metrics["q_loss"] is not None) == keep
    if keep:
        assert torch.load(tmp_path / "replay.pt")[0]["counts"][1] == 816
        torch.save(2 * torch.load(tmp_path / "replay.pt"), tmp_path / "replay.pt")
        with pytest.raises(ValueError, match=r"replay\.pt does not fit"):
            asyncrl.run(resume=tmp_path, steps=900)


@pytest.mark.parametrize(("env", "algo"), [("Pendulum-v1", "sac"), ("CartPole-v1", "pqn"), ("CartPole-v1", "dqn")])
def test_a_policy_exports_with_any_batch_size(env, algo):
    policy = asyncrl.run(env, algo=algo, steps=8, workers=0, settings=TINY).policy
    obs = torch.randn(9, *gym.make(env).observation_space.shape)
    exported = torch.export.export(policy, (obs[:4],), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()
    np.testing.assert_allclose(exported(obs).detach(), policy.act(obs)[0], rtol=1e-5)


def test_an_image_whose_channels_could_be_either_way_is_named_unless_they_are_set():
    make = partial(Anything, spaces.Box(0, 1, (9, 10, 12)), spaces.Discrete(2))
    with pytest.warns(UserWarning, match=r"\(9, 10, 12\) does not tell where"):
        guessed = asyncrl.run(make, steps=1, workers=0).policy
    told = asyncrl.run(make, steps=1, workers=0, settings={"channels": "last"}).policy
    assert [policy.encoder.cnns["0"].layer0.in_channels for policy in (guessed, told)] == [9, 12]
