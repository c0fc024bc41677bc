"""A setting is obeyed, or refused by name."""

import shutil
import warnings
from functools import partial

import pytest
import torch
from parts import weights
from support import TOYS, as_json
from toys import Counter

import asyncrl
from asyncrl.algos import A3C, DQN, PPO

pytestmark = pytest.mark.filterwarnings("ignore:the setting", "ignore::RuntimeWarning")
SMALL = {"num_envs": 4, "rollout": 8, "hidden": 8, "epochs": 1, "minibatches": 1, "replay_start": 40, "batch_size": 16}


def train(env=Counter, steps=64, workers=0, settings=(), **options):
    return asyncrl.run(env, steps=steps, workers=workers, seed=1, settings=SMALL | dict(settings), **options)


@pytest.mark.parametrize(
    ("presets", "message"),
    [
        ({"continous": {"lr": 0.1}}, "Mine has an unknown preset 'continous'. Did you mean 'continuous'"),
        ({"image": {"rolout": 3}}, "unknown setting 'rolout'"),
        ({"all": {"model": "a.py:b"}}, "a preset cannot give model"),
        ({"vector": {"preset": "paper"}}, "a preset cannot give preset"),
    ],
)
def test_a_preset_that_could_never_apply_is_refused(presets, message):
    with pytest.raises(ValueError, match=message):
        train(algo=type("Mine", (PPO,), {"presets": presets}))


def test_a_presets_wrapper_and_mask_reach_the_envs():
    presets = {"vector": {"wrappers": (f"{TOYS}:Bonus",), "mask": "info:legal"}}
    result = train(f"{TOYS}:Auction", algo=type("Mine", (PPO,), {"presets": presets}))  # An illegal action would raise.
    assert result.mean_return >= 400 and result.policy.mask_source == "info:legal"


def test_horizon_lasts_through_a_resume_beside_a_replay_memory(tmp_path):
    class Both(PPO):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.replay = context.replay()

    train(algo=Both, out=tmp_path)
    assert train(algo=Both, steps=96, resume=tmp_path).metrics["gamma"] < 0.95
