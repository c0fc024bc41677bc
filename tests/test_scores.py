"""A score is of the task and the policy that it names, and a run says why it stopped."""

import os
import signal
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import TOYS, descendants
from toy_games import Counters, Relay
from toys import Auction, Counter

import asyncrl
from asyncrl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the setting")
SMALL = {"num_envs": 4, "rollout": 10, "hidden": 8, "epochs": 1, "minibatches": 1, "log_seconds": 0}


def train(env=Counter, steps=200, workers=0, settings=(), **options):
    return asyncrl.run(env, steps=steps, workers=workers, seed=1, settings=SMALL | dict(settings), **options)


@pytest.mark.parametrize(("algo", "workers"), [("ppo", 0), ("ppo", 2), ("a3c", 0), ("a3c", 2)])
def test_one_value_is_set_as_it_is_in_a_batched_env(algo, workers):
    def look(row, run):
        run.set_attr("level", "hard")
        found.extend(run.call("level"))
        return True

    found = []
    train(Counters, 10**6, workers, {"batched": True}, algo=algo, callback=look)
    assert found and all(type(level) is str for level in found)
