"""Attention over a varying number of entities, with an action that points at one of them.

python examples/pointer.py
asyncrl run examples/pointer.py:Dispatch --model examples/pointer.py:Pointer --steps 100000
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

import asyncrl

MOST = 8


class Dispatch(gym.Env):
    """Pays 1 for sending the nearest of up to 8 cars to a rider. Chance scores about a third."""

    place = spaces.Box(0, 100, (2,))
    observation_space = spaces.Dict(cars=spaces.Sequence(place, stack=True), rider=place)
    action_space = spaces.Discrete(MOST)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        places = self.np_random.uniform(0, 100, (self.np_random.integers(2, MOST + 2), 2)).astype(np.float32)
        self.obs = {"cars": places[1:], "rider": places[0]}
        return self.obs, {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        nearest = np.linalg.norm(self.obs["cars"] - self.obs["rider"], axis=1).argmin()
        return self.obs, float(action == nearest), True, False, {}


class Pointer(nn.Module):
    """Gives a logit for each car, and then the value. The order of the cars changes only that of the logits."""

    has_heads = True  # No layer is added behind it, since that would mix the cars' logits.

    def __init__(self, space: spaces.Dict, width: int = 32) -> None:
        super().__init__()
        inputs = space["cars"].feature_space.shape[0] + space["rider"].shape[0]
        self.embed = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.heads = nn.Linear(width, 2)

    def forward(self, obs: dict[str, Any]) -> Tensor:
        cars, mask = obs["cars"]["items"], obs["cars"]["mask"]  # [N, length, 2] and [N, length]
        x = self.embed(torch.cat([cars, obs["rider"][:, None].expand_as(cars)], 2))
        x = x + self.attention(x, x, x, key_padding_mask=~mask)[0]
        logits, values = self.heads(x).unbind(2)
        # The length is that of the batch's longest sequence, or max_items in an export, and so may be less or more.
        logits = nn.functional.pad(logits.masked_fill(~mask, -1e9), (0, MOST), value=-1e9)[:, :MOST]
        return torch.cat([logits, (values * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)], 1)


if __name__ == "__main__":
    result = asyncrl.run(Dispatch, model=Pointer, steps=100_000, target_return=0.8, workers=0, seed=1)
    print(f"After {result.steps:,} steps, the share of riders who get the nearest car is {result.mean_return:.2f}")
