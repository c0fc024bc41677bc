"""A module of the user's gets each part of an observation as what it is."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from parts import algorithm
from support import ROOT
from torch import nn

import asyncrl

SPACE = spaces.Dict(
    ids=spaces.Box(1, 19, (4,), np.int32),
    table=spaces.Box(0, 255, (32, 32), np.int64),
    ram=spaces.Box(0, 255, (16,), np.uint8),
    board=spaces.Box(0, 2, (8, 8), np.uint8),
    keys=spaces.MultiBinary(3),
    day=spaces.Discrete(3, start=4),
    padding=spaces.Box(0, 1, (4,), bool),
    cells=spaces.Box(0, 1, (8, 8, 2), bool),
    view=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    speed=spaces.Box(50, 60, (2,)),
    seed=0,
)


class Tokens(nn.Embedding):
    def forward(self, obs):
        self.seen = obs
        return super().forward(obs["ids"].long() - 1).flatten(1)


def test_only_floats_and_images_are_normalised():
    made = algorithm("ppo", SPACE, model=lambda space: Tokens(19, 2), normalize_obs=True)
    samples = [SPACE.sample() for _ in range(50)]
    raw = {key: torch.tensor(np.array([each[key] for each in samples])) for key in SPACE}
    made.context.networks.update_normalizers(made.context.placement.peers, list(raw.values()), None)
    made.policy.act(raw)
    seen = made.policy.network.seen
    for key in ("view", "speed"):
        assert seen[key].dtype is torch.float32 and seen.pop(key).mean(0).abs().max() < 1e-3
    assert [key for key, x in seen.items() if x.dtype is not torch.int64] == ["padding", "cells"]
    assert seen["cells"].dtype is seen["padding"].dtype is torch.bool
    assert len(seen) == 8 and all((x == raw[key]).all() for key, x in seen.items())


def test_a_model_that_takes_integers_for_floats_is_told_so():
    with pytest.raises(RuntimeError, match=r"call \.float\(\)"):
        algorithm("ppo", SPACE["ids"], model=lambda space: nn.Linear(4, 2))


class Joined(nn.Linear):
    def forward(self, obs):
        return super().forward(torch.cat([obs["ids"], obs["flags"], obs["bits"]], 1))


class Cluttered(gym.Env):
    observation_space = spaces.Dict(
        stack=spaces.Box(0, 255, (2, 8, 8, 1), np.uint8),
        ids=spaces.Box(0, 19, (2,), np.int64),
        flags=spaces.Box(0, 1, (2,), bool),
        bits=spaces.MultiBinary(2),
        mission=spaces.Text(5),
        items=spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("name", "model", "value"), [("built-in", None, 1.814945), ("own-model", lambda space: Joined(6, 4), 1.385722)]
)
def test_a_policy_of_format_2_keeps_its_inputs(name, model, value):
    """It took a stack of frames for a vector, got whole numbers as standardised floats, and saw no text or items."""
    file = ROOT / "tests" / "fixtures" / "format-2-inputs" / f"{name}.pt"
    obs = {"stack": np.full((2, 8, 8, 1), 7, np.uint8), "ids": [3, 17], "flags": [True, False], "bits": [0, 1]}
    settings = {"lr": 0, "num_envs": 2, "rollout": 4}
    policy = asyncrl.load(file, model=model)
    assert policy.value(obs, policy.act(obs)[1]) == pytest.approx(value, abs=1e-5)
    started = asyncrl.run(Cluttered, init=file, model=model, steps=8, workers=0, settings=settings).policy
    assert started.probabilities(obs) == pytest.approx(policy.probabilities(obs), abs=1e-6)
