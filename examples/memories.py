"""Two memories of one's own, a GRU and a small transformer, and a task that needs one.

python examples/memories.py
asyncrl run examples/memories.py:Echo --model examples/memories.py:Transformer --steps 50000
"""

from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

import asyncrl


def embedding(space: gym.Space, width: int) -> nn.Module:
    return nn.Embedding(space.n, width) if isinstance(space, gym.spaces.Discrete) else nn.Linear(space.shape[0], width)


class GRU(nn.Module):
    def __init__(self, space: gym.Space, width: int = 64) -> None:
        super().__init__()
        self.embed = embedding(space, width)
        self.cell = nn.GRUCell(width, width)
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Tanh())

    def initial_state(self) -> Tensor:
        return torch.zeros(self.cell.hidden_size)

    def forward(self, obs: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for x, begins in zip(self.embed(obs), first, strict=True):
            state = self.cell(x, state * ~begins[:, None])
            outputs.append(state)
        return self.mix(torch.stack(outputs)), state


class Transformer(nn.Module):
    """Each step attends to itself and to the `window` steps before it, as far as they are of its own episode."""

    def __init__(self, space: gym.Space, width: int = 64, window: int = 16, heads: int = 4) -> None:
        super().__init__()
        self.width = width
        self.window = window
        self.heads = heads
        self.embed = embedding(space, width)
        self.project = nn.Linear(width, 3 * width)
        self.age_bias = nn.Parameter(torch.zeros(heads, window + 1))
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh())

    def initial_state(self) -> dict[str, Tensor]:
        return {"tokens": torch.zeros(self.window, self.width), "valid": torch.zeros(self.window, dtype=torch.bool)}

    def forward(self, obs: Tensor, state: dict[str, Tensor], first: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        window = self.window
        tokens = torch.cat([state["tokens"], self.embed(obs).transpose(0, 1)], 1)  # [B, window + T, width]
        # The stored tokens are of episode 0, or of none, and each start begins the next.
        episodes = torch.cat([state["valid"].long() - 1, first.T.cumsum(1)], 1)
        places = torch.arange(tokens.shape[1], device=tokens.device)
        ages = places[window:, None] - places  # [T, window + T]
        visible = (episodes[:, window:, None] == episodes[:, None]) & (ages >= 0) & (ages <= window)
        # The factor lets a head single out one age within a few hundred updates.
        bias = torch.where(visible[:, None], 10 * self.age_bias[:, ages.clamp(0, window)], -1e9)

        queries, keys, values = self.project(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        recalled = nn.functional.scaled_dot_product_attention(queries[:, :, window:], keys, values, bias)
        features = self.mix(tokens[:, window:] + recalled.transpose(1, 2).flatten(2))
        state = {"tokens": tokens[:, -window:], "valid": episodes[:, -window:] == episodes[:, -1:]}
        return features.transpose(0, 1), state


class Echo(gym.Env):
    """Shows 12 symbols, and pays for naming the one from two steps before. Chance scores 0.25, and a memory 1."""

    observation_space = action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.shown = [int(self.np_random.integers(4))]
        return self.shown[-1], {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        reward = 0.1 * (len(self.shown) > 2 and action == self.shown[-3])
        self.shown.append(int(self.np_random.integers(4)))
        return self.shown[-1], reward, len(self.shown) > 12, False, {}


if __name__ == "__main__":
    for model in (GRU, Transformer):
        result = asyncrl.run(Echo, model=model, steps=100_000, target_return=0.8, workers=0, seed=1)
        print(f"After {result.steps:,} steps, the {model.__name__} scores {result.mean_return:.2f}")
