"""What a trained policy gives to those who call it."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from parts import algorithm

OBS = np.zeros((4000, 3), np.float32)
MIXED = spaces.Dict(push=spaces.Box(0, 4, (1,)), turn=spaces.Discrete(2))


def giving(outputs, name, actions, **settings):
    """Return a policy whose actor has these outputs for any observation."""
    policy = algorithm(name, actions=actions, **settings).policy.requires_grad_(False)
    policy.actor[-1].weight.zero_()
    policy.actor[-1].bias.copy_(torch.tensor(outputs))
    return policy


@pytest.mark.parametrize("call", ["act", "module"])
def test_probabilities_are_sampled_and_a_box_takes_its_mean(call):
    policy = giving([0.5, 0, math.log(3)], "ppo", MIXED)

    def actions(**how):
        found = policy.act(OBS, **how)[0] if call == "act" else policy(torch.tensor(OBS), **how)
        return np.asarray(found["push"]), np.asarray(found["turn"])

    push, turn = actions()
    assert (push == 3).all() and turn.mean() == pytest.approx(0.75, abs=0.03)
    push, turn = actions(deterministic=True)
    assert (push == 3).all() and turn.all()
    push, turn = actions(deterministic=False)
    assert push.std() > 0.5 and turn.mean() == pytest.approx(0.75, abs=0.03)


def test_q_values_are_greedy():
    assert giving([0, 0.01], "pqn", spaces.Discrete(2)).act(OBS)[0].all()


@pytest.mark.parametrize(
    ("name", "actions", "ways"),
    [
        ("ppo", spaces.MultiBinary(2), ["sampled", "greedy"]),
        ("ppo", MIXED, ["sampled and mean", "greedy and mean"]),
        ("sac", MIXED["push"], ["mean", "mean"]),
        ("dqn", MIXED["turn"], ["greedy", "greedy"]),
    ],
)
def test_the_way_of_acting_has_a_name(name, actions, ways):
    distribution = algorithm(name, actions=actions).policy.distribution
    assert [distribution.way(each) for each in (None, True, False)] == [*ways, "sampled"]


def test_the_probabilities_of_each_choice_obey_the_mask():
    policy = giving([0, math.log(3), 9, 0, 0], "ppo", spaces.MultiDiscrete([3, 2]))
    assert policy.probabilities(OBS[0], mask=[1, 1, 0, 1, 1]) == pytest.approx([0.25, 0.75, 0, 0.5, 0.5])
    assert giving([9, 0, 0], "ppo", MIXED).probabilities(OBS[:2]).tolist() == [[0.5, 0.5]] * 2
    with pytest.raises(ValueError, match="no Q-values: use probabilities"):
        policy.q_values(OBS)


def test_q_values_are_in_the_units_of_the_rewards():
    policy = giving([1, 2, 3], "pqn", spaces.Discrete(3))
    policy.reward_normalizer.scale.fill_(0.25)
    assert policy.q_values(OBS[:2], mask=[[1, 1, 0], [1, 1, 1]]).tolist() == [[4, 8, -math.inf], [4, 8, 12]]
    assert policy.q_values(OBS[0]).max() == policy.value(OBS[0])
    with pytest.raises(ValueError, match=r"no probabilities.*use q_values"):
        policy.probabilities(OBS)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("obs", [torch.eye(3), list(torch.eye(3)[:2]), [np.eye(3)], {"x": torch.eye(3)}, []])
@torch.no_grad()
def test_what_is_no_list_of_leaves_is_refused(native, obs):
    policy = algorithm("dqn", actions=spaces.Discrete(3), native=native).policy
    for method in (policy.predict, policy.features, policy.encoder, policy.inputs):
        with pytest.raises(TypeError, match="obs must be a list of 1 batched tensors"):
            method(obs)
