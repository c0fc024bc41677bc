"""What the tutorial says that a loss can have."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from parts import algorithm, rollout
from toy_games import Counters, Nim

import asyncrl
from asyncrl.algos import PPO


class Watching(PPO):
    needs_next_obs = True

    def learn(self, rollout):
        self.look(rollout)
        self.look(rollout.select(rollout.shuffle(2)[0]))
        return super().learn(rollout)


def watch(env, look, workers=0, **settings):
    algo = type("Mine", (Watching,), {"look": look})
    asyncrl.run(env, algo=algo, steps=150, workers=workers, seed=1, settings={"num_envs": 4, "rollout": 7} | settings)


@pytest.mark.parametrize(("mode", "workers"), [("SameStep", 0), ("NextStep", 2)])
def test_the_next_observation_is_an_episodes_last_and_never_the_next_ones_first(mode, workers):
    changes, ends = [], []

    def look(self, batch):
        present = torch.ones_like(batch.first) if batch.present is None else batch.present
        changes.extend((batch.next_obs[0] - batch.obs[0])[present].tolist())
        ends.extend((batch.discounts[present] == 0).tolist())

    watch(lambda num_envs: Counters(num_envs, mode), look, workers, batched=True, mask="info:legal")
    assert any(ends) and np.unique(changes, axis=0).tolist() == [[0, 1]]  # It is one step later in the same episode.


def test_a_dicts_parts_have_their_names_in_a_game_with_masks():
    taken = set()

    def look(self, batch):
        before, after = (self.policy.named(obs) for obs in (batch.obs, batch.next_obs))
        assert set(before) == {"heap", "action_mask"}
        taken.update((before["heap"] - after["heap"])[batch.present].tolist())

    watch(Nim, look)
    assert taken == {1, 2, 3, 4}  # The other player has moved too, unless the game is over.


@pytest.mark.parametrize("continuous", [False, True])
def test_a_batchs_log_probabilities_and_entropies_are_torchs(continuous):
    policy = algorithm("ppo", actions=spaces.Box(-1, 1, (3,)) if continuous else spaces.Discrete(2)).policy
    batch = rollout(continuous=continuous)[0]
    outputs = policy.predict(batch.obs)[0].view(5, 4, -1)
    if continuous:
        reference = torch.distributions.Normal(outputs, policy.distribution.log_std.exp())
    else:
        reference = torch.distributions.Categorical(logits=outputs[:, :, None])
    expected = reference.log_prob(batch.actions).sum(2), reference.entropy().sum(2)
    torch.testing.assert_close(batch.log_prob_and_entropy(policy), expected)
