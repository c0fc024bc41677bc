"""MAPPO (Yu et al. 2022): each agent acts on its own observation, and the critic sees the state of the whole game.

asyncrl run mpe2.simple_speaker_listener_v4:parallel_env --algo examples/mappo.py:MAPPO --out runs/mappo
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.algos import Batch, Context, Slots, setting


class CentralCritic(nn.Module):
    """Maps slots to values. The agents of a team share it, so it is told whose value is wanted."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.agents = len(context.agents)
        self.size = prod(context.state_shape)
        self.mlp = context.mlp(self.size + self.agents, 1)

    def forward(self, slots: Slots) -> Tensor:
        who = slots.agent.reshape(-1, 1) == torch.arange(self.agents, device=slots.agent.device)
        return self.mlp(torch.cat([slots.state.reshape(-1, self.size), who], 1)).float().view(slots.agent.shape)


class MAPPO(asyncrl.Algorithm):
    @dataclass(frozen=True)
    class Config:
        epochs: int = setting(4, "Each rollout is learnt from this many times.", 1)
        minibatches: int = setting(4, "Each epoch is split into this many updates.", 1)
        clip: float = setting(0.2, "Distance from 1 at which the probability ratio is clipped.", 0)
        lam: float = setting(0.95, "The λ of GAE.", 0, 1)
        entropy_weight: float = setting(0.01, "Weight of the entropy bonus in the loss.", 0)

    sees = "state"
    presets: ClassVar = {"all": {"optimizer": "adam", "num_envs": 32, "rollout": 32, "gamma": 0.95, "on_policy": True}}

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.policy = context.policy()
        self.critic = CentralCritic(context)
        self.optimizer = context.optimizer(self.policy, self.critic)

    def learn(self, rollout: Batch) -> Iterator[dict[str, Tensor]]:
        batch, last_values = rollout.bootstrap(lambda obs, state: self.critic(rollout.end_slots))
        with torch.no_grad():
            values = self.critic(batch.slots)
        targets, advantages = asyncrl.vtrace(
            batch.rewards, batch.discounts, values, last_values, lam=self.config.lam, present=batch.present
        )
        advantages = advantages - batch.mean(advantages)
        advantages = advantages / (batch.mean(advantages.square()).sqrt() + 1e-8)
        batch = batch._replace(extras=batch.extras | {"targets": targets, "advantages": advantages})
        for _ in range(self.config.epochs):
            for index in batch.shuffle(self.config.minibatches):
                yield self.update(batch.select(index))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        config, extras = self.config, batch.extras
        log_probs, entropies = batch.log_prob_and_entropy(self.policy)
        ratios = (log_probs - extras["log_probs"]).exp()
        clipped = ratios.clamp(1 - config.clip, 1 + config.clip)
        policy_loss = -batch.mean(torch.minimum(ratios * extras["advantages"], clipped * extras["advantages"]))
        value_loss = batch.mean((self.critic(batch.slots) - extras["targets"]).square())
        entropy = batch.mean(entropies)
        norm = self.optimizer.step(policy_loss + 0.5 * value_loss - config.entropy_weight * entropy)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "grad_norm": norm}
