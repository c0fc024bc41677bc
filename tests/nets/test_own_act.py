"""What acts in training must be the policy, since that is what is scored, loaded and exported."""

import pytest
import torch
from torch import nn
from toys import Quiz

import asyncrl


def through_numpy(self, obs):
    return torch.from_numpy(self.other(obs[0]).numpy())


def written_in_place(self, obs):
    q = self.policy.predict(obs)[0]
    q[:] = self.other(obs[0])
    return q


REFUSED = {
    "another network": lambda self, obs: self.other(obs[0]),
    "a frozen network": lambda self, obs: self.frozen(obs[0]),
    "a table": lambda self, obs: self.table.expand(len(obs[0]), 3),
    "the policy's encoder and another head": lambda self, obs: self.other(self.policy.encoder(obs)),
    "a residual": lambda self, obs: self.policy.predict(obs)[0] + self.other(obs[0]),
    "after a warm-up": lambda self, obs: self.other(obs[0]) if self.context.steps else torch.rand(len(obs[0]), 3),
    "through numpy": through_numpy,
    "written in place": written_in_place,
}
ALLOWED = {
    "learnt noise": lambda self, obs: self.policy.predict(obs)[0] + self.noise * torch.randn(len(obs[0]), 3),
    "the policy's target": lambda self, obs: self.target.module.predict(obs)[0],
    "a warm-up": lambda self, obs: self.policy.predict(obs)[0] if self.context.steps else torch.rand(len(obs[0]), 3),
    "a critic beside it": lambda self, obs: (self.other(obs[0]), self.policy.predict(obs)[0])[1],
}


def train(scores, **attributes):
    class Own(asyncrl.Algorithm):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.policy = context.policy()
            self.other = context.mlp(3, 3)
            self.target = context.target(self.policy)
            self.frozen = context.target(self.other)
            self.table = nn.Parameter(torch.ones(1, 3))
            self.noise = nn.Parameter(torch.ones(3))
            self.optimizer = context.optimizer(self.policy, self.other, self.table, self.noise)

        def act(self, obs, state):
            return scores(self, obs).argmax(1, keepdim=True), state, {}

        def learn(self, rollout):
            return {}

    algo = type("Own", (Own,), attributes)
    return asyncrl.run(Quiz, algo=algo, steps=24, workers=0, seed=1, settings={"num_envs": 2, "rollout": 6})


@pytest.mark.parametrize("way", REFUSED)
def test_acting_through_another_network_is_refused(way):
    with pytest.raises(ValueError, match=r"Own\.act does not choose by self\.policy alone"):
        train(REFUSED[way])


@pytest.mark.parametrize("way", ALLOWED)
def test_noise_and_critics_are_no_other_network(way):
    assert train(ALLOWED[way]).steps == 24


def test_a_class_can_state_that_another_network_only_explores():
    assert train(REFUSED["a residual"], explores=True).steps == 24
