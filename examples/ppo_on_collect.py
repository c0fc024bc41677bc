"""Your own learner on asyncrl's rollouts: PPO on CartPole."""

from collections import deque

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import asyncrl


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


torch.manual_seed(1)
torch.set_num_threads(1)
actor, critic = mlp(2), mlp(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=2e-3)


@torch.no_grad()
def act(obs: np.ndarray) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    policy = Categorical(logits=actor(torch.from_numpy(obs)))
    actions = policy.sample()
    return actions, {"log_prob": policy.log_prob(actions)}


def value(obs: np.ndarray) -> torch.Tensor:
    return critic(torch.from_numpy(obs))[..., 0]


returns: deque[float] = deque(maxlen=50)
with asyncrl.make_vec("CartPole-v1", num_envs=32, workers=2) as envs:
    for _, rollout in zip(range(200), asyncrl.collect(envs, act, length=32, gamma=0.98, seed=1), strict=False):
        targets, advantages = asyncrl.vtrace(
            rollout.rewards / 10,
            rollout.discounts,
            value(rollout.obs),
            value(rollout.last_obs),
            truncated=rollout.truncated,
            final_values=value(rollout.final_obs),
            lam=0.95,
        )
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        obs, actions, old = map(torch.from_numpy, (rollout.obs, rollout.actions, rollout.extras["log_prob"]))
        for _ in range(8):
            ratios = (Categorical(logits=actor(obs)).log_prob(actions) - old).exp()
            gain = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
            optimizer.zero_grad()
            ((value(rollout.obs) - targets).square() - gain).mean().backward()
            optimizer.step()
        returns.extend(episode["return"] for episode in rollout.episodes)
        if returns and np.mean(returns) >= 300:
            break
print("mean return", np.mean(returns))
