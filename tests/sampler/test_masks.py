"""With no settings, a run obeys whatever mask its env offers. Each env here raises at an illegal action."""

import shutil
from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import FilterObservation, FlattenObservation, FrameStackObservation, TransformAction
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper
from pettingzoo.utils.conversions import parallel_to_aec
from support import ROOT

import asyncrl

PLAIN = spaces.Box(0, 1, (1,))
WITH_MASK = spaces.Dict(seen=PLAIN, action_mask=spaces.MultiBinary(4))


class Doors(gym.Env):
    """From step `since` of an episode of 8, two doors of four are locked, and the mask that says so is at `place`."""

    action_space = spaces.Discrete(4)

    def __init__(self, place, since=0, name="action_mask", raises=True):
        self.place, self.since, self.name, self.raises = place, since, name, raises
        self.observation_space = WITH_MASK if place == "obs" else PLAIN
        if place == "method":
            self.action_masks = lambda: self.mask

    def show(self):
        is_masked = self.t >= self.since
        self.mask = self.np_random.permutation(np.int8([1, 1, 0, 0])) if is_masked else np.ones(4, np.int8)
        seen = np.zeros(1, np.float32)
        obs = {"seen": seen, "action_mask": self.mask} if self.place == "obs" else seen
        return obs, {self.name: self.mask} if self.place == "info" and is_masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        illegal = not self.mask[action]
        assert not (illegal and self.raises), "illegal action"
        self.t += 1
        obs, info = self.show()
        return obs, float(illegal), False, self.t == 8, info


class Corridors(ParallelEnv):
    """Each agent has its own Doors."""

    metadata: ClassVar = {}
    render_mode = None

    def __init__(self, *doors):
        self.doors = {f"agent_{number}": make() for number, make in enumerate(doors)}
        self.possible_agents = list(self.doors)

    def observation_space(self, agent):
        return self.doors[agent].observation_space

    def action_space(self, agent):
        return Doors.action_space

    def by_agent(self, results):
        return tuple(dict(zip(self.doors, column, strict=True)) for column in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        self.agents = list(self.doors)
        return self.by_agent(each.reset(seed=seed) for each in self.doors.values())

    def step(self, actions):
        results = self.by_agent(each.step(actions[agent]) for agent, each in self.doors.items())
        self.agents = [agent for agent in self.agents if not results[3][agent]]
        return results


class MaskFor(Corridors):
    def action_mask(self, agent):
        return self.doors[agent].mask


class AllMasks(Corridors):
    def action_masks(self):
        return {agent: each.mask for agent, each in self.doors.items()}


class Blinkered(BaseParallelWrapper):
    def observation_space(self, agent):
        return PLAIN

    def reset(self, seed=None, options=None):
        obs, infos = self.env.reset(seed=seed)
        return {agent: each["seen"] for agent, each in obs.items()}, infos

    def step(self, actions):
        obs, *others = self.env.step(actions)
        return {agent: each["seen"] for agent, each in obs.items()}, *others


class BlinkeredTurns(BaseWrapper):
    def observation_space(self, agent):
        return PLAIN

    def observe(self, agent):
        return self.env.observe(agent)["seen"]


def batch(make, kind=SyncVectorEnv, wrapper=gym.vector.VectorWrapper, **options):
    return lambda num_envs: wrapper(kind([make] * num_envs, **options))


def train(env, settings=None, **options):
    is_batch = "num_envs" in getattr(getattr(env, "__code__", None), "co_varnames", ())
    settings = {"num_envs": 4, "rollout": 8, "batched": is_batch} | (settings or {})
    return asyncrl.run(env, settings=settings, **{"steps": 160, "seed": 0, "workers": 0} | options)


IN_OBS, IN_INFO, BY_METHOD, NOWHERE = (partial(Doors, place) for place in ("obs", "info", "method", ""))
LATE = partial(Doors, "info", since=2)
OBS, INFO, METHOD = "obs:action_mask", "info:action_mask", "method:action_masks"
OFFERS = {
    "obs": (IN_OBS, OBS),
    "info": (IN_INFO, INFO),
    "info, plural": (partial(IN_INFO, name="action_masks"), "info:action_masks"),
    "method": (lambda: gym.Wrapper(BY_METHOD()), METHOD),
    "late": (LATE, INFO),
    "flattened": (lambda: FlattenObservation(IN_OBS()), METHOD),
    "dropped": (lambda: FilterObservation(IN_OBS(), ["seen"]), METHOD),
    "stacked": (lambda: FrameStackObservation(IN_OBS(), 2), METHOD),
    "batch, obs": (batch(IN_OBS), OBS),
    "batch, late": (batch(LATE, autoreset_mode="SameStep"), INFO),
    "batch, late, next step": (batch(LATE), INFO),
    "batch, method": (batch(BY_METHOD, autoreset_mode="Disabled"), METHOD),
    "batch of processes": (batch(BY_METHOD, AsyncVectorEnv), METHOD),
    "batch of flattened": (batch(lambda: FlattenObservation(IN_OBS())), METHOD),
    "flattened batch": (batch(IN_OBS, wrapper=gym.wrappers.vector.FlattenObservation), METHOD),
    "game, late": (partial(Corridors, LATE, partial(Doors, "info", since=6)), INFO),
    "game, method": (partial(MaskFor, NOWHERE, NOWHERE), "method:action_mask"),
    "game, method for all": (partial(AllMasks, NOWHERE, NOWHERE), METHOD),
    "game, dropped": (lambda: Blinkered(Corridors(IN_OBS, IN_OBS)), METHOD),
    "game, two roles": (partial(Corridors, IN_OBS, LATE), INFO),
    "turns, late": (lambda: parallel_to_aec(Corridors(LATE, LATE)), INFO),
    "turns, dropped": (lambda: BlinkeredTurns(parallel_to_aec(Corridors(IN_OBS, IN_OBS))), METHOD),
}


@pytest.mark.parametrize("offer", OFFERS)
def test_an_offered_mask_is_obeyed_in_training_and_evaluation(offer, tmp_path):
    env, source = OFFERS[offer]
    assert train(env, out=tmp_path).settings["mask"] == source
    assert asyncrl.evaluate(tmp_path, env=env, episodes=4, deterministic=False)["mean_length"] == 8


@pytest.mark.parametrize(("algo", "settings"), [("dqn", {"replay_start": 64}), ("a3c", {})])
def test_a_late_mask_reaches_workers_and_a_resumed_run(algo, settings, tmp_path):
    train(LATE, settings, algo=algo, workers=2, out=tmp_path)
    assert asyncrl.run(LATE, resume=tmp_path, steps=600).steps >= 600


def test_a_policy_reads_a_mask_in_its_observation_and_asks_for_any_other():
    obs = {"seen": np.zeros((4, 1)), "action_mask": np.eye(4)}
    assert train(IN_OBS).policy.act(obs, deterministic=False)[0].tolist() == [0, 1, 2, 3]
    policy = train(IN_INFO).policy
    assert policy.act(obs["seen"], mask=np.eye(4))[0].tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="pass mask="):
        policy.act(obs["seen"])


