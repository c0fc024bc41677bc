"""TD3 (Fujimoto et al. 2018), as an algorithm of your own. docs/algorithms.md walks through it.

asyncrl run Pendulum-v1 --algo examples/td3.py:TD3 --steps 30000 --out runs/td3
asyncrl eval runs/td3
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.algos import Batch, Context, Transitions, captured, setting


class Critics(nn.Module):
    """Maps N observations and actions to [2, N] values."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.encoder = context.encoder()
        self.heads = context.mlp(self.encoder.size + context.action_size, 1, copies=2)

    def forward(self, obs: list[Tensor], actions: Tensor) -> Tensor:
        return self.heads(torch.cat([self.encoder(obs), actions], 1)).squeeze(2)


class TD3(asyncrl.Algorithm):
    @dataclass(frozen=True)
    class Config:
        tau: float = setting(0.005, "Fraction of the way that the targets move at each update.", 0, 1)
        policy_delay: int = setting(2, "Updates of the critics for each update of the actor.", 1)
        exploration_noise: float = setting(0.2, "Each action that is taken gets noise of this deviation.", 0)
        target_noise: float = setting(0.2, "Deviation of the noise on the target policy's actions.", 0)
        noise_clip: float = setting(0.5, "Size to which that noise is clipped.", 0)

    recurrent = False
    presets: ClassVar = {
        "all": {
            "num_envs": 4,
            "rollout": 8,
            "hidden": (128, 128),
            "activation": "relu",
            "optimizer": "adam",
            "max_norm": 100.0,
            "gamma": 0.98,
            "replay_size": 200_000,
            "replay_ratio": 128.0,
        }
    }

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.policy = context.policy("deterministic")
        self.critics = Critics(context)
        self.target_policy = context.target(self.policy)
        self.target_critics = context.target(self.critics)
        self.actor_optimizer = context.optimizer(self.policy)
        self.critic_optimizer = context.optimizer(self.critics)
        self.replay = context.replay()
        self.updates = 0

    def act(self, obs: list[Tensor], state: None) -> tuple[Tensor, None, dict[str, Tensor]]:
        actions = self.policy.predict(obs)[0].tanh()
        return (actions + self.config.exploration_noise * torch.randn_like(actions)).clamp(-1, 1), None, {}

    def learn(self, rollout: Batch) -> Iterator[dict[str, Tensor]]:
        for batch in self.replay.batches():
            stats = self.update_critics(batch)
            self.updates += 1
            if self.updates % self.config.policy_delay == 0:
                stats |= self.update_actor(batch)
            yield stats

    @captured
    def update_critics(self, batch: Transitions) -> dict[str, Tensor]:
        config = self.config
        with torch.no_grad():
            actions = self.target_policy.module.predict(batch.next_obs)[0].tanh()
            noise = (config.target_noise * torch.randn_like(actions)).clamp(-config.noise_clip, config.noise_clip)
            ahead = self.target_critics(batch.next_obs, (actions + noise).clamp(-1, 1)).amin(0)
            targets = batch.rewards + batch.discounts * ahead
        q = self.critics(batch.obs, batch.actions)
        loss = (q - targets).square().mean()
        return {"q_loss": loss, "q_mean": q.mean(), "grad_norm": self.critic_optimizer.step(loss)}

    @captured
    def update_actor(self, batch: Transitions) -> dict[str, Tensor]:
        loss = -self.critics(batch.obs, self.policy.predict(batch.obs)[0].tanh())[0].mean()
        self.actor_optimizer.step(loss)
        self.target_policy.update(self.config.tau)
        self.target_critics.update(self.config.tau)
        return {"policy_loss": loss}