def test_taxis_method_which_takes_a_state_is_passed_over_for_its_info():
    assert train("Taxi", steps=1).settings["mask"] == INFO


@pytest.mark.parametrize("place", ["obs", "info", "method"])
@pytest.mark.parametrize("is_game", [False, True])
def test_mask_none_leaves_every_action_open(place, is_game, tmp_path):
    doors = partial(Doors, place, raises=False)
    env = partial(MaskFor, doors, doors) if is_game else doors
    result = train(env, {"mask": "none"}, out=tmp_path)
    assert result.mean_return > 2 and not result.policy.mask_source
    assert asyncrl.evaluate(tmp_path, env=env, episodes=8, deterministic=False)["mean_return"] > 2


def test_weights_that_had_no_mask_can_start_a_run_that_names_one():
    policy = train(partial(NOWHERE, raises=False)).policy
    assert train(partial(Doors, "info", since=7), {"mask": INFO}, init=policy).policy.mask_source == INFO


@pytest.mark.parametrize("env", [partial(Doors, "info", since=7), batch(partial(Doors, "info", since=7))])
def test_a_mask_that_comes_later_still_is_refused_before_an_illegal_action_and_obeyed_once_named(env):
    with pytest.raises(asyncrl.WorkerError, match=f"lacked when the run began. Start a run with mask={INFO}"):
        train(env)
    assert train(env, {"mask": INFO}).steps >= 160


class Additive(gym.Wrapper):
    def action_masks(self):
        return np.where(self.unwrapped.mask, 0, -np.inf)


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (lambda: TransformAction(IN_INFO(), int, spaces.Discrete(3)), "4 entries for 3 actions"),
        (lambda: TransformAction(IN_OBS(), np.argmax, spaces.Box(0, 1, (4,))), "cannot be masked"),
        (lambda: TransformAction(IN_INFO(), np.argmax, spaces.Box(0, 1, (4,))), "but Box actions"),
        (lambda: Additive(NOWHERE()), "must be 1 for a legal action"),
    ],
)
def test_a_mask_that_cannot_be_used_is_refused(env, cause):
    with pytest.raises(asyncrl.WorkerError, match=f"{cause}.* set mask=none"):
        train(env)


def test_an_older_run_that_had_no_mask_still_has_none(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1-more/taxi-sarsa-mask", tmp_path / "run")
    saved = torch.load(folder / "latest.pt")
    torch.save(saved | {"settings": saved["settings"] | {"mask": ""}}, folder / "latest.pt")
    (folder / "settings.toml").write_text((folder / "settings.toml").read_text().replace(INFO, ""))
    scores = asyncrl.evaluate(folder, checkpoint="latest", episodes=1, deterministic=False, workers=0)
    assert scores["mean_return"] < -200  # Each of the 200 steps costs 1, unless it is illegal.
    result = asyncrl.run(resume=folder, steps=saved["monitor"]["steps"] + 1, workers=0)
    assert result.settings["mask"] == result.policy.mask_source == ""


def test_a_named_mask_that_never_comes_is_refused():
    with pytest.raises(ValueError, match="no info had one"):
        train(partial(Doors, "info", name="legal", raises=False), {"mask": INFO})
